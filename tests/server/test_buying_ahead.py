"""Allocations that are queued before their work can run."""

from itertools import pairwise

import pytest

from tests.server.helpers import bought, queue, queues, starts

AHEAD = "walltime: 10m, buy_ahead: 2m"


@pytest.fixture
def ahead(site):
    world, user = site(queues(cpu=AHEAD, gpu=f"gpus: 1, {AHEAD}"))
    world.batch.waits = {"cpu": (110, 110), "gpu": (110, 110)}
    return world, user


def gaps(world):
    return [later.started - earlier.ended for earlier, later in pairwise(world.referee.executions)]


def used(world):
    """How many allocations ran a task. The others cost a few seconds each."""
    return len({each.node.profile.batch_id for each in world.referee.executions})


def chain(user, steps, **options):
    job = user.submit(**options)
    for _ in range(steps - 1):
        job = user.submit(after=(job,), **options)
    return job


@pytest.mark.parametrize(
    "options",
    [
        {"seconds": 500, "time": 510.0},
        {"seconds": 530},
        {"seconds": 300, "name": "same", "min_time": 310.0},
        {"seconds": 50, "time": 52.0},
    ],
    ids=["long steps", "of unknown length", "of a learned length", "steps shorter than the wait"],
)
def test_a_chain_does_not_queue_again(ahead, options):
    world, user = ahead
    chain(user, 25 if options["seconds"] < 100 else 3, **options)
    user.wait()
    assert max(gaps(world)[1:] if "name" in options else gaps(world)) < 15


def test_a_generous_time_limit_delays_only_the_second_step(ahead):
    world, user = ahead
    chain(user, 4, seconds=400, time=520.0)
    user.wait()
    assert max(gaps(world)[1:]) < 5


def test_a_step_in_another_queue_does_not_queue_either(ahead):
    world, user = ahead
    first = user.submit(seconds=300, time=305.0)
    user.submit(gpus=1, after=(first,))
    user.wait()
    assert (max(gaps(world)) < 5, bought(world)) == (True, [("cpu", 1), ("gpu", 1)])


def test_nor_a_checkpointing_task(ahead):
    world, user = ahead
    user.submit(seconds=lambda run: 5 if run.attempt == 4 else 9999, signal=10, signal_lead=30.0)
    user.wait()
    assert (max(gaps(world)) < 5, used(world)) == (True, 4)


def test_nor_an_array_that_runs_one_task_at_a_time(ahead):
    world, user = ahead
    user.submit(seconds=100, time=101.0, tasks=14, max_parallel=1)
    user.wait()
    assert (max(gaps(world)) < 5, used(world)) == (True, 3)


def test_a_wide_step_gets_all_that_it_needs(ahead):
    world, user = ahead
    job = user.submit(seconds=100, tasks=12, after=(user.submit(seconds=200, time=205.0),))
    user.wait()
    assert max(starts(world, job)) - min(starts(world, job)) < 5
    assert len(bought(world)) == 3


def test_nothing_is_bought_for_steps_that_the_live_allocation_will_run(ahead):
    world, user = ahead
    chain(user, 5, seconds=60, time=65.0)
    user.wait()
    assert len(bought(world)) == 1


def test_it_is_queued_no_sooner_than_asked_and_canceled_if_the_step_before_fails(ahead):
    world, user = ahead
    first = user.submit(seconds=400, time=500.0, code=1)
    user.submit(time=500.0, after=(first,))
    user.wait()
    _, second = world.batch.jobs.values()
    assert second.submitted - starts(world, first)[0] == pytest.approx(380, abs=2)
    assert second.started is None


def test_one_that_starts_far_too_early_is_not_paid_for_meanwhile(site):
    world, user = site(queues(cpu="walltime: 10m, buy_ahead: 8m"))
    world.batch.waits["cpu"] = (10, 10)
    chain(user, 3, seconds=500, time=505.0)
    user.wait()
    assert max(gaps(world)) < 5
    assert len(bought(world)) <= 5
    assert world.batch.node_seconds_paid() < 1.1 * 3 * 520
    assert "failed" not in {each["state"] for each in queue(world, "cpu")["allocations"]}


def test_a_step_that_overruns_does_not_keep_allocations_waiting(site):
    world, user = site(queues(cpu="", gpu="gpus: 1, walltime: 5m, buy_ahead: 1m"))
    world.batch.waits = {"cpu": (0, 0), "gpu": (5, 5)}
    first = user.submit(seconds=lambda run: 400 if run.task == 0 else 790, tasks=2)
    user.submit(gpus=1, after=(first,))
    user.wait()
    assert world.batch.node_seconds_paid("gpu") < 80


@pytest.mark.parametrize(("waits", "each"), [((110, 110), 1), ((20, 120), 2)])
def test_two_are_queued_only_while_the_waits_may_vary(ahead, waits, each):
    world, user = ahead
    for wait in (*waits, waits[0]):
        world.batch.waits["cpu"] = (wait, wait)
        user.submit()
        user.wait()
    world.batch.waits["cpu"] = (120, 120)
    chain(user, 2, seconds=500, time=505.0)
    user.wait()
    assert len(bought(world)) == 4 + each


@pytest.mark.parametrize("limit", ["most_nodes", "most_jobs"])
def test_allocations_for_expected_work_do_not_displace_each_other(site, limit):
    keys = "walltime: 2h, buy_ahead: 8m"
    world, user = site(queues(cpu=keys, gpu=f"gpus: 1, {keys}"))
    setattr(world.batch, limit, 2)
    user.submit(gpus=1, tasks=2, after=(user.submit(seconds=400, time=405.0),))
    user.wait()
    assert len(bought(world)) <= 4


def test_one_that_pends_for_expected_work_gives_its_place_to_waiting_work(site):
    world, user = site(queues("max_allocations: 2", cpu="nodes: [1, 2], buy_ahead: 1h"))
    user.submit(time=3400.0, after=(user.submit(seconds=3000, time=3010.0),))
    world.run_until(lambda: world.batch.jobs)
    world.batch.waits["cpu"] = (3000, 3000)
    world.run_until(lambda: len(bought(world)) == 2)
    user.submit(nodes=2)
    world.run_until(lambda: ("cpu", 2) in bought(world), limit=30)


def test_a_shortened_one_waits_only_while_its_work_will_still_fit(site):
    keys = "walltime: 12h, min_walltime: 1m, buy_ahead: 5m"
    world, user = site(queues(cpu="walltime: 6m", gpu=f"gpus: 1, {keys}"))
    world.batch.waits = {"cpu": (0, 0), "gpu": (2, 2)}
    world.batch.maintenance = world.now + 400, world.now + 500
    user.submit(time=200.0, gpus=1, after=(user.submit(seconds=300, time=305.0),))
    user.wait()
    assert "failed" not in {each["state"] for each in queue(world, "gpu")["allocations"]}
    assert world.batch.node_seconds_paid("gpu") < 60


def test_one_shortened_one_will_do_however_long_it_pends(site):
    gpu = "gpus: 1, walltime: 12h, min_walltime: 1m, buy_ahead: 5m"
    world, user = site(queues(cpu="", gpu=gpu))
    world.batch.waits = {"cpu": (0, 0), "gpu": (290, 290)}
    user.submit(gpus=1, after=(user.submit(seconds=300, time=305.0),))
    user.wait()
    assert bought(world) == [("cpu", 1), ("gpu", 1)]
