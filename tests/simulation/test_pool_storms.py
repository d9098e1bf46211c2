"""Over seeded mishaps, no task leaves its pool, no device is given out twice, and all work ends."""

import random

import pytest

from pilot.model.matching import Request
from pilot.server.entities.pools import Pools
from tests.simulation import scenario
from tests.simulation.pools import add_pooled_node, pooled_site
from tests.simulation.sweeps import first_and_sweep
from tests.simulation.world import Weather

_STORM = 60.0


def run(seed):
    with scenario.naming(seed):
        dice = random.Random(seed)
        world, user = pooled_site("server: {worker_timeout: 18s}\nqueues: {}", seed)

        def some(count):
            return dice.choice((None, dice.sample(range(count), dice.randint(2, count - 1))))

        pools = {name: (some(4), some(6)) for name in "abc"} | {"shared": (None, None)}
        backfill = dice.random() < 0.5

        def replace_workers():
            for _ in range(2 - len(world.live_nodes())):
                add_pooled_node(world, pools, 6, 4, backfill=backfill, resources=(("disk", 20000),))
            world.after(20, replace_workers)

        replace_workers()
        if dice.random() < 0.3:
            world.add_node(cpus=2, mem=64, allocs=("a",))
            add_pooled_node(world, pools, 6, 4, backfill=backfill, resources=(("disk", 20000),))
            world.after(_STORM, world.nodes[-2].terminate)
        for _ in range(dice.randint(4, 12)):
            world.after(dice.uniform(0, _STORM / 2), _submit, user, dice, list(pools), backfill)
        if dice.random() < 0.7:
            scenario.brew_storm(world, dice)
        world.run_for(_STORM)
        world.weather = Weather()
        user.wait()
    return world


def _submit(user, dice, names, backfill):
    longest = dice.choice((0.005, 2, 12))
    options = {
        "seconds": lambda run: dice.uniform(0, longest),
        "code": lambda run: int(dice.random() < 0.05),
        "tasks": dice.choice((None, 3, 8, 30 if longest < 1 else 5)),
        "allocs": tuple(dice.sample(names, dice.choice((0 if backfill else 1, 1, 1, 2)))),
        "gpus": dice.choice((0, 0, 0.5, 1, 1, 2)),
    }
    wishes = [
        {"cpus": 2},
        {"allocs": ("a", "shared"), "gpus": 3, "cpus": 4},
        {"all_cpus": True, "all_gpus": dice.random() < 0.5, "nodes": dice.choice((1, 1, 2))},
        {"nodes": 2},
        {"mem": 40},
        {"resources": (("disk", 10000),)},
        {"time": 20.0},
        {"priority": dice.randint(-1, 2)},
        {"retries": 2},
        {"max_parallel": 2},
        {"gpus": 2, "alternatives": (Request(("shared",), cpus=3, alternative=1),)},
    ]
    for wish in dice.sample(wishes, dice.randint(0, 3)):
        options |= wish
    user.submit(**options)


@pytest.mark.parametrize("first", first_and_sweep(range(0, 100, 20)))
def test_tasks_keep_to_their_pools_through_any_storm(first):
    worlds = [run(seed) for seed in range(first, first + 20)]
    assert sum(len(world.referee.executions) for world in worlds) > 600
    assert sum(world.server.machine.info["epoch"] for world in worlds) > 22


def test_it_catches_a_card_from_another_pool(monkeypatch):
    choose = Pools.choose_gpus

    def from_anywhere(self, request, pool, free):
        return choose(self, request, pool if request.all_gpus else self._whole, free)

    monkeypatch.setattr(Pools, "choose_gpus", from_anywhere)
    with pytest.raises(AssertionError, match="another pool's GPU"):
        for seed in range(40):
            run(seed)
