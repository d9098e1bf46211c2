"""The exchange between a run's first node and its others, on the simulator's clock and network."""

import pytest

from pilot.worker.io import peer_messages as peer
from pilot.worker.task.remote_nodes import RemoteNodes
from tests.simulation import multi_node, scenario
from tests.simulation.links import Link
from tests.simulation.user import User, world_with


@pytest.fixture
def world():
    """Two workers; a task's first node is the first of them."""
    world = world_with("server: {worker_timeout: 18s}\nqueues: {}")
    for _ in range(2):
        world.add_node(cpus=1, mem=64)
        world.run_for(1)
    return world


@pytest.fixture
def user(world):
    return User(world)


@pytest.fixture
def said(monkeypatch):
    """The messages that workers send each other, but for heartbeats."""
    messages, transmit = [], Link._transmit

    def note(self, queue, message):
        if not isinstance(message, peer.Heartbeat):
            messages.append(message)
        transmit(self, queue, message)

    monkeypatch.setattr(Link, "_transmit", note)
    return messages


def result(user, job):
    user.wait()
    task = user.task(job)
    return task["state"], task["reason"], task["attempt"]


def part_on(node):
    (resources,) = node.host.runs.values()
    return resources


def test_the_whole_exchange_for_a_command_on_each_node(user, said):
    job = user.submit(nodes=2, each_node=True)
    assert result(user, job) == ("finished", None, 1)
    assert [peer.code_of(message) for message in said] == [
        *("join", "joined", "start", "output", "exited", "credit", "dismiss", "ending", "done")
    ]


def test_a_failed_copy_ends_the_others_and_is_named(world, user):
    job = user.submit(
        nodes=2,
        each_node=True,
        seconds=lambda run: 1 if run.node_rank else 1000,
        code=lambda run: 3 * run.node_rank,
    )
    assert result(user, job) == ("failed", "exit", 1)
    task = user.task(job)
    assert (task["exit_code"], task["message"]) == (3, "It failed first on n2.")
    assert part_on(world.nodes[0]).processes[0].status == -15


def test_a_launcher_that_outlives_its_failed_helper_is_ended(world, user):
    job = user.submit(nodes=2, code=3)
    while not world.nodes[0].host.runs:
        world.run_for(0.001)
    first = part_on(world.nodes[0])
    first.uses_launcher = first.launcher_hangs = True
    assert result(user, job) == ("failed", "launch", 1)
    assert "helper on n2 ended with status 3" in user.task(job)["message"]


def test_too_much_memory_on_another_node_is_the_task_s_reason(world, user):
    job = user.submit(nodes=2, each_node=True, seconds=1000)
    world.run_for(2)
    part_on(world.nodes[1]).exceed_memory()
    assert result(user, job) == ("failed", "memory", 1)
    assert "on n2" in user.task(job)["message"]


def test_output_waits_for_a_first_node_that_is_not_reading(world, user, said):
    first, other = world.nodes
    other.host.prints = multi_node.FLOOD
    job = user.submit(nodes=2, each_node=True, seconds=3)
    world.run_for(2)
    first.host.peers.cut_until = world.now + 10
    world.run_for(9)
    assert sum(isinstance(message, peer.Output) for message in said) == 3  # just over 1 MiB
    assert result(user, job) == ("finished", None, 1)
    assert part_on(first).written.size == sum(map(len, multi_node.FLOOD + multi_node.LINE))


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_broken_link_restarts_the_task(world, user, is_silent):
    job = user.submit(nodes=2, each_node=True, seconds=lambda run: 1000 if run.attempt == 1 else 1)
    world.run_for(2)
    world.nodes[0].host.peers.sever_all(is_silent)
    assert result(user, job) == ("finished", None, 2)


def test_nodes_that_cannot_meet_fail_the_task_and_say_so(world, user):
    world.nodes[1].host.peers.cut_until = world.now + 1000
    job = user.submit(nodes=2, each_node=True)
    assert result(user, job) == ("failed", "launch", 1)
    assert "n1 cannot reach the one on n2" in user.task(job)["message"]


def test_a_node_that_gets_its_run_only_after_a_long_outage_is_waited_for(world, user):
    first, other = world.nodes
    other.cut_until = world.now + 1
    job = user.submit(nodes=2, each_node=True)
    world.run_for(0.5)
    assert (len(first.running), len(other.running)) == (1, 0)
    world.server.crash(downtime=100)
    assert result(user, job) == ("finished", None, 1)


def test_storms_catch_a_first_node_that_does_not_wait_for_the_others(monkeypatch):
    dismiss = RemoteNodes.dismiss

    def dismiss_and_leave(self, then, patient):
        dismiss(self, then, patient)
        for remote in self._remotes:
            self._drop(remote)

    monkeypatch.setattr(RemoteNodes, "dismiss", dismiss_and_leave)
    with pytest.raises(AssertionError, match=r"seed \d+: .*a process outlived its run"):
        for seed in range(2000):
            scenario.run(seed)
