"""What pq pays for is used. The referee also checks that each purchase fits a waiting task."""

import random

import pytest

from tests.simulation.scenario import naming
from tests.simulation.sweeps import first_and_sweep
from tests.simulation.user import User, world_with

# The proportions of a 4-hour walltime, tasks of minutes and the default idle_timeout, sped up.
QUEUES = """
defaults: {backend: slurm, cpus: 4, walltime: 240s, idle_timeout: 2s, hedge_after: 15s,
           max_allocations: 2}
queues:
  cpu: {nodes: 1}
  mpi: {nodes: [2, 4]}
  gpu: {nodes: 1, gpus: 2}
server: {poll_interval: 2s}
"""
# Each with how many run at once in an allocation.
SHAPES = [
    ({"cpus": 1}, 4),
    ({"cpus": 2}, 2),
    ({"nodes": 2, "all_cpus": True}, 1),
    ({"nodes": 4, "all_cpus": True}, 1),
    ({"nodes": 2, "cpus": 2}, 2),
    ({"gpus": 1}, 2),
    ({"gpus": 0.5}, 4),
]


def share_used(seed):
    dice = random.Random(seed)
    world = world_with(QUEUES, seed)
    world.batch.waits = {name: (0, dice.choice((1, 10, 60))) for name in world.config.queues}
    user = User(world)
    for shape, at_once in dice.sample(SHAPES, dice.randint(2, 3)):
        tasks = at_once * dice.randint(35, 60)
        options = shape | {"seconds": lambda run: dice.uniform(2, 6), "tasks": tasks}
        world.after(dice.uniform(0, 10), lambda options=options: user.submit(**options))
    world.run_for(11)
    user.wait()
    used = sum(_node_seconds(execution) for execution in world.referee.executions)
    paid = world.batch.node_seconds_paid()
    hours = [queue["node_hours"] for queue in world.server.call("report")["queues"]]
    assert sum(each["paid"] for each in hours) * 3600 == pytest.approx(paid)
    assert sum(each["used"] for each in hours) * 3600 == pytest.approx(used, rel=0.05)
    return used / paid


def _node_seconds(execution):
    if execution.exit_code != 0:  # a later node is counted with the first
        return 0
    run, profile = execution.run, execution.node.profile
    gpus = execution.template.request.gpus / 10_000 / (len(profile.gpus) or 1)
    share = max(run.cpus / profile.cpus, gpus)
    return (execution.ended - execution.started) * share * (len(run.nodes) or 1)


@pytest.mark.parametrize("first", first_and_sweep(range(0, 200, 10)))
def test_nine_tenths_of_what_is_paid_is_used(first):
    for seed in range(first, first + 10):
        with naming(seed):
            assert share_used(seed) >= 0.9
