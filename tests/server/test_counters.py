"""Limits that span workers: `server: resources`, and `--max-per-node`."""

from functools import partial

import pytest

from pilot.model.matching import Request
from pilot.model.units import PARTS
from tests.server.helpers import bought, queue, queues, restart, starts, states, summary

MANY = "max_allocations: 20, max_pending: 20"


def seats(count):
    return {"resources": (("seat", count * PARTS),)}


def with_seats(count):
    return f"server: {{resources: {{seat: {count}}}}}\nqueues: {{}}"


def test_a_counter_counts_once_per_task_over_all_nodes(site):
    world, user = site(with_seats(2), nodes=4)
    job = user.submit(tasks=5, nodes=2, seconds=60, **seats(1))
    world.run_for(1)
    restart(world)
    assert states(user, job) == "rrwww"
    assert "waits for seat=1: the server has 2, with 2 in use" in summary(world, job)
    user.wait()


def test_no_node_is_bought_for_tasks_that_only_a_counter_holds_back(site):
    world, user = site(queues("resources: {seat: 3}", cpu=MANY, gpu=f"gpus: 1, {MANY}"))
    user.submit(tasks=2, cpus=4, seconds=900, **seats(1))
    user.submit(tasks=9, cpus=4, seconds=900, time=1000.0, **seats(1))
    user.submit(tasks=9, gpus=1, seconds=900, **seats(1))
    world.run_for(800)
    assert bought(world) == [("cpu", 1)] * 3


def test_small_tasks_do_not_starve_a_large_one(site):
    world, user = site(with_seats(3), nodes=2)
    small = user.submit(tasks=60, seconds=lambda run: 10 + run.task % 3, **seats(1))
    world.run_for(11)
    large = user.submit(priority=1, **seats(3))
    world.run_for(1.5)
    assert "kept for job 2" in summary(world, small)
    user.wait()
    assert starts(world, large)[0] < starts(world, small)[6]


def test_nothing_is_kept_for_a_task_that_cannot_run(site):
    world, user = site(queues("resources: {seat: 1}", cpu="", gpu="gpus: 1"))
    world.server.call("pause_queue", "gpu")
    user.submit(gpus=1, **seats(1))
    user.submit(tags=("nowhere",), check=False, **seats(1))
    user.submit(hold=True, **seats(1))
    job = user.submit(**seats(1))
    world.run_for(100)
    assert states(user, job) == "f"


def test_more_than_the_counter_has_is_refused(site):
    _, user = site(with_seats(2))
    user.submit(**seats(3))
    assert "needs seat=3, and `server: resources` has only 2" in user.refusals[0]


def test_loading_a_queue_file_changes_what_waits(site):
    world, user = site(nodes=2)
    job = user.submit(tasks=6, seconds=99, **seats(1))
    for count, expected in ((1, "rwwwww"), (3, "rrrwww")):
        world.server.call("load_queues", with_seats(count), None)
        world.run_for(2)
        assert states(user, job) == expected
    world.server.call("load_queues", with_seats(0), None)
    assert "has only 0" in world.server.call("jobs", ["all"], (), 0)["rows"][0]["stuck"]


def test_max_per_node_counts_all_workers_of_a_host(site):
    world, user = site(nodes=2, host="twin")
    job = user.submit(tasks=3, seconds=20, max_per_node=1)
    world.run_for(1)
    restart(world)
    assert states(user, job) == "rww"
    user.wait()


def test_allocations_that_share_a_host_are_not_bought_again_and_again(site, monkeypatch):
    world, user = site(queues(cpu="hedge_after: 30m, max_allocations: 2"))
    monkeypatch.setattr(world, "add_node", partial(world.add_node, host="only"))
    job = user.submit(tasks=3, seconds=400, max_per_node=1)
    world.run_for(300)
    assert "counts per host" in summary(world, job)
    user.wait()
    assert len(bought(world)) == 2 and queue(world, "cpu")["state"] == "active"


def test_a_job_on_a_capped_queue_leaves_the_other_seats_to_other_jobs(site):
    world, user = site(queues("resources: {seat: 10}", cpu=MANY, gpu="gpus: 1, max_allocations: 1"))
    user.submit(tasks=50, seconds=600, gpus=1, **seats(1))
    job = user.submit(tasks=4, seconds=60, cpus=4, **seats(1))
    world.run_for(300)
    assert states(user, job) == "ffff"


@pytest.mark.parametrize("needs_seat", [True, False])
def test_another_way_buys_for_a_capped_queue_and_not_for_a_lacking_seat(site, needs_seat):
    most = 1 if needs_seat else 9
    world, user = site(
        queues(
            "resources: {seat: 3}",
            cpu=MANY,
            gpu=f"gpus: 1, max_allocations: {most}, max_pending: 9",
        )
    )
    other = Request(cpus=4, alternative=1, **(seats(1) if needs_seat else {}))
    user.submit(tasks=9, seconds=900, gpus=1, alternatives=(other,), **seats(1))
    world.run_for(600)
    assert sorted(name for name, _ in bought(world)) == (
        ["cpu", "cpu", "gpu"] if needs_seat else ["gpu"] * 3
    )


def test_a_canceled_task_holds_its_seat_until_it_is_gone_also_over_a_restart(site):
    world, user = site(with_seats(1), nodes=2)
    first, second = (user.submit(seconds=500, **seats(1)) for _ in range(2))
    world.run_for(3)
    next(node for node in world.nodes if node.running).cut_until = world.now + 15
    world.server.call("cancel", [(str(first), None)])
    restart(world)
    assert states(user, second) == "w"
    user.wait()
