"""The rows that `pq top` asks for, against the plain listings and an older server's."""

import pytest

from pilot.cli.top.finding import HIGHEST, TaskFinder, jobs_from, reserved_by
from pilot.model.errors import Refused
from pilot.model.job import STATES
from pilot.protocol import rpc
from pilot.server.api.views import search


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(search, "_BLOCK", 7)
    monkeypatch.setattr(search, "_MOST_EXAMINED", 10)
    monkeypatch.setattr("pilot.cli.top.finding._OLDER_PAGE", 16)
    monkeypatch.setattr("pilot.cli.top.finding._OLDER_JOBS_AT_ONCE", 4)


def servers(world):
    def older(method, *arguments):
        if method in ("find_jobs", "find_tasks", "reserved"):
            raise Refused(f"The server does not know the request '{method}'.")
        return world.server.call(method, *arguments)

    return rpc.api(world.server.call), rpc.api(older)


def check_tasks(world, job):
    new, old = servers(world)
    every = list(rpc.list_tasks(new, str(job)))
    for states in [(), *((state,) for state in STATES), ("failed", "canceled")]:
        for start, backward in (0, False), (31, False), (31, True), (HIGHEST, True):
            wanted = [
                (task["task"], task["state"])
                for task in (reversed(every) if backward else every)
                if task["state"] in (states or STATES)
                if (task["task"] <= start if backward else task["task"] >= start)
            ]
            for server in new, old:
                rows = TaskFinder(job).tasks_from(
                    server, " ".join(states), (job, start), 5, backward
                )
                assert [(row["task"], row["state"]) for row in rows] == wanted


def test_tasks_by_state_through_failures_cancels_and_retries(site):
    world, user = site(nodes=1)
    first = user.submit(tasks=60, code=lambda run: int(run.task % 5 == 0 and run.attempt == 1))
    second = user.submit(tasks=60, after_each=(first,), priority=1)
    steps = [
        ("cancel", [(str(first), 50)]),
        ("cancel", [(str(first), 2)]),
        ("retry", str(first)),
        ("cancel", [(str(first), None)]),
        ("retry", str(first)),
        ("retry", str(second)),
    ]
    for step in steps:
        user.insist(*step)
        world.run_for(3.5)
        check_tasks(world, first)
        check_tasks(world, second)


def test_jobs_by_state_name_and_campaign_across_gaps(site):
    world, user = site(nodes=1)
    for n in range(1, 41):
        user.submit(name=f"Run{n}x", code=int(n % 3 == 0), campaign="scan" if n % 2 else None)
    world.run_for(5.5)
    user.insist("forget", ["2-9"])
    world.run_for(0.1)
    new, old = servers(world)
    every = list(rpc.list_jobs(new, ["all"]))[::-1]
    expected = {
        "": every,
        "failed running": [job for job in every if job["state"] in ("failed", "running")],
        "RUN1 @sc": [job for job in every if job["id"] in (1, 11, 13, 15, 17, 19)],
        "absent": [],
    }
    for text, jobs in expected.items():
        ids = [job["id"] for job in jobs]
        for server in new, old:
            assert [job["id"] for job in jobs_from(server, text, HIGHEST, 3, True)] == ids
            upward = [job["id"] for job in jobs_from(server, text, 5, 3, False)]
            assert upward == [n for n in reversed(ids) if n >= 5]


def test_running_tasks_come_with_what_they_reserve(site):
    world, user = site(nodes=3)
    wide = user.submit(100, nodes=2, cpus=4, mem=16)
    array = user.submit(100, tasks=5, cpus=2, name="pair")
    world.run_for(1)
    new, old = servers(world)

    def running(server, worker=None, text=""):
        rows = TaskFinder(None, worker).tasks_from(server, text, (0, 0), 1, False)
        return [(row["job"], row["task"]) for row in rows]

    assert running(new) == running(old) == [(wide, 0), (array, 0), (array, 1)]
    assert running(new, text="pair") == running(old, text="pair") == running(new)[1:]
    assert sorted(len(running(new, worker["id"])) for worker in new.workers(False)) == [1, 1, 2]
    jobs = list(rpc.list_jobs(new, ["all"]))
    found = reserved_by(new, jobs)
    assert [(found[n]["cpus"], found[n]["mem"]) for n in (wide, array)] == [(8, 32), (4, None)]
    assert reserved_by(old, jobs) == {}


def test_a_call_ends_early_and_a_state_that_no_task_has_costs_one(site):
    world, user = site()
    job = user.submit(tasks=1_000_000)
    server, _ = servers(world)
    page = server.find_tasks(job, None, "absent", (job, 0), 50, False)
    assert not page["rows"]
    assert 0 < page["cursor"][1] < 100
    assert server.find_tasks(job, None, "failed", (job, 0), 50, False)["cursor"] is None
