"""Many waiting classes cost next to nothing while nothing happens, and delay no decision."""

from collections import Counter

import pytest

from pilot.server.entities.capacity import Capacity
from pilot.server.placement import placer
from pilot.server.queueing import chore
from pilot.server.supply.demand import BacklogDemand

MANY = 100
QUEUE = """
server: {poll_interval: 5s}
queues: {cpu: {backend: slurm, cpus: 4, walltime: 9h, idle_timeout: 20s, max_allocations: 1}}
"""


@pytest.fixture
def calls(monkeypatch):
    """Counts tries to fit a class, and plans. `MANY` classes earn chores their longest rest."""
    monkeypatch.setattr(chore, "FEW_CLASSES", 1)
    found = Counter()

    def count(kind, name):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: found.update([name]) or real(*given))

    count(Capacity, "fits")
    count(BacklogDemand, "wants")
    return found


OBSTACLES = {
    "gpus": ({"gpus": 1}, lambda n: {"gpus": 1, "time": 600.0 + n}),
    "memory": ({"mem": 600}, lambda n: {"mem": 401 + n}),
    "walltime": ({}, lambda n: {"time": 9000.0 + n}),
    "reservation": ({"time": 900.0}, lambda n: {"cpus": 1 if n else 4, "time": 1000.0 + n}),
    "nodes": ({}, lambda n: {"nodes": 2, "time": 600.0 + n}),
}


@pytest.mark.parametrize(("running", "waiting"), OBSTACLES.values(), ids=OBSTACLES)
def test_a_lane_is_not_walked_if_nothing_in_it_can_start(site, calls, running, waiting):
    world, user = site(nodes=1, mem=1000, gpus=("a",), walltime=5000)
    user.submit(seconds=800, **running)
    for number in range(MANY):
        user.submit(**waiting(number))
    world.run_for(2)
    calls.clear()
    world.run_for(10)
    assert calls["fits"] < 10 * MANY / 2
    small = user.submit(seconds=0.1, time=5.0)
    world.run_for(0.5)
    assert user.task(small)["state"] == "finished"


@pytest.mark.parametrize("seed", range(4))
def test_asking_the_shapes_changes_no_decision(site, monkeypatch, seed):
    def starts(short_walk):
        monkeypatch.setattr(placer, "_SHORT_WALK", short_walk)
        world, user = site(nodes=3, gpus=("a",), walltime=200, group="g")
        world.random.seed(seed)
        pick = world.random.choice
        for _ in range(50):
            user.submit(
                seconds=pick([2, 5, 9]),
                cpus=pick([1, 1, 2, 4]),
                nodes=pick([1, 1, 1, 2]),
                gpus=pick([0, 0, 0.5, 1]),
                mem=pick(range(40)),
                time=pick([None, 10.0, 30.0, 150.0]),
                priority=pick([0, 0, 1]),
            )
        world.run_for(150)
        return [(each.run.job, each.run.nodes) for each in world.referee.executions]

    assert len(found := starts(1)) > 30
    assert found == starts(10**6)


def test_plans_rest_until_something_happens(site, calls):
    world, user = site(QUEUE)
    world.batch.waits["cpu"] = (300, 300)
    jobs = [user.submit(seconds=100, time=600.0 + number) for number in range(MANY)]
    world.run_for(10)
    calls.clear()
    world.run_for(100)
    assert calls["wants"] <= 2
    user.insist("cancel", [(str(job), None) for job in jobs])
    world.run_for(18)
    (allocation,) = world.server.state.supply.live.values()
    assert allocation.released is None
    world.run_for(4)
    assert allocation.released


def test_an_idle_allocation_is_released_on_time(site, calls):
    world, user = site(QUEUE)
    jobs = [user.submit(seconds=0.1, time=600.0 + number) for number in range(MANY)]
    world.run_until(lambda: user.task(jobs[-1])["state"] == "finished")
    (allocation,) = world.server.state.supply.live.values()
    world.run_for(23)
    assert allocation.reason == "it was idle"


def test_many_commands_that_ran_before_share_a_few_classes(site):
    world, user = site(nodes=1, cpus=200)
    for again in False, True:
        if again:
            user.wait()
            user.submit(seconds=99, all_cpus=True)
        for number in range(120):
            user.submit(seconds=20 + number / 10, name=f"command {number}")
    assert len(world.server.state.backlog.classes) < 60
