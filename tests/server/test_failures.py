"""What `pq why` says of failures, and which limits it suggests."""

import re

import pytest

from pilot.protocol import messages as m
from tests.server.helpers import hints, queues

GIB = 1 << 30


def ending(world, reason):
    """Makes the workers report this reason in place of an exit code."""
    for node in world.live_nodes():
        exited = node.machine.exited
        node.machine.exited = lambda ended, now, exited=exited: exited(
            ended._replace(reason=reason), now
        )


@pytest.mark.parametrize(
    ("reason", "options", "hint"),
    [
        (m.MEMORY, {"mem": 2 * GIB}, "`pq retry 1 --mem 4G`"),
        (m.MEMORY, {"mem": 6 * GIB}, "`pq retry 1 --mem 7G`"),
        (m.MEMORY, {"mem": 7 * GIB}, "`pq retry 1 --mem 7.5G`"),
        (m.MEMORY, {"mem": 15 * GIB // 2}, "No queue or live worker can give more than --mem 7.5G"),
        (m.TIMEOUT, {"time": 600}, "`pq retry 1 --time 20m`"),
        (m.TIMEOUT, {"time": 2400}, "`pq retry 1 --time 53m`"),
        (m.TIMEOUT, {"time": 3400}, "No queue or live worker can give more than --time 56m40s"),
    ],
)
def test_the_next_limit_is_one_that_a_worker_can_give(site, reason, options, hint):
    world, user = site(nodes=1, mem=15 * GIB // 2, walltime=3600)
    ending(world, reason)
    job = user.submit(code=1, **options)
    user.wait()
    assert hint in hints(world, job)


def test_the_next_limit_goes_by_the_time_that_a_worker_has_left_now(site):
    world, user = site(nodes=1, walltime=3600)
    ending(world, m.TIMEOUT)
    job = user.submit(code=1, time=1500)
    user.wait()
    world.run_for(1200)
    assert "`pq retry 1 --time 35m`" in hints(world, job)


def test_a_pinned_task_is_sent_to_the_queue_that_has_more(site):
    world, user = site(queues(short="", long="walltime: 1d"))
    job = user.submit(seconds=4000, time=3000, allocs=("short",))
    user.wait(10_000)
    assert "`pq retry 1 --time 1h40m --alloc long`" in hints(world, job)


def test_a_function_call_is_offered_no_retry(site):
    world, user = site(nodes=1)
    job = user.submit_calls(3, code=1)
    user.wait()
    assert "retry" not in hints(world, job)


def test_a_sample_covers_the_whole_array(site):
    world, user = site(nodes=1, cpus=64)
    job = user.submit(tasks=1200, code=lambda run: 1 + (run.task >= 900))
    user.wait()
    summary = world.server.call("why", str(job), None)["summary"]
    assert "a sample of 500 of the 1,200 failures" in summary
    assert re.findall(r"(\d+) tasks failed.* code (\d)", summary) == [("375", "1"), ("125", "2")]
    assert "`pq retry 1` runs all 1,200 failed tasks again." in hints(world, job)
