import pytest

from tests.simulation.user import User, world_with


@pytest.fixture
def site():
    """Makes a simulated site from a queue file's text, and returns its world and its user."""

    def make(queue_file="queues: {}", nodes=0, **profile):
        world = world_with(queue_file)
        for _ in range(nodes):
            world.add_node(**{"cpus": 4, "mem": 64} | profile)
        world.run_for(0.1)
        return world, User(world)

    return make
