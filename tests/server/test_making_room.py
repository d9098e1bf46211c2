"""Nothing waits for what pq itself leaves idle."""

import pytest

from tests.server.helpers import bought, queues, starts, until_finished

PATIENT = "idle_timeout: 20m"


@pytest.mark.parametrize("limit", ["most_nodes", "most_jobs", "server", "queue", "budget"])
def test_an_idle_allocation_gives_way_to_one_that_is_needed(site, limit):
    keys = {"queue": ", max_allocations: 1", "budget": ", budget: 4.5"}.get(limit, "")
    server = "max_allocations: 1" if limit == "server" else ""
    world, user = site(queues(server, cpu=f"nodes: [1, 4], {PATIENT}{keys}"))
    world.batch.waits["cpu"] = (0, 0)
    if limit.startswith("most"):
        setattr(world.batch, limit, 4 if limit == "most_nodes" else 1)
    until_finished(world, user, user.submit())
    until_finished(world, user, user.submit(nodes=4), limit=25)


def test_one_that_is_in_nobody_s_way_stays(site):
    world, user = site(queues(cpu=f"nodes: [1, 4], {PATIENT}"))
    until_finished(world, user, user.submit())
    world.batch.waits["cpu"] = (100, 100)
    until_finished(world, user, user.submit(nodes=4))
    assert len(world.batch.live()) == 2


def test_no_more_are_released_than_the_cap_asks_for(site):
    world, user = site(queues("max_allocations: 3", a=f"{PATIENT}, max_pending: 3", b=""))
    until_finished(world, user, user.submit(seconds=30, tasks=12))
    until_finished(world, user, user.submit(allocs=("b",)), limit=40)
    assert [job.order.queue.name for job in world.batch.live()] == ["a", "a", "b"]


def test_one_without_time_for_the_waiting_work_gives_up_its_place(site):
    world, user = site(queues(cpu=f"walltime: 10m, max_allocations: 1, {PATIENT}"))
    first = user.submit(seconds=300)
    until_finished(world, user, user.submit(time=400.0, after=(first,)), limit=350)


def test_work_that_fits_no_real_worker_still_pauses_a_capped_queue(site, monkeypatch):
    world, user = site(queues(cpu="max_allocations: 1"))
    add_node = world.add_node
    monkeypatch.setattr(world, "add_node", lambda **profile: add_node(**profile | {"cpus": 2}))
    user.submit(cpus=4)
    world.run_for(400)
    assert len(bought(world)) == 3


def fails_once(user):
    return user.submit(code=lambda run: int(run.attempt == 1), retries=1)


def hosts(world, job):
    return [each.node.profile.host for each in world.referee.by_task[job, 0]]


def test_a_retry_takes_its_own_idle_node_if_the_others_are_busy(site):
    world, user = site(nodes=2, cpus=1)
    user.submit(seconds=500)
    job = fails_once(user)
    until_finished(world, user, job, limit=10)
    assert len(set(hosts(world, job))) == 1


def test_it_waits_for_another_while_other_work_keeps_its_own_busy(site):
    world, user = site(nodes=2, cpus=1)
    user.submit(seconds=20)
    job = fails_once(user)
    user.submit(seconds=3, tasks=20)
    user.wait()
    assert sorted(hosts(world, job)) == ["n1", "n2"]


@pytest.mark.parametrize("seconds", [0.01, 10])
@pytest.mark.parametrize("cpus", [1, 2])
def test_tasks_without_gpus_leave_cores_to_those_that_wait_for_idle_gpus(site, seconds, cpus):
    world, user = site(nodes=1, cpus=6, gpus=("0", "1"))
    plain = user.submit(seconds=seconds, tasks=3000)
    world.run_for(1)
    job = user.submit(seconds=100, gpus=1, cpus=cpus, tasks=4)
    world.run_for(1 + seconds)
    assert len(starts(world, job)) == 2
    world.run_for(0.5)
    (node,) = world.nodes
    assert sum(each.run.job == plain for each in node.running.values()) >= 1


def test_an_older_task_that_needs_every_core_is_not_starved_by_those(site):
    world, user = site(nodes=1, gpus=("0", "1"))
    user.submit(seconds=5, gpus=1)
    large = user.submit(cpus=4)
    user.submit(seconds=3, gpus=1, tasks=100)
    until_finished(world, user, large, limit=15)


@pytest.mark.parametrize(("wait", "left"), [(1, 1), (300, 3)])
def test_where_allocations_start_quickly_only_one_idles_for_long(site, wait, left):
    world, user = site(queues(cpu="idle_timeout: 100s, max_pending: 3"))
    world.batch.waits["cpu"] = (wait, wait)
    until_finished(world, user, user.submit(seconds=30, tasks=12))
    world.run_for(5)
    assert len(world.batch.live()) == 3
    world.run_for(85)
    assert len(world.batch.live()) == left


def test_a_worker_started_by_hand_leaves_after_its_idle_timeout(site):
    world, user = site(nodes=1, idle_timeout=10.0)
    for seconds in 30, 0.1:
        until_finished(world, user, user.submit(seconds=seconds))
        world.run_for(7)
    assert world.live_nodes()
    world.run_for(6)
    assert not world.live_nodes()
