"""`pq hold`, `pq release`, `--hold` and `--begin`."""

import pytest

from tests.server.helpers import (
    bought,
    hints,
    queues,
    restart,
    retry,
    runs,
    starts,
    states,
    summary,
)


def hold(world, job, is_on=True):
    world.referee.released.add(job)
    return world.server.call("hold", [str(job)], is_on)


@pytest.mark.parametrize("keys", ["", "buy_ahead: 30m"])
def test_held_and_early_work_buys_nothing(site, keys):
    world, user = site(queues(cpu=keys))
    begins = world.now + 500
    held, early = user.submit(hold=True), user.submit(begin=500.0)
    user.submit(after=(held,))
    restart(world)
    world.run_for(400)
    assert not bought(world)
    assert "is on hold" in summary(world, held) and "`pq release 1`" in hints(world, held)
    assert "--begin, which is in 1m35s" in summary(world, early)
    assert "has yet to come" in hold(world, early, False)["notes"][0]
    world.run_for(200)
    assert starts(world, early)[0] > begins and not starts(world, held)
    hold(world, held, False)
    restart(world)
    user.wait()


def test_what_runs_goes_on_and_nothing_more_starts(site):
    world, user = site(nodes=1, cpus=2)
    job = user.submit(
        tasks=4, seconds=10, code=lambda run: run.task * (run.attempt == 1), retries=1
    )
    world.run_for(1)
    assert hold(world, job)["tasks"] == 2
    restart(world)
    world.run_for(60)
    assert states(user, job) == "fwww"
    hold(world, job, False)
    user.wait()
    assert states(user, job) == "ffff"


def test_a_hold_takes_back_what_was_prefetched(site):
    world, user = site(nodes=1, cpus=1)
    job = user.submit(tasks=900, seconds=0.002)
    world.run_until(lambda: len(runs(world, job)) > 20)
    assert len(world.server.state.lookup.find(job).tasks) > 5
    hold(world, job)
    world.run_for(0.011)
    started = len(runs(world, job))
    world.run_for(10)
    assert len(runs(world, job)) == started < 900


def test_a_retry_does_not_get_past_a_hold(site):
    world, user = site(nodes=1)
    parent = user.submit(code=lambda run: int(run.attempt == 1))
    child = user.submit(after=(parent,), hold=True)
    world.run_for(5)
    assert "`pq release 2`" in retry(world, parent, downstream=True)["notes"][0]
    world.run_for(5)
    assert (states(user, parent), states(user, child)) == ("f", "w")
    world.server.call("cancel", [(str(child), None)])
    hold(world, child, False)
    retry(world, child)
    user.wait()
