"""Durations are learned per job or command, and from successes alone."""

import pytest

from tests.server.helpers import bought, queues, starts, until_finished, why


@pytest.mark.parametrize(
    "earlier",
    [{"code": 1}, {"code": 0}, {"code": 0, "tasks": 50}, {"code": 1, "name": "long"}],
    ids=["a failure", "another job", "another array", "a failure of the same command"],
)
def test_a_quick_end_elsewhere_does_not_slow_buying(site, earlier):
    world, user = site(queues(cpu="max_pending: 10"))
    world.batch.waits["cpu"] = (100, 100)
    first = user.submit(seconds=0.05, **earlier)
    world.run_until(lambda: first not in world.server.state.lookup.unended)
    job = user.submit(seconds=1000, tasks=40, name="long")
    world.run_for(110)
    assert len(starts(world, job)) == 40


@pytest.mark.parametrize("code", [0, 1])
def test_nor_does_one_of_the_job_s_own_tasks(site, code):
    world, user = site(queues(cpu="max_pending: 10, max_allocations: 1"))
    job = user.submit(
        seconds=lambda run: 1000 if run.task else 0.05,
        code=lambda run: 0 if run.task else code,
        tasks=41,
    )
    world.run_until(lambda: starts(world, job))
    world.server.call("load_queues", queues(cpu="max_pending: 10"), None)
    world.run_for(25)
    assert len(starts(world, job)) == 41


def test_a_short_job_uses_the_time_that_a_long_one_leaves(site):
    world, user = site(queues(cpu="walltime: 10m"))
    first = user.submit(seconds=330)
    user.submit(seconds=1, after=(first,))
    user.wait()
    assert len(bought(world)) == 1


def test_a_short_job_passes_a_long_one_that_no_longer_fits(site):
    world, user = site(queues(cpu="walltime: 10m, idle_timeout: 1m"))
    world.batch.waits["cpu"] = (500, 500)
    long = user.submit(seconds=330, cpus=4, tasks=2, max_parallel=1)
    world.run_until(lambda: user.tasks(long)[0]["state"] == "finished")
    assert "idle allocation cpu.1: too little walltime left, as such" in why(world, long)
    until_finished(world, user, user.submit(cpus=4), limit=5)
    user.wait()
    assert [task["attempt"] for task in user.tasks(long)] == [1, 1]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_command_that_ran_before_is_not_started_where_it_cannot_end(site, at_once):
    world, user = site(queues(cpu="walltime: 10m, max_allocations: 1"))
    jobs = []
    for _ in range(3):
        jobs.append(user.submit(seconds=330, cpus=4, name="same"))
        if not at_once:
            until_finished(world, user, jobs[-1])
    user.wait()
    assert [user.task(job)["attempt"] for job in jobs] == [1, 1, 1]


def test_uneven_tasks_are_not_started_where_only_an_average_one_could_end(site):
    _, user = site(queues(cpu="walltime: 10m, max_allocations: 1"))
    job = user.submit(seconds=lambda run: 140 if run.task % 2 else 20, cpus=4, tasks=10)
    user.wait()
    assert [task["attempt"] for task in user.tasks(job)] == [1] * 10


@pytest.mark.parametrize(("jobs", "tasks"), [(100, None), (10, 10)])
def test_a_line_of_short_jobs_that_moves_fast_buys_nothing_more(site, jobs, tasks):
    world, user = site(queues(cpu=""))
    until_finished(world, user, user.submit())
    for _ in range(jobs):
        user.submit(seconds=0.2, tasks=tasks)
    user.wait()
    assert len(bought(world)) == 1


def test_a_line_of_short_jobs_that_is_too_long_does(site):
    world, user = site(queues(cpu=""))
    until_finished(world, user, user.submit())
    for _ in range(200):
        user.submit(seconds=1)
    world.run_for(5)
    assert len(bought(world)) == 3


def test_a_retry_goes_to_a_longer_queue_after_the_short_one_s_walltime(site):
    world, user = site(queues(short="walltime: 2m", long="walltime: 10m"))
    job = user.submit(seconds=200)
    user.wait()
    assert (user.task(job)["reason"], user.task(job)["alloc"]) == ("walltime", "short")
    world.server.call("retry", str(job))
    user.wait()
    assert (user.task(job)["state"], user.task(job)["alloc"]) == ("finished", "long")
