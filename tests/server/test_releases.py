"""Outdated and foreign workers, and runs that come back unstarted."""

import pytest

from pilot.protocol import messages as m
from pilot.protocol.features import OF_THIS_RELEASE
from pilot.server.execution.bounces import MOST_BOUNCES
from pilot.server.store import format as store_format
from tests.server.test_buying import bought, queue, queues


def events(world, name):
    return [row for row in world.server.call("events", 0, False)["rows"] if row["event"] == name]


def why(world, job):
    answer = world.server.call("why", str(job), None)
    return "\n".join([answer["summary"], *answer["details"]])


def workers(world):
    return world.server.call("workers", False)


def with_an_outdated_allocation(site, settings):
    world, user = site(queues(cpu=f"idle_timeout: 30m, {settings}"))
    world.upgraded_at += 60
    running = user.submit(seconds=300)
    world.run_for(55)
    world.server.crash(downtime=1)
    world.run_for(5)
    assert [worker["outdated"] for worker in workers(world)] == [True]
    return world, user, running


def test_an_outdated_allocation_serves_until_it_is_in_the_way(site):
    world, user, running = with_an_outdated_allocation(site, "max_allocations: 2")
    commands = user.submit(tasks=6)
    world.run_for(5)
    assert {task["state"] for task in user.tasks(commands)} == {"finished"}
    calls = user.submit_calls(3)
    world.run_for(30)
    assert {task["batch_id"] for task in user.tasks(calls)} == {"2"}
    assert [worker["state"] for worker in workers(world)] == ["running"] * 2
    user.wait()
    assert user.task(running)["attempt"] == 1


def test_at_a_cap_it_is_drained_although_commands_keep_coming(site):
    world, user, running = with_an_outdated_allocation(site, "max_allocations: 1")
    calls = user.submit_calls(1)
    world.run_for(2)
    user.submit(tasks=400, seconds=10)
    world.run_for(60)
    (worker,) = workers(world)
    assert (worker["state"], worker["tasks"]) == ("draining", 1)
    assert f"job {calls} needs function calls" in worker["reason"]
    assert "outdated (pq 0.1.0)" in why(world, calls)
    world.run_until(lambda: user.task(calls)["state"] == "finished", limit=300)
    assert user.task(running)["attempt"] == 1 and len(bought(world)) == 2


def test_the_drain_ends_when_its_cause_is_canceled(site):
    world, user, _ = with_an_outdated_allocation(site, "max_allocations: 1")
    calls = user.submit_calls(1)
    world.run_for(2)
    command = user.submit()
    world.server.call("cancel", [(str(calls), None)])
    world.run_for(5)
    assert user.task(command)["state"] == "finished" and len(bought(world)) == 1


def test_it_is_not_drained_for_a_replacement_that_cannot_be_bought(site):
    world, user, _ = with_an_outdated_allocation(site, "max_allocations: 1")
    world.server.call("pause_queue", "cpu")
    user.submit_calls(1)
    world.run_for(400)
    commands = user.submit(tasks=30)
    world.run_for(30)
    assert {task["state"] for task in user.tasks(commands)} == {"finished"}


def test_a_queue_that_only_gets_outdated_workers_is_paused(site):
    world, user = site(queues(cpu=""))
    world.upgraded_at += 9999
    user.submit_calls(1)
    world.run_for(900)
    assert len(bought(world)) == 3
    assert "upgrade the pq that this queue's nodes run" in queue(world, "cpu")["reason"]


def test_a_new_worker_of_another_old_installation_gets_function_calls(site):
    world, user = site(queues(cpu="pq_command: /old/bin/pq"))
    world.upgraded_at += 9999
    calls = user.submit_calls(1)
    user.wait()
    assert user.task(calls)["state"] == "finished" and len(bought(world)) == 1


@pytest.mark.parametrize("fate", ["another store", "a later server"])
def test_a_worker_that_does_not_belong_here_is_told_so_and_gets_no_task(site, fate):
    world, user = site(nodes=1)
    backup = store_format.in_memory()
    if fate == "a later server":
        world.server.database.backup(backup)
        for _ in range(2):
            world.server.crash(downtime=1)
            world.run_for(5)
    world.server.crash(downtime=1)
    world.server.database, world.server._epoch = backup, 1
    world.run_for(1.1)
    job = user.submit()
    world.run_for(10)
    assert not world.live_nodes() and not workers(world)
    assert [fate in event["reason"] for event in events(world, "worker_turned_away")] == [True]
    assert not events(world, "task_started") and user.task(job)["state"] == "waiting"


