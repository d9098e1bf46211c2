"""Shorter allocations, which fit in before a maintenance window."""

import pytest

from tests.server.helpers import bought, queue, queues, until_finished


@pytest.fixture
def before_maintenance(site):
    world, user = site(queues(cpu="min_walltime: 2m"))
    world.batch.waits["cpu"] = (0, 0)
    world.batch.maintenance = world.now + 600, world.now + 900
    return world, user


def shortest(world):
    return [job.order.min_walltime for job in world.batch.jobs.values()]


@pytest.mark.parametrize(
    ("options", "asked"),
    [({}, 120), ({"time": 60.0}, 120), ({"time": 450.0}, 500), ({"min_time": 270.0}, 300)],
)
def test_work_that_fits_starts_before_it(before_maintenance, options, asked):
    world, user = before_maintenance
    until_finished(world, user, user.submit(**options), limit=5)
    assert shortest(world) == [pytest.approx(asked)]


@pytest.mark.parametrize(("time", "asked"), [(900.0, 1000), (3480.0, None)])
def test_longer_work_waits_until_afterwards(before_maintenance, time, asked):
    world, user = before_maintenance
    user.submit(seconds=700, time=time)
    user.wait()
    assert shortest(world) == [asked and pytest.approx(asked)]


def test_a_learned_duration_counts(before_maintenance):
    world, user = before_maintenance
    job = user.submit(seconds=400, tasks=2, max_parallel=1)
    user.wait()
    assert [task["attempt"] for task in user.tasks(job)] == [1, 1]
    assert shortest(world)[1] > 440


@pytest.mark.parametrize("delay", [0, 100])
def test_short_work_does_not_wait_behind_an_allocation_for_long_work(before_maintenance, delay):
    world, user = before_maintenance
    user.submit(time=3000.0)
    world.run_for(delay)
    until_finished(world, user, user.submit(time=60.0), limit=80)
    user.wait()
    assert len(bought(world)) == 2


def test_long_work_does_not_count_on_a_short_allocation(before_maintenance):
    world, user = before_maintenance
    world.batch.waits["cpu"] = (30, 30)
    short = user.submit()
    world.run_for(1)
    user.submit(time=3000.0)
    world.run_for(1)
    assert len(bought(world)) == 2
    world.server.call("cancel", [(str(short), None)])
    user.wait()
    assert "failed" not in {each["state"] for each in queue(world, "cpu")["allocations"]}


def test_a_task_that_outlasts_a_short_allocation_gets_a_long_one(before_maintenance):
    _, user = before_maintenance
    job = user.submit(seconds=2500, max_restarts=1)
    user.wait(limit=4000)
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", 2)


def test_one_that_may_not_run_twice_waits_for_a_long_one(before_maintenance):
    world, user = before_maintenance
    until_finished(world, user, user.submit(seconds=700, max_restarts=0))


def test_a_duration_that_grows_cancels_no_pending_allocation(site):
    world, user = site(queues(cpu="min_walltime: 30s"))
    until_finished(world, user, user.submit())
    world.batch.waits["cpu"] = (300, 300)
    user.submit(seconds=lambda run: 40 + 2 * run.task, tasks=200)
    world.run_for(290)
    assert len(bought(world)) == len(world.batch.live()) == 3
