"""Random campaigns in the same storms: every way to wait, and every way to repair.

`python -m tests.simulation.campaigns FIRST LAST` runs a range of seeds.
"""

import random

from pilot.model.changes import Changes
from pilot.model.matching import Request
from pilot.model.units import PARTS
from tests.simulation import scenario
from tests.simulation.user import User, world_with

_SEATS = 3


def run(seed):
    with scenario.naming(seed):
        dice = random.Random(seed)
        queue_file = (
            scenario.queue_file(dice).replace("capped", "small").replace(", budget: 0.05", "")
        )
        queue_file = queue_file.replace("server: {", f"server: {{resources: {{seat: {_SEATS}}}, ")
        world = world_with(queue_file, seed)
        user, items = User(world), dice.choice((1, 4, 9))
        if not world.config.queues or dice.random() < 0.2:
            scenario.start_workers_by_hand(world, dice)
            world.add_node(cpus=2, mem=64, host="n1")
        for _ in range(dice.randint(3, 7)):
            world.after(dice.uniform(0, scenario.STORM / 2), _submit, user, items, dice)
        for _ in range(dice.choice((0, 2, 6, 12))):
            world.after(dice.uniform(1, 2 * scenario.STORM), _amend, user, dice)
        for _ in range(dice.choice((0, 0, 2))):
            world.after(dice.uniform(1, 2 * scenario.STORM), scenario.forget, user, dice)
        for _ in range(10):
            world.after(dice.uniform(1, scenario.STORM), _ask_why, user, dice)
        if dice.random() < 0.7:
            scenario.brew_storm(world, dice)
        world.run_for(scenario.STORM)
        scenario.calm(world, user)
        world.run_for(scenario.STORM + 1)
        world.run_until(lambda: not user.unanswered)
        world.referee.released.update(user.jobs)
        user.insist("hold", ["all"], False)
        user.wait()
    return world


def _submit(user, items, dice):
    longest, failing = dice.choice((0.005, 2, 12)), dice.choice((0, 0, 0.2))
    options = {
        "seconds": lambda run: dice.uniform(0, longest),
        "code": lambda run: int(dice.random() < failing),
        "tasks": items if dice.random() < 0.8 else None,
        "max_restarts": dice.choice((0, 3, 50, 50)),
    }
    wishes = [
        {"mem": 10, "more_mem": (20, 40), "uses": lambda run: run.task * 7 % 50},
        {"time": 3.0, "more_time": (6.0, 20.0)},
        {"resources": (("seat", dice.choice((1, 1, 2, _SEATS)) * PARTS),)},
        {"nodes": 2, "resources": (("seat", PARTS),)},
        {"gpus": 1, "alternatives": (Request(cpus=dice.choice((1, 4)), alternative=1),)},
        {
            "cpus": 4,
            "alternatives": (Request(nodes=2, alternative=1), Request(gpus=PARTS, alternative=2)),
        },
        {"hold": True},
        {"begin": dice.choice((5.0, 40.0))},
        {"max_per_node": 1},
        {"max_parallel": 2},
        {"max_fails": 2},
        {"retries": 1},
        {"priority": 1},
    ]
    for wish in dice.sample(wishes, dice.randint(0, 3)):
        options |= wish
    for parent in dice.sample(list(user.jobs), min(len(user.jobs), dice.choice((0, 1, 1, 2)))):
        kind = dice.choice(
            ("after", "after_any", "after_tasks", "after_any_tasks", *["after_each"] * 6)
        )
        if kind == "after_each" and user.jobs[parent] != (options["tasks"] or 1):
            kind = "after"
        named = (parent, dice.randrange(user.jobs[parent])) if "tasks" in kind else parent
        options[kind] = (*options.get(kind, ()), named)
    user.submit(**options)


def _amend(user, dice):
    if not user.jobs:
        return
    job, referee = dice.choice(list(user.jobs)), user.world.referee
    referee.amended.update(each for each in range(job, max(user.jobs) + 9))
    target = dice.choice(
        [(str(job), None), (str(job), dice.randrange(user.jobs[job])), (f"{job}-99", None)]
    )
    limits = dice.choice(
        (Changes(), Changes(), Changes(mem=(50,)), Changes(time=(15.0, 30.0)), Changes(cpus=2))
    )
    call = dice.choice(
        [
            ("cancel", [target]),
            *[("rerun", [target], limits, dice.random() < 0.7, ())] * 4,
            ("change", [target[0]], limits._replace(max_parallel=dice.choice((None, 1)))),
            ("hold", [target[0]], True),
            ("hold", [str(job)], False),
        ]
    )
    if call == ("hold", [str(job)], False):
        referee.released.add(job)
    user.insist(*call)


def _ask_why(user, dice):
    def check(answer):
        assert answer["summary"].startswith(("Job ", "Task ")) and "None" not in answer["summary"]

    if user.jobs:
        job = dice.choice(list(user.jobs))
        task = dice.choice((None, dice.randrange(user.jobs[job])))
        user.insist("why", str(job), task, then=check)
        user.insist("show", str(job), task)
        user.insist("status")


if __name__ == "__main__":
    scenario.main(run)
