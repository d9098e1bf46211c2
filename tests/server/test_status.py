"""Which jobs `pq status` shows."""

import pytest

from pilot.cli.render.overview import overview


def shown(world):
    return [job["id"] for job in world.server.call("status")["recent"]]


def screen(world):
    lines = overview(world.server.call("status"), 24, None)
    assert len(lines) <= 24
    return ["".join(piece.text for piece in line) for line in lines]


def rows(world):
    return [int(line.split()[0]) for line in screen(world) if line.strip()[:1].isdigit()]


@pytest.mark.parametrize("restarts", [False, True])
def test_what_is_stuck_or_failed_comes_first_however_old(site, restarts):
    world, user = site(nodes=1)
    for number in range(1, 96):
        user.submit(code=int(number in (2, 5)))
    user.wait()
    busy = [user.submit(seconds=1000) for _ in range(2)]
    array = user.submit(tasks=3, seconds=lambda run: 1000 * run.task + 1, code=1)
    for _ in range(45):
        user.submit(seconds=1000)
    stuck = user.submit(gpus=4)
    world.run_for(10)
    if restarts:
        world.server.crash(1)
        world.run_for(5)
    assert shown(world)[:6] == rows(world)[:6] == [stuck, array, 5, 2, *busy]
    assert len(set(shown(world))) == 40
    world.server.call("retry", "5")
    world.server.call("forget", ["2"])
    assert shown(world)[:4] == [stuck, array, *busy]


def test_no_sort_of_job_hides_the_others(site):
    world, user = site(nodes=1)
    failed = {user.submit(code=1) for _ in range(50)}
    user.wait()
    stuck = {user.submit(gpus=1) for _ in range(50)}
    running = user.submit(seconds=1000)
    world.run_for(5)
    listed = set(rows(world))
    assert min(len(listed & failed), len(listed & stuck)) >= 4
    assert running in listed
    assert f"of which {len(failed - listed)} failed" in screen(world)[-1]


@pytest.mark.parametrize(
    ("needs", "words"),
    [({"gpus": 4}, "has no GPUs (4 needed)"), ({"nodes": 2}, "(2 needed)")],
)
def test_a_job_that_fits_no_hand_started_worker_is_noted_until_one_does(site, needs, words):
    world, user = site(nodes=1)
    job = user.submit(seconds=100, tasks=9, **needs)
    (warning,) = world.server.call("status")["warnings"]
    assert warning.startswith(f"Job {job} waits") and words in warning
    for _ in range(2):
        world.add_node(cpus=4, mem=64, gpus=tuple("0123"), group="g")
    world.run_for(2)
    assert not world.server.call("status")["warnings"]
