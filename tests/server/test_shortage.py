"""A store on its reserve takes nothing new, and keeps what it is told of old work."""

import pytest

from pilot.model.errors import ServerUnavailable
from tests.simulation.user import User, world_with

QUEUES = "queues: {cpu: {backend: slurm, cpus: 1, walltime: 1h, max_allocations: 1}}"


def test_a_failed_write_is_done_again_and_then_nothing_starts():
    world = world_with(QUEUES)
    user, server = User(world), world.server
    job, other = user.submit(seconds=30, tasks=3), user.submit()
    world.run_until(lambda: world.referee.executions)
    server.planned_mishaps, server.short_until = {server.writes + 1: "full"}, world.now + 1000
    assert server.call("cancel", [(str(other), None)]) == 1
    with pytest.raises(ServerUnavailable, match="full"):
        server.call("retry", str(other))
    world.run_for(900)
    assert [task["state"] for task in user.tasks(job)] == ["finished", "waiting", "waiting"]
    assert len(world.batch.jobs) == 1 and not world.batch.live()
    user.wait()
    assert len(world.referee.executions) == 3


def test_cancel_is_tried_even_after_the_reserve_has_failed():
    world = world_with()
    user, server = User(world), world.server
    job = user.submit()
    server.planned_mishaps = {server.writes + 1: "full", server.writes + 2: "full"}
    with pytest.raises(ServerUnavailable):
        server.call("cancel", [(str(job), None)])
    assert server.machine.trouble
    assert server.call("cancel", [(str(job), None)]) == 1
