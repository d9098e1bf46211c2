"""Allocations whose workers die or fall silent, that are suspended, or whose dates are wrong."""

import math

import pytest

QUEUES = """\
server: {{worker_timeout: 60s, poll_interval: {poll}}}
queues:
  cpu: {{backend: slurm, cpus: 1, walltime: 1h, idle_timeout: 20s, {keys}}}
"""


@pytest.fixture
def running(site):
    """A site with one task that runs in an allocation: the world, user, job and batch job."""

    def make(keys="", poll="5s", seconds=500):
        world, user = site(QUEUES.format(keys=keys, poll=poll))
        job = user.submit(seconds=lambda run: seconds if run.attempt == 1 else 1)
        world.run_until(lambda: world.referee.executions)
        world.run_for(3)
        return world, user, job, world.batch.live()[0]

    return make


def allocations(world):
    return world.server.call("queues", True)[0]["allocations"]


def worker_states(world):
    return sorted(worker["state"] for worker in world.server.call("workers", True))


def paid(world):
    return world.server.call("report")["queues"][0]["node_hours"]["paid"] * 3600


def test_a_restarted_worker_takes_over_at_once_in_the_same_allocation(running):
    world, user, job, batch_job = running()
    world.batch.restart_worker(batch_job, batch_job.nodes[0])
    world.run_for(5)
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", 2)
    assert worker_states(world) == ["lost", "running"]
    user.wait()
    assert len(world.batch.jobs) == 1


def test_an_allocation_without_workers_is_kept_for_a_timeout_but_is_no_supply(running):
    world, user, job, batch_job = running()
    batch_job.nodes[0].cut_until = math.inf
    world.run_for(100)
    assert user.task(job)["state"] == "finished"
    assert batch_job.ended is None
    world.run_for(40)
    assert batch_job.ended
    assert "its workers were lost" in allocations(world)[0]["reason"]


@pytest.mark.parametrize("poll", ["5s", "10m"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_suspended_allocation_is_waited_for(running, poll, restarts):
    world, user, job, batch_job = running(poll=poll)
    world.batch.suspend(batch_job)
    world.run_for(100)
    if restarts:
        world.server.crash(downtime=5)
    world.run_for(200)
    assert [each["state"] for each in allocations(world)] == ["suspended"]
    assert worker_states(world) == ["suspect"]
    world.batch.suspend(batch_job, False)
    batch_job.nodes[0].cut_until = world.now + 40
    user.wait()
    assert (user.task(job)["attempt"], len(world.batch.jobs)) == (1, 1)


def test_suspended_time_is_not_paid(running):
    world, user, _, batch_job = running()
    world.batch.suspend(batch_job)
    world.run_for(150)
    world.server.crash(downtime=5)
    world.run_for(150)
    world.batch.suspend(batch_job, False)
    user.wait()
    assert paid(world) == pytest.approx(batch_job.ended - batch_job.started - 300, abs=10)


def test_a_silent_worker_is_lost_although_listings_fail(running):
    world, _, _, batch_job = running("max_allocations: 1")
    world.weather.batch_trouble = 1
    batch_job.nodes[0].cut_until = math.inf
    world.run_for(70)
    assert worker_states(world) == ["lost"]


@pytest.mark.parametrize("skew", [-10800, 10800])
@pytest.mark.parametrize("is_jump", [False, True])
def test_wrong_dates_in_listings_cost_nothing(site, skew, is_jump):
    world, user = site(QUEUES.format(keys="budget: 1", poll="5s"))
    world.batch.waits["cpu"] = (100, 100)
    world.batch.skew = 0 if is_jump else skew
    user.submit(seconds=100)
    world.run_for(150)
    world.batch.skew = skew
    world.run_for(20)
    assert paid(world) == pytest.approx(70, abs=8)
    user.wait()
    assert paid(world) == pytest.approx(world.batch.node_seconds_paid(), abs=8)


@pytest.mark.parametrize("jump", [-10800, 10800])
def test_a_jump_between_two_servers_costs_no_more_than_the_walltime(running, jump):
    world, user, job, _ = running(seconds=100)
    (allocation,) = world.server.state.supply.live.values()
    allocation.submitted -= jump
    allocation.started -= jump
    allocation.usage.samples.clear()
    world.server.state.allocator.changed[allocation] = None
    world.run_for(2)
    world.server.crash(downtime=5)
    world.run_for(30)
    assert 0 < paid(world) <= 3600 + 121
    user.wait()
    assert user.task(job)["attempt"] == 1
    assert paid(world) == pytest.approx(world.batch.node_seconds_paid(), abs=20)


def test_an_allocation_that_lost_a_node_is_replaced_for_a_job_that_needs_all(running):
    world, user, job, batch_job = running("nodes: 2, max_allocations: 1", seconds=300)
    next(node for node in batch_job.nodes if not node.running).die()
    wide = user.submit(nodes=2)
    user.submit(seconds=10, tasks=200, max_parallel=1)
    world.run_until(lambda: user.task(wide)["state"] == "finished", limit=400)
    assert (user.task(job)["attempt"], len(world.batch.jobs)) == (1, 2)
