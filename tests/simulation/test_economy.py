"""What pq pays for is used. The referee also checks that each purchase fits a waiting task."""

import random
from statistics import fmean

import pytest

from tests.simulation.scenario import naming
from tests.simulation.sweeps import first_and_sweep
from tests.simulation.user import User, world_with

MINUTE, HOUR = 60, 3600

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


@pytest.fixture
def long_days(monkeypatch):
    """Leaves out what makes simulated hours slow, and what other tests check."""
    monkeypatch.setattr("tests.simulation.server_host.validate", lambda state: None)
    monkeypatch.setattr("tests.simulation.nodes._TICK", 10.0)
    monkeypatch.setattr("pilot.server.machine.TICK", 5.0)


# Queue waits, the tasks' durations, and their shape.
CAMPAIGNS = [
    ((2 * MINUTE, 10 * MINUTE), (2 * MINUTE, 10 * MINUTE), SHAPES[0]),
    ((5 * MINUTE, HOUR), (5 * MINUTE, 20 * MINUTE), SHAPES[5]),
    ((30 * MINUTE, 2 * HOUR), (MINUTE, 3 * MINUTE), SHAPES[2]),
]


def campaign(waits, durations, shape_and_count, seed):
    """The node-seconds that are used, and those that are paid."""
    shape, at_once = shape_and_count
    queue = "{backend: slurm, cpus: 4, gpus: 2, nodes: [1, 2], walltime: 2h, max_allocations: 4}"
    world = world_with(f"queues: {{q: {queue}}}", seed)
    world.batch.waits["q"] = waits
    user = User(world)
    tasks = round(at_once * 15 * HOUR / fmean(durations))
    user.submit(seconds=lambda run: world.random.uniform(*durations), tasks=tasks, **shape)
    user.wait(limit=24 * HOUR)
    return sum(map(_node_seconds, world.referee.executions)), world.batch.node_seconds_paid()


@pytest.mark.usefixtures("long_days")
@pytest.mark.parametrize("case", first_and_sweep(range(len(CAMPAIGNS))))
def test_with_real_waits_and_the_defaults_nineteen_twentieths_are(case):
    used, paid = zip(*(campaign(*CAMPAIGNS[case], seed) for seed in range(3)), strict=True)
    assert sum(used) >= 0.95 * sum(paid)


def chain_of_ten(buy_ahead, waits, seconds, time, seed=0):
    """The time that it spends in the batch queue, and the node-seconds that it costs."""
    queue = f"{{backend: slurm, cpus: 4, walltime: 1h, buy_ahead: {buy_ahead}s, max_pending: 3}}"
    world = world_with(f"queues: {{q: {queue}}}", seed)
    world.batch.waits["q"] = waits
    user, began, after = User(world), world.now, ()
    for _ in range(10):
        after = (user.submit(seconds=seconds, time=time, after=after),)
    user.wait(limit=48 * HOUR)
    assert user.task(after[0])["state"] == "finished"
    runs = world.referee.executions
    running = sum(each.ended - each.started for each in runs)
    return runs[-1].ended - began - running, world.batch.node_seconds_paid()


CHAINS = [
    ((5 * MINUTE, 10 * MINUTE), 50 * MINUTE, 55.0 * MINUTE),
    ((30 * MINUTE, 30 * MINUTE), 56 * MINUTE, None),
    ((2 * HOUR, 2 * HOUR), 55 * MINUTE, 56.0 * MINUTE),
]


@pytest.mark.usefixtures("long_days")
@pytest.mark.parametrize("case", first_and_sweep(range(len(CHAINS))))
def test_buying_ahead_saves_a_chain_three_quarters_of_its_waits_for_a_tenth_more(case):
    waits = CHAINS[case][0]
    queued, paid = chain_of_ten(0, *CHAINS[case])
    queued_ahead, paid_ahead = chain_of_ten(waits[1], *CHAINS[case])
    assert queued_ahead < queued / 4
    assert paid_ahead <= 1.1 * paid