def hand_back(node, which=lambda run: True):
    node.machine._may_start = lambda held, now: not which(held.run)


def unable_to_read(node):
    """It drops each frame that has a run in it, as after an unreadable field."""
    received = node.machine.received
    node.machine.received = lambda frame, now: (
        any(type(message) is m.Run for message in frame.messages) or received(frame, now)
    )


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("defect", [hand_back, unable_to_read])
def test_a_run_that_bounces_is_bounded_and_explained(site, defect, nodes):
    world, user = site(nodes=nodes)
    defect(world.nodes[-1])
    job = user.submit(nodes=nodes, seconds=500)
    world.run_for(900)
    assert "handed back unstarted" in why(world, job)
    assert "it handed its tasks back" in why(world, job)
    world.server.crash()
    world.run_for(60)
    user.wait(limit=9000)
    assert (user.task(job)["state"], user.task(job)["reason"]) == ("failed", "launch")
    assert f"unstarted {MOST_BOUNCES} times in a row, last by worker" in why(world, job)
    assert len(events(world, "task_started")) == MOST_BOUNCES


def test_a_worker_that_hands_everything_back_costs_no_task(site):
    world, user = site(nodes=2)
    hand_back(world.nodes[0])
    job = user.submit(tasks=100, seconds=20)
    user.wait()
    assert {(task["state"], task["attempt"]) for task in user.tasks(job)} == {("finished", 1)}
    assert len(events(world, "task_started")) < 150


def test_a_task_that_is_handed_back_everywhere_costs_no_worker(site):
    world, user = site(nodes=2)
    for node in world.nodes:
        hand_back(node, lambda run: run.job == 1)
    bad, good = user.submit(), user.submit(tasks=200, seconds=2)
    user.wait(limit=100)
    assert user.task(bad)["state"] == "failed"
    assert {task["state"] for task in user.tasks(good)} == {"finished"}
    assert [worker["state"] for worker in workers(world)] == ["running"] * 2


def test_tasks_that_workers_hand_back_for_their_walltime_do_not_bounce(site):
    world, user = site()
    for _ in range(16):
        world.add_node(walltime=1000, cpus=1)
    world.run_for(1)
    for worker in world.server.state.registry.workers.values():
        worker.deadline += 5  # as if the server had read each `Hello` that late
    world.run_for(400)
    job = user.submit(time=600.0)
    world.run_for(10)
    assert user.task(job)["state"] == "waiting" and not events(world, "worker_set_aside")
    assert len(events(world, "task_started")) == 16


def test_a_new_worker_that_an_old_server_admitted_is_not_drained(site):
    world, user, _ = with_an_outdated_allocation(site, "max_allocations: 1")
    calls = user.submit_calls(1)
    world.run_for(2)
    world.server.crash(downtime=1)
    machine = world.nodes[0].machine
    machine.profile = machine.profile._replace(version="9", features=tuple(OF_THIS_RELEASE))
    world.nodes[0].profile = machine.profile
    world.run_for(10)
    assert (user.task(calls)["state"], user.task(calls)["batch_id"]) == ("finished", "1")


def test_an_old_installation_reruns_a_task_that_was_cut_short(site):
    world, user = site(queues(cpu="cpus: 1, walltime: 10m, max_allocations: 1"))
    world.upgraded_at += 9999
    user.submit(seconds=450, priority=1)
    job = user.submit(seconds=200)
    user.wait()
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", 2)


def test_an_old_worker_whose_first_hello_is_lost_is_not_taken_for_a_foreign_one(site):
    world, user = site()
    world.upgraded_at += 60
    world.server.planned_mishaps = {world.server.writes + 1: "full"}
    world.add_node(cpus=1)
    world.run_for(10)
    user.submit()
    user.wait(limit=10)
    assert world.nodes[0].machine._session == 2
