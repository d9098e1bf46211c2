"""Which events reach the `notify` line, how often, and when."""

import pytest

from autoalloc.backends.base import Listed, Rejected
from pilot.model.matching import Request
from pilot.server.api.notifier import MOST_AT_ONCE, LineEnd
from pilot.server.store import writer
from pilot.server.supply import alerts
from tests.server.helpers import queues

LINE = "notify: tell me"
BY_HAND = f"server: {{{LINE}}}"


def told(world, *keys):
    return [tuple(event.get(key) for key in keys) for event in world.server.notified]


def logged(world, name):
    return [row for row in world.server.call("events", 0, False)["rows"] if row["event"] == name]


def warnings(world):
    return " ".join(world.server.call("status")["warnings"])


def load(world, text):
    world.server.call("load_queues", text, None)


def test_only_jobs_that_ask_for_it_are_told_once_each_however_they_end(site):
    world, user = site(BY_HAND, nodes=1)
    user.submit()
    array = user.submit(tasks=5, notify=True, name="scan", campaign="c")
    failed = user.submit(seconds=20, code=1, notify=True, name="bad")
    child = user.submit(after=(failed,), notify=True, name="next")
    user.wait()
    world.run_for(1)
    assert told(world, "event", "job", "state", "name", "campaign") == [
        ("job_ended", array, "finished", "scan", "c"),
        ("job_ended", failed, "failed", "bad", None),
        ("job_ended", child, "canceled", "next", None),
    ]
    assert not user.notes


def test_without_a_line_a_submit_says_so_and_nothing_is_kept_for_a_later_one(site):
    world, user = site(nodes=1)
    user.submit(notify=True)
    later = user.submit(seconds=100, notify=True)
    assert "Nobody will be notified" in user.notes[0]
    world.run_for(10)
    load(world, BY_HAND)
    user.wait()
    assert told(world, "job") == [(later,)]


def ended_at_once(site, count, seconds, end=LineEnd()):  # noqa: B008
    world, user = site(BY_HAND)
    world.server.run_line = lambda event: (seconds, end)
    for _ in range(count):
        user.submit(notify=True)
    world.server.call("cancel", [("all", None)])
    jobs = [(row["job"],) for row in logged(world, "job_ended")]
    assert len(jobs) == count
    return world, jobs


def test_a_burst_goes_in_order_and_outlasts_the_event_log(site, monkeypatch):
    monkeypatch.setattr(writer, "KEPT_EVENTS", 0)
    world, jobs = ended_at_once(site, 50, 1)
    world.run_for(20.5)
    assert told(world, "job") == jobs[:21]
    assert "30 events wait for the notify line" in warnings(world)
    world.server.crash(1)
    world.run_for(60)
    assert not logged(world, "job_submitted")
    assert told(world, "job") == jobs[:21] + jobs[20:]
    assert not warnings(world)


def test_slow_lines_are_overtaken_by_only_a_few(site):
    world, jobs = ended_at_once(site, 20, 100)
    world.run_for(99)
    assert told(world, "job") == jobs[:MOST_AT_ONCE]
    world.run_for(300)
    assert told(world, "job") == jobs


@pytest.mark.parametrize("mishap", ["full", "before", "after"])
@pytest.mark.parametrize("write", range(1, 5))
def test_no_failed_write_loses_an_event_and_only_a_crash_repeats_one(site, mishap, write):
    world, user = site(BY_HAND)
    jobs = [user.submit(notify=True) for _ in range(3)]
    world.server.planned_mishaps[world.server.writes + write] = mishap
    user.insist("cancel", [("all", None)])
    world.run_for(100)
    assert set(told(world, "job")) == {(job,) for job in jobs}
    assert len(world.server.notified) <= len(jobs) + (mishap != "full")


@pytest.mark.parametrize("count", [3, 30])
def test_a_stop_waits_a_little_for_the_line_and_leaves_the_rest_to_the_next_server(site, count):
    world, jobs = ended_at_once(site, count, 0.9)
    world.server.call("stop", False)
    world.run_until(lambda: world.server.machine is None, 15)
    assert (told(world, "job") == jobs) == (count == 3)
    world.server.start()
    world.run_for(60)
    assert list(dict.fromkeys(told(world, "job"))) == jobs


def test_removing_the_line_drops_what_waited_for_it(site):
    world, jobs = ended_at_once(site, 5, 1)
    load(world, "queues: {}")
    world.run_for(10)
    load(world, BY_HAND)
    world.run_for(10)
    assert told(world, "job") == jobs[:1]


def test_failures_are_reported_until_the_line_is_changed_or_works(site):
    world, jobs = ended_at_once(site, 3, 0.1, LineEnd("exited with 7: no route"))
    world.run_for(10)
    world.server.crash(1)
    world.run_for(10)
    assert told(world, "job") == jobs
    assert [(row["job"],) for row in logged(world, "notify_failed")] == jobs
    assert "3 times in a row; last it exited with 7: no route" in warnings(world)
    load(world, "server: {notify: tell us}")
    assert not warnings(world)


