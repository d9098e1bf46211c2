"""The invariants of `referee.py` hold over seeded scenarios. A failure names its seed."""

import pytest

from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.sessions import Sessions
from tests.simulation import campaigns, scenario
from tests.simulation.sweeps import first_and_sweep


@pytest.mark.parametrize("first", first_and_sweep(range(0, 400, 100)))
def test_all_work_ends_once_after_any_storm(first):
    worlds = [scenario.run(seed) for seed in range(first, first + 100)]
    assert sum(len(world.referee.executions) for world in worlds) > 1000
    assert sum(world.server.machine.info["epoch"] for world in worlds) > 150


@pytest.mark.parametrize("first", first_and_sweep(range(0, 300, 60)))
def test_every_campaign_ends_in_order_after_any_storm(first):
    worlds = [campaigns.run(seed) for seed in range(first, first + 60)]
    requests = [each.template.request for world in worlds for each in world.referee.executions]
    assert any(each.alternative for each in requests) and any(each.counters for each in requests)
    assert {10, 20, 40} <= {each.mem for each in requests}


def test_a_retry_that_avoids_its_node_while_its_job_is_held_back():
    assert campaigns.run(594).referee.executions


@pytest.mark.sweep
@pytest.mark.parametrize("mishap", ["before", "after", "full"])
def test_a_crash_or_a_full_disk_at_every_write(mishap):
    tried = 0
    for seed in range(4):
        for write in range(1, scenario.run(seed, stormy=False).server.writes + 1):
            with scenario.naming(f"{seed}, write {write}"):
                scenario.run(seed, stormy=False, planned_mishaps={write: mishap})
            tried += 1
    assert tried > 100


@pytest.mark.sweep
def test_it_catches_a_stale_attempt_s_result_being_accepted(monkeypatch):
    tasks, send, report = {}, RunDispatcher.send, RunDispatcher.report

    def note_task(self, run, rank):
        tasks[run.id] = run.task.job.id, run.task.id
        send(self, run, rank)

    def report_without_fencing(self, worker, ended, now):
        job, task = tasks[ended.run]
        job = self._lookup.unended.get(job)
        current = job and task in job.tasks and job.tasks[task].run
        if current and current.id != ended.run and ended.exit_code == 0:
            report(self, current.slots[0].worker, ended._replace(run=current.id), now)
        report(self, worker, ended, now)

    monkeypatch.setattr(RunDispatcher, "send", note_task)
    monkeypatch.setattr(RunDispatcher, "report", report_without_fencing)
    with pytest.raises(AssertionError, match=r"seed \d+: .*a stale result"):
        for seed in range(2000):
            try:
                scenario.run(seed)
            except AssertionError as error:
                # The same fault also frees the CPUs of an attempt that still runs.
                if "oversubscribed" not in str(error):
                    raise


@pytest.mark.sweep
def test_it_catches_a_superseded_attempt_being_left_to_run(monkeypatch):
    reconcile = Sessions._reconcile

    def overlook_strays(self, worker, hello, now):
        known = tuple(run for run in hello.held if run in worker.runs)
        reconcile(self, worker, hello._replace(held=known), now)

    monkeypatch.setattr(Sessions, "_reconcile", overlook_strays)
    # A multi-node run's other nodes stay until they are killed, so their work never ends.
    with pytest.raises(AssertionError, match=r"seed \d+: .*(oversubscribed|never happened)"):
        for seed in range(2000):
            scenario.run(seed)
