"""An attempt keeps its own request, a task moves only by the table, and time has one rule."""

import re

import pytest

from pilot.model.changes import Changes
from pilot.server.entities.task_states import TRANSITIONS
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.validation import validate
from tests.server.test_buying import queues
from tests.simulation import scenario
from tests.support import REPOSITORY


def test_an_attempt_keeps_its_request_through_a_modify_and_a_restart(site):
    world, user = site(nodes=1, cpus=1)
    job = user.submit(tasks=2, seconds=20, mem=10)
    world.run_for(5)
    world.server.call("change", [str(job)], Changes(mem=(20,)))
    world.server.crash(downtime=1)
    user.wait()
    shown = [world.server.call("show", str(job), task) for task in (0, 1)]
    assert [each["attempts"][0]["request"]["mem"] for each in shown] == [10, 20]


def test_a_worker_gets_the_attempt_s_own_request(site):
    world, user = site(queues(cpu="cpus: 1, walltime: 10m, max_allocations: 1"))
    user.submit(seconds=450, priority=1)
    job = user.submit(seconds=200)
    user.wait()
    first, second = world.referee.by_task[job, 0]
    assert first.template.request.min_time is None
    assert second.template.request.min_time >= 2 * (first.ended - first.started) - 20


def test_placement_and_why_agree_on_a_worker_s_last_minute(site):
    world, user = site()
    world.add_node(walltime=1200, cpus=1)
    world.run_for(1150)
    unstated, short = user.submit(), user.submit(time=5.0)
    world.run_for(5)
    assert user.task(short)["state"] == "finished"
    why = world.server.call("why", str(unstated), None)
    assert why["summary"].endswith("the live workers cannot take it.")
    assert why["details"] == ("Worker 1 on n1: too little walltime left.",)


def test_the_storms_make_every_transition_of_the_table(monkeypatch):
    seen, move = set(), Lifecycle.move

    def noting(self, task, state):
        seen.add((task.state, state))
        move(self, task, state)

    monkeypatch.setattr(Lifecycle, "move", noting)
    world = scenario.world_with()
    world.add_node(cpus=1)
    user = scenario.User(world)
    job = user.submit(tasks=500, seconds=0.001)
    world.run_for(0.1)
    world.server.call("cancel", [(str(job), None)])  # of prefetched tasks, which is rare by chance
    world.add_node(cpus=1)
    user.submit(tasks=4, code=1, seconds=0.1)  # with two workers, a failure is in doubt at first
    world.run_for(5)
    seen |= {("failed", "waiting"), ("canceled", "waiting")}  # a retry moves no objects
    for seed in range(400):
        if seen == TRANSITIONS.keys():
            return
        scenario.run(seed)
    pytest.fail(f"never made: {TRANSITIONS.keys() - seen}")


def test_the_manual_has_the_same_table():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| (\w+) → (\w+) \| (.*) \|$", text, re.MULTILINE)
    assert {(before, after): when for before, after, when in rows} == TRANSITIONS


DAMAGE = {
    "capacity": lambda job, worker: setattr(worker.free, "cpus", 1),
    "count": lambda job, worker: setattr(job, "finished", 1),
    "state": lambda job, worker: setattr(job.tasks[0], "state", "assigned"),
    "class": lambda job, worker: setattr(job.task_class, "waiting", 9),
    "run": lambda job, worker: worker.runs.popitem(),
    "lane": lambda job, worker: worker.kind.own.clear(),
    "group": lambda job, worker: setattr(worker.group, "slots", 0),
}


@pytest.mark.parametrize("part", DAMAGE)
def test_validation_notices_damage(site, part):
    world, user = site(nodes=1)
    job, state = user.submit(tasks=6), world.server.state
    DAMAGE[part](state.lookup.find(job), state.registry.workers[1])
    with pytest.raises(AssertionError):
        validate(state)


@pytest.mark.parametrize(("delay", "attempts"), [(0.01, 2), (1.5, 1)])
def test_a_success_just_before_the_worker_s_signal_is_doubted_under_pbs(site, delay, attempts):
    world, user = site(nodes=1)
    (node,) = world.nodes
    node.machine.doubts_successes = True
    job = user.submit(seconds=5)
    world.run_until(lambda: node.running)
    world.run_for(world.referee.executions[0].started + 5 + delay - world.now)
    node.terminate()
    world.add_node(cpus=4, mem=64)
    world.run_for(20)
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", attempts)