def test_a_line_that_could_not_start_is_tried_again(site):
    world, jobs = ended_at_once(site, 2, 0.1, LineEnd("could not start", is_put_off=True))
    world.run_for(10)
    assert 2 < len(world.server.notified) < 10
    world.server.notified.clear()
    world.server.run_line = lambda event: (0.1, LineEnd())
    world.run_for(10)
    assert (told(world, "job"), logged(world, "notify_failed")) == (jobs, [])


def test_a_pause_is_told_once_although_the_queue_keeps_trying(site):
    world, user = site(queues(LINE, cpu=""))
    world.batch.rejections["cpu"] = Rejected("Invalid account", permanent=True)
    user.submit()
    world.run_for(300)
    world.server.crash(1)
    world.run_for(300)
    world.batch.rejections.clear()
    user.wait()
    assert told(world, "event", "queue", "state") == [("queue_changed", "cpu", "paused")]


def test_a_bad_node_is_told(site):
    world, user = site(BY_HAND, nodes=2)
    bad = world.nodes[0]
    user.submit(tasks=100, code=lambda run: int(run.id in bad.running))
    world.run_for(100)
    assert told(world, "event", "host") == [("worker_set_aside", "n1")]


def test_a_budget_is_told_once_it_is_paid_not_promised_and_again_after_a_raise(site):
    world, user = site(queues(LINE, cpu="budget: 0.25, walltime: 6m"))
    user.submit(seconds=300, tasks=100, time=310, cpus=4)
    world.run_for(100)
    assert not world.server.notified
    world.run_for(200)
    world.server.crash(1)
    world.run_for(30)
    assert told(world, "event", "queue", "budget") == [("budget_spent", "cpu", 0.25)]
    load(world, queues(LINE, cpu="budget: 0.3, walltime: 6m"))
    world.run_for(300)
    assert told(world, "budget") == [(0.25,), (0.3,)]


def test_a_budget_that_is_too_small_for_the_size_in_demand_is_told(site):
    world, user = site(queues(LINE, cpu="budget: 3, nodes: [1, 4]"))
    world.run_for(10)
    assert not world.server.notified
    user.submit(nodes=4)
    world.run_for(10)
    assert told(world, "event") == [("budget_spent",)]


def test_stuck_work_is_told_once_per_cause_and_again_if_that_returns(site, monkeypatch):
    monkeypatch.setattr(alerts, "FEW_CLASSES", 8)  # so that a round takes several ticks
    both, one = queues(LINE, cpu="", gpu="gpus: 4"), queues(LINE, cpu="")
    world, user = site(both)
    world.batch.waits["gpu"] = (9000, 9000)
    first, *_ = [user.submit(gpus=1 + n % 4, mem=n, tasks=10) for n in range(20)]
    load(world, one)
    world.run_for(60)
    world.server.crash(1)
    world.run_for(5)
    user.submit(gpus=7, check=False)
    world.run_for(60)
    assert told(world, "event", "job", "tasks") == [("work_stuck", first, 200)]
    assert "cpu: has no GPUs" in world.server.notified[0]["reason"]
    other = user.submit(tags=("big",), check=False)
    world.run_for(30)
    assert told(world, "job") == [(first,), (other,)]
    world.server.call("cancel", [(f"{other - 1}-{other}", None)])
    load(world, both)
    world.run_for(15)
    load(world, one)
    world.run_for(30)
    assert told(world, "job") == [(first,), (other,), (first,)]


def test_work_for_hand_started_workers_is_stuck_only_once_they_have_had_their_chance(site):
    world, user = site(BY_HAND)
    user.submit(seconds=50, nodes=2)
    world.run_for(60)
    for _ in range(2):
        world.add_node(cpus=4, mem=64, group="g")
        world.run_for(2)
    user.wait()
    assert not world.server.notified
    job = user.submit(cpus=8)
    for _ in range(3):
        world.run_for(20)
        world.add_node(cpus=2, mem=64)
    ((named, reason),) = told(world, "job", "reason")
    assert (named, "has 4 CPUs per node (8 needed)" in reason) == (job, True)


def test_an_allocation_that_can_never_start_is_told(site):
    world, user = site(queues(LINE, cpu=""))
    world.batch.waits["cpu"] = (9000, 9000)
    world.batch._list = lambda orders: [
        Listed(order.token, "1", "pending", "PartitionTimeLimit", hopeless=True) for order in orders
    ]
    user.submit()
    world.run_for(100)
    ((reason,),) = told(world, "reason")
    assert reason.startswith("cpu.1 may never start")


def test_work_that_can_run_in_another_way_is_not_stuck(site):
    world, user = site(BY_HAND, nodes=1)
    user.submit(seconds=100, tasks=9, gpus=1, alternatives=(Request(alternative=1),))
    world.run_for(50)
    assert (world.server.notified, warnings(world)) == ([], "")


def test_the_loss_of_the_last_worker_is_told(site):
    world, user = site(BY_HAND, nodes=1)
    user.submit(seconds=100, tasks=20)
    world.run_for(5)
    world.server.call("stop_workers", None)
    world.run_for(200)
    ((reason,),) = told(world, "reason")
    assert "no worker is left" in reason
