"""A larger allocation runs its queue's smaller tasks, while that costs less than buying anew."""

import pytest

from tests.server.helpers import bought, queues, starts, until_finished, why


@pytest.fixture
def idle_eight(site):
    """An allocation of eight nodes that has just fallen idle. Any other takes long to start."""
    world, user = site(queues(cpu="nodes: [1, 8], idle_timeout: 60s", other="tags: x"))
    until_finished(world, user, user.submit(nodes=8))
    world.batch.waits = {"cpu": (100, 100), "other": (100, 100)}
    return world, user


@pytest.mark.parametrize("options", [{}, {"time": 50.0}, {"time": 70.0}, {"nodes": 2}])
def test_a_small_task_starts_at_once(idle_eight, options):
    world, user = idle_eight
    until_finished(world, user, user.submit(**options), limit=3)
    user.wait()
    assert bought(world) == [("cpu", 8)]


@pytest.mark.parametrize("options", [{"time": 600.0}, {"max_restarts": 0}])
def test_one_that_could_hold_it_for_long_buys_its_own_and_why_names_it(idle_eight, options):
    world, user = idle_eight
    job = user.submit(**options)
    world.run_for(2)
    assert "idle allocation cpu.1: a smaller allocation costs less" in why(world, job)
    assert "is waiting for an allocation to start" in why(world, job)
    user.wait()
    assert bought(world) == [("cpu", 8), ("cpu", 1)]


def test_another_queue_s_task_stays_out_and_why_names_it(idle_eight):
    world, user = idle_eight
    pinned, tagged = user.submit(allocs=("other",)), user.submit(tags=("x",))
    world.run_for(2)
    assert "cpu.1 is idle, but belongs to queue cpu (not named by --alloc)" in why(world, pinned)
    assert "cpu.1 is idle, but lacks the tag x" in why(world, tagged)
    user.wait()
    assert user.task(pinned)["alloc"] == "other"


def test_long_tasks_that_fill_it_keep_it(idle_eight):
    world, user = idle_eight
    world.server.call("pause_queue", "cpu")
    job = user.submit(seconds=100, time=600.0, tasks=64)
    world.run_for(105)
    assert len(starts(world, job)) == 64


@pytest.mark.parametrize("seconds", [5, 45])
@pytest.mark.parametrize("options", [{}, {"time": 50.0}, {"name": "same"}])
def test_a_trickle_does_not(idle_eight, seconds, options):
    world, user = idle_eight
    began = world.now
    for _ in range(15):
        user.submit(seconds=seconds, **options)
        world.run_for(20)
    user.wait()
    large, small, *_ = world.batch.jobs.values()
    assert large.ended < began + 60 + 50 + 5
    assert small.order.nodes == 1


def test_spare_nodes_beside_a_wide_task_are_used(site):
    world, user = site(queues(cpu="nodes: [1, 4]"))
    wide = user.submit(seconds=500, nodes=3, all_cpus=True)
    world.run_until(lambda: starts(world, wide))
    until_finished(world, user, user.submit(seconds=100, time=200.0, tasks=4), limit=105)
    assert bought(world) == [("cpu", 4)]


def test_small_tasks_leave_a_new_allocation_to_the_task_that_it_was_bought_for(site):
    world, user = site(queues(cpu="nodes: [1, 4], max_allocations: 1"))
    wide = user.submit(nodes=4, all_cpus=True)
    world.run_for(1)
    user.submit(seconds=500, tasks=16)
    until_finished(world, user, wide, limit=25)


def test_a_task_that_proves_long_is_moved_once(idle_eight):
    world, user = idle_eight
    job = user.submit(seconds=1500)
    world.run_for(400)
    assert "cpu.1 was given up: it ran only smaller tasks" in why(world, job)
    user.wait()
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", 2)
    assert world.batch.node_seconds_paid() < 8 * 400 + 1600


def test_but_not_where_that_saves_at_most_half(site):
    world, user = site(queues(cpu="nodes: [1, 2]"))
    until_finished(world, user, user.submit(nodes=2))
    job = user.submit(seconds=1000)
    user.wait()
    assert (user.task(job)["attempt"], bought(world)) == (1, [("cpu", 2)])


def test_nor_while_its_queue_cannot_buy(idle_eight):
    world, user = idle_eight
    job = user.submit(seconds=700)
    world.server.call("pause_queue", "cpu")
    until_finished(world, user, job, limit=710)


@pytest.mark.parametrize("options", [{"time": 3000.0}, {"max_restarts": 0}])
def test_a_little_more_than_one_node_s_worth_is_priced_as_two_nodes(idle_eight, options):
    world, user = idle_eight
    user.submit(seconds=100, tasks=5, **options)
    world.run_for(3)
    assert bought(world) == [("cpu", 8), ("cpu", 1), ("cpu", 1)]


@pytest.mark.parametrize("options", [{"max_per_node": 1}, {"resources": (("disk", 10000),)}])
def test_tasks_can_fill_it_by_other_means_than_cpus(site, options):
    world, user = site(queues(cpu="nodes: [1, 8], cpus: 32, resources: {disk: 1}"))
    until_finished(world, user, user.submit(nodes=8))
    until_finished(world, user, user.submit(seconds=500, tasks=8, **options), limit=505)


def test_a_straggler_is_not_moved_into_a_long_wait(site):
    world, user = site(queues(cpu="nodes: [1, 8]"))
    world.batch.waits["cpu"] = (1000, 1000)
    until_finished(world, user, user.submit(nodes=8))
    job = user.submit(seconds=lambda run: 100 if run.task else 500, tasks=32, time=3400.0)
    until_finished(world, user, job, limit=505)
