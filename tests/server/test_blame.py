"""Tasks, nodes and queues are not punished for what is no fault of theirs."""

import pytest

from tests.server.test_buying import bought, queue, queues


def test_allocations_that_came_and_went_without_a_server_pause_nothing(site):
    world, user = site(queues(cpu="max_pending: 4"))
    world.batch.waits["cpu"] = (50, 50)
    user.submit(seconds=100, tasks=16)
    world.run_for(10)
    world.server.crash(downtime=1000)
    world.run_for(1100)
    assert queue(world, "cpu")["state"] == "active"
    user.wait()


def test_workers_that_waited_long_for_a_server_get_time_to_find_it(site):
    world, user = site(queues(cpu="idle_timeout: 30m"))
    world.batch.waits["cpu"] = (50, 50)
    user.submit()
    world.run_for(10)
    world.server.crash(downtime=1000)
    world.run_for(990)
    world.nodes[0].cut_until = world.now + 20
    user.wait()
    assert len(bought(world)) == 1


def test_spare_allocations_that_idle_to_their_walltime_pause_nothing(site):
    world, user = site(queues(cpu="walltime: 5m, idle_timeout: 10m, max_pending: 4"))
    world.batch.waits["cpu"] = (50, 50)
    job = user.submit(tasks=16)
    world.run_for(10)
    world.server.call("cancel", [(str(job), None)])
    user.wait()
    assert (len(bought(world)), queue(world, "cpu")["state"]) == (4, "active")


def test_nothing_is_bought_for_a_retry_whose_own_allocation_is_idle(site):
    world, user = site(queues(cpu="cpus: 1"))
    user.submit(seconds=2000)
    world.run_for(30)
    job = user.submit(code=lambda run: int(run.attempt == 1), retries=1)
    world.run_for(400)
    assert (user.task(job)["state"], len(bought(world))) == ("finished", 2)


def test_retrying_bad_inputs_sets_no_node_aside(site):
    world, user = site(queues(cpu="max_allocations: 1"))
    job = user.submit(tasks=100, code=lambda run: int(run.task % 4 == 0))
    user.wait()
    world.server.call("retry", str(job))
    user.wait()
    assert [each.order.excluded for each in world.batch.jobs.values()] == [(), ()]


def test_a_job_that_begins_to_fail_everywhere_sets_no_node_aside(site):
    world, user = site(queues(cpu="max_allocations: 1"))
    user.submit(tasks=200, code=lambda _: int(len(world.batch.jobs) > 1))
    world.run_until(lambda: len(world.referee.executions) > 100)
    world.server.call("cancel_allocations", "cpu")
    user.wait()
    assert len(bought(world)) == 2


@pytest.mark.parametrize(("own", "lender", "seconds"), [("1h", "5m", 400), ("10m", "30m", 450)])
def test_a_guest_that_is_cut_short_goes_back_to_its_own_queue(site, own, lender, seconds):
    gpu = f"gpus: 1, backfill: true, walltime: {lender}"
    world, user = site(queues(cpu=f"walltime: {own}", gpu=gpu))
    world.batch.waits = {"cpu": (600, 600), "gpu": (0, 0)}
    before = 1400 if lender == "30m" else 0
    user.submit(seconds=before + 30, gpus=1)
    world.run_for(before + 3)
    job = user.submit(seconds=seconds)
    user.wait()
    assert [user.task(job)[key] for key in ("state", "attempt", "alloc")] == ["finished", 2, "cpu"]


def test_a_task_that_was_cut_short_still_runs_after_the_walltime_is_lowered(site):
    world, user = site(queues(cpu="walltime: 10m"))
    first = user.submit(seconds=350)
    job = user.submit(seconds=260, cpus=2, after=(first,))
    world.run_for(100)
    world.server.call("pause_queue", "cpu")
    world.run_for(600)
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("waiting", 1)
    world.server.call("load_queues", queues(cpu="walltime: 6m"), None)
    world.server.call("resume_queue", "cpu")
    user.wait()
    assert user.task(job)["state"] == "finished"
