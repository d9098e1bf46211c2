"""A queue that cannot buy: probes, and what `pq why` advises."""

import pytest

from autoalloc.backends.base import Rejected
from tests.server.helpers import bought, hints, queue, queues, until_finished, why

REFUSAL = Rejected("Invalid account", permanent=True)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_rejected_queue_asks_again_less_and_less_often_and_resumes(site, restarts):
    world, user = site(queues(cpu=""))
    world.batch.rejections["cpu"] = REFUSAL
    job = user.submit()
    world.run_for(1000)
    assert len(queue(world, "cpu")["allocations"]) == 5
    assert (queue(world, "cpu")["state"], "tries again in" in hints(world, job)) == ("paused", True)
    world.batch.rejections.clear()
    world.batch.waits["cpu"] = (2000, 2000)
    if restarts:
        world.server.crash(1)
    world.run_for(1000)
    assert queue(world, "cpu")["state"] == "active"
    user.wait()


def test_a_queue_whose_workers_die_tries_one_allocation_at_a_time(site):
    world, user = site(queues(cpu=""))
    world.batch.broken_queues.add("cpu")
    user.submit(tasks=100)
    world.run_for(2000)
    assert (len(bought(world)), queue(world, "cpu")["state"]) == (4, "paused")
    assert queue(world, "cpu")["reason"].count("The end of the log") == 1
    world.batch.broken_queues.clear()
    user.wait()
    assert queue(world, "cpu")["state"] == "active"


def test_a_probe_counts_after_a_restart(site):
    world, user = site(queues(cpu=""))
    world.batch.broken_queues.add("cpu")
    job = user.submit()
    world.run_for(200)
    world.batch.broken_queues.clear()
    world.batch.waits["cpu"] = (100, 100)
    world.run_until(lambda: len(bought(world)) == 4)
    world.server.crash(1)
    world.run_for(3)
    until_finished(world, user, job)
    assert queue(world, "cpu")["state"] == "active"


def test_a_probe_does_not_keep_the_next_queue_from_buying(site):
    world, user = site(queues(a="", b=""))
    world.batch.broken_queues.add("a")
    until_finished(world, user, user.submit())
    world.run_for(1000)
    world.batch.waits["a"] = (9999, 9999)
    until_finished(world, user, user.submit(), limit=30)
    assert bought(world)[-2:] == [("a", 1), ("b", 1)]


def test_nothing_probes_without_work_or_against_the_user_s_pause(site):
    world, user = site(queues(a="", b=""))
    world.batch.rejections = {"a": REFUSAL, "b": REFUSAL}
    first, _ = user.submit(allocs=("a",)), user.submit(allocs=("b",))
    world.run_for(5)
    world.server.call("cancel", [(str(first), None)])
    world.server.call("pause_queue", "b")
    world.batch.rejections.clear()
    world.run_for(500)
    assert not bought(world)


def test_a_request_that_the_site_drops_after_taking_it_pauses_the_queue(site):
    world, user = site(queues(cpu=""))
    world.batch.dropped["cpu"] = "no destination takes it"
    job = user.submit()
    world.run_for(50)
    assert (len(bought(world)), queue(world, "cpu")["state"]) == (1, "paused")
    assert "no destination takes it" in why(world, job)


def test_why_shows_the_log_of_workers_that_do_not_join(site):
    world, user = site(queues(cpu=""))
    world.batch.log = "starting\nNo server answers at 10.0.0.1:5000."
    add_node = world.add_node

    def add_cut_off_node(**profile):
        world.server.stalled_until = world.now + 0.001
        node = add_node(**profile)
        node.cut_until = float("inf")
        return node

    world.add_node = add_cut_off_node
    job = user.submit()
    world.run_for(45)
    assert "have joined; its log ends with: No server answers at 10.0.0.1:5000." in why(world, job)


def test_a_higher_cap_is_advised_only_where_it_would_help(site):
    world, user = site(queues(cpu="max_allocations: 1, hedge_after: 60s"))
    world.batch.waits["cpu"] = (100, 100)
    first = user.submit(seconds=500)
    world.run_for(2)
    assert not hints(world, first)  # the allocation on its way will take it
    more = user.submit(seconds=500, tasks=20)
    world.run_for(2)
    assert "raise its max_allocations" in hints(world, more)
    world.run_for(60)
    assert not hints(world, more)  # the batch system does not even start the first
    world.run_for(60)
    assert "raise its max_allocations" in hints(world, more)


@pytest.mark.parametrize(
    ("server", "keys", "advice"),
    [
        ("max_allocations: 1", "", "raise max_allocations under `server:` and"),
        ("max_allocations: 1", "max_allocations: 1", "raise its max_allocations and max_alloc"),
        ("", "max_allocations: 1, budget: 1.5", None),
    ],
)
def test_the_advice_names_all_that_is_in_the_way(site, server, keys, advice):
    world, user = site(queues(server, cpu=keys))
    job = user.submit(seconds=500, tasks=20)
    world.run_for(30)
    assert advice in hints(world, job) if advice else not hints(world, job)


def test_and_max_pending_if_that_is_reached_too(site):
    world, user = site(queues(cpu="max_allocations: 2"))
    world.batch.waits["cpu"] = (500, 500)
    job = user.submit(tasks=100)
    world.run_for(5)
    assert "raise its max_allocations and its max_pending" in hints(world, job)


def test_a_move_is_advised_only_to_a_queue_that_can_serve(site):
    world, user = site(queues(a="", b="", c=""))
    world.batch.waits["a"] = (9999, 9999)
    world.server.call("pause_queue", "b")
    job = user.submit(allocs=("a",))
    world.run_for(2)
    assert f"pq modify {job} --alloc c" in hints(world, job)
    world.server.call("pause_queue", "c")
    assert not hints(world, job)


def test_a_named_queue_that_can_never_serve_gets_a_note(site):
    _, user = site(queues(cpu="", gpu="gpus: 1"))
    user.submit(allocs=("gpu", "cpu"))
    assert not user.notes
    user.submit(allocs=("gpu", "cpu"), gpus=1)
    assert user.notes == ["Queue cpu can never run this: it has no GPUs (1 needed)."]
