"""Servers, workers and links that go away, and may come back."""

import pytest

from pilot.model.errors import ServerUnavailable

BY_HAND = "queues: {}\nserver: {worker_timeout: 60s}"
BOUGHT = "queues: {cpu: {backend: slurm, cpus: 4, walltime: 1h, idle_timeout: 20s}}"


def states(world):
    return [worker["state"] for worker in world.server.call("workers", True)]


def test_a_silent_worker_is_suspect_then_lost_and_its_old_attempt_is_killed(site):
    world, user = site(BY_HAND, nodes=2, cpus=1)
    job = user.submit(seconds=lambda run: 1000 if run.attempt == 1 else 50)
    world.run_for(1)
    (first,) = world.referee.executions
    first.node.cut_until = world.now + 80
    world.run_for(40)
    assert sorted(states(world)) == ["running", "suspect"]
    assert user.task(job)["attempt"] == 1
    world.run_for(30)
    assert sorted(states(world)) == ["lost", "running"]
    user.wait(limit=60)
    assert (user.task(job)["attempt"], first.exit_code) == (2, 143)
    assert states(world) == ["running", "running"]


def test_max_restarts_bounds_the_reruns(site):
    world, user = site(BY_HAND, nodes=3, cpus=1)
    job = user.submit(seconds=1000, max_restarts=1, retries=5)
    for attempt in (1, 2):
        world.run_until(lambda attempt=attempt: len(world.referee.executions) == attempt)
        world.referee.executions[-1].node.die()
    user.wait()
    assert (user.task(job)["reason"], user.task(job)["attempt"]) == ("worker_lost", 2)


def test_losing_one_node_ends_the_attempt_on_all(site):
    world, user = site(BY_HAND, nodes=3, cpus=1)
    job = user.submit(seconds=lambda run: 1000 if run.attempt == 1 else 1, nodes=2)
    world.run_for(1)
    next(each for each in world.referee.executions if each.run.node_rank).node.die()
    user.wait(limit=100)
    assert user.task(job)["attempt"] == 2


def test_a_node_that_is_back_has_all_its_room_while_the_other_has_yet_to_report(site):
    world, user = site(BY_HAND, nodes=2, cpus=1)
    user.submit(seconds=1000, nodes=2, max_restarts=0)
    world.run_for(1)
    back, silent = world.nodes
    back.cut_until = world.now + 70
    world.run_for(40)
    silent.cut_until = world.now + 1000
    job = user.submit(seconds=100)
    world.run_until(lambda: user.task(job)["state"] == "running", 55)
    world.server.crash(downtime=1)
    world.run_for(5)
    assert world.server.call("status")["workers"]["cpus_used"] == 2


def test_a_stalled_server_loses_nobody(site):
    world, user = site(BY_HAND, nodes=2)
    job = user.submit(seconds=500, tasks=8)
    world.run_for(1)
    world.server.stalled_until = world.now + 300
    for node in world.nodes:  # so that no heartbeat is waiting when it wakes
        node.cut_until = world.now + 305
    user.wait()
    assert {task["attempt"] for task in user.tasks(job)} == {1}


def test_without_a_server_workers_finish_leave_and_hand_down_their_results(site):
    world, user = site(BOUGHT)
    job = user.submit(seconds=100, tasks=4)
    world.run_until(lambda: world.referee.executions)
    world.server.crash(downtime=1000)
    world.run_for(100 + 20 + 120 + 10)
    assert not world.batch.live()
    user.wait()
    assert len(world.referee.executions) == 4
    assert {round(task["ended"] - task["started"]) for task in user.tasks(job)} == {100}
    assert max(task["ended"] for task in user.tasks(job)) < world.now - 600


def test_a_new_server_adopts_running_and_pending_allocations(site):
    world, user = site(BOUGHT)
    user.submit(seconds=300, tasks=4)
    world.run_for(30)
    world.batch.waits["cpu"] = (100, 100)
    user.submit(seconds=300, tasks=4)
    world.run_for(10)
    world.server.crash(downtime=5)
    user.wait()
    assert (len(world.batch.jobs), len(world.referee.executions)) == (2, 8)


def test_a_full_disk_acknowledges_nothing_and_still_lists(site):
    world, user = site(BY_HAND, nodes=1)
    job = user.submit(seconds=5)
    world.run_for(1)
    world.weather.full_disk = 1
    answers = []
    world.server.send_call("cancel", ([(str(job), None)],), answers.append)
    assert isinstance(answers[0], ServerUnavailable)
    world.run_for(300)
    assert user.task(job)["state"] == "running"
    assert "full" in world.server.call("status")["warnings"][0]
    world.weather.full_disk = 0
    user.wait()
    assert (user.task(job)["state"], len(world.referee.executions)) == ("finished", 1)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("seconds", [70, 200])
@pytest.mark.parametrize("crashes", [False, True])
def test_workers_that_return_late_keep_what_nothing_has_replaced(site, nodes, seconds, crashes):
    world, user = site(BY_HAND, nodes=nodes, cpus=1)
    job = user.submit(seconds=seconds, nodes=nodes, max_restarts=1)
    world.run_for(1)
    for number, node in enumerate(world.nodes):
        node.cut_until = world.now + 90 + 5 * number
    world.run_for(80)
    assert user.task(job)["state"] == "waiting"
    if crashes:
        world.server.crash(downtime=1)
    user.wait()
    assert [user.task(job)[key] for key in ("state", "attempt")] == ["finished", 1]
    assert len(world.referee.executions) == nodes


def test_a_lost_worker_s_farewell_still_counts(site):
    world, user = site(BY_HAND, nodes=1, idle_timeout=10.0)
    job = user.submit(seconds=30)
    world.run_for(1)
    world.nodes[0].cut_until = world.now + 1000
    user.wait(limit=200)
    assert user.task(job)["state"] == "finished"


def test_what_follows_a_canceled_task_waits_for_its_worker_to_be_lost(site):
    world, user = site(BY_HAND, nodes=2, cpus=1)
    job = user.submit(seconds=lambda run: 1000 if run.attempt == 1 else 1)
    world.run_for(1)
    world.referee.executions[0].node.cut_until = world.now + 1000
    world.server.call("cancel", [(str(job), None)])
    after = user.submit(after_any=(job,))
    world.run_for(50)
    assert user.task(after)["state"] == "waiting"
    world.run_for(20)
    assert user.task(after)["state"] == "finished"
