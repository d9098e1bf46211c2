"""`--or`: on a GPU, or else on four CPUs."""

from pilot.model.matching import Request
from tests.server.helpers import bought, queues, restart, runs, summary, why

ON_CPUS = {"gpus": 1, "alternatives": (Request(cpus=4, alternative=1),)}
MANY = "max_allocations: 20, max_pending: 20"


def ways(world, job):
    return sorted(each.template.request.alternative for each in runs(world, job))


def test_a_task_takes_the_first_way_that_can_start_now(site):
    world, user = site(nodes=2)
    world.add_node(cpus=4, gpus=("0", "1"))
    world.run_for(1)
    few = user.submit(tasks=2, **ON_CPUS)
    world.run_for(5)
    more = user.submit(tasks=5, seconds=50, **ON_CPUS)
    world.run_for(0.1)
    assert (ways(world, few), ways(world, more)) == ([0, 0], [0, 0, 1, 1])
    assert "With --or number 1, it is in line" in why(world, more)
    restart(world)
    user.wait()
    assert len(runs(world, more)) == 5


def test_both_ways_may_be_on_one_worker(site):
    world, user = site(nodes=1, cpus=5, gpus=("0",))
    job = user.submit(tasks=3, seconds=50, **ON_CPUS)
    world.run_for(1)
    assert ways(world, job) == [0, 1]


def test_only_the_first_way_buys(site):
    world, user = site(queues(cpu=MANY, gpu=f"gpus: 2, {MANY}"))
    job = user.submit(tasks=6, seconds=300, **ON_CPUS)
    user.wait()
    assert bought(world) == [("gpu", 1)] * 3 and ways(world, job) == [0] * 6


def test_the_other_way_buys_for_what_a_capped_queue_leaves(site):
    world, user = site(queues(cpu=MANY, gpu="gpus: 2, max_allocations: 1"))
    user.submit(tasks=5, seconds=300, **ON_CPUS)
    user.wait()
    assert sorted(bought(world)) == [("cpu", 1)] * 3 + [("gpu", 1)]


def test_the_other_way_buys_once_the_first_has_pended_too_long(site):
    world, user = site(queues(cpu="", gpu="gpus: 2, hedge_after: 5m"))
    world.batch.waits["gpu"] = (2000, 2000)
    job = user.submit(seconds=100, **ON_CPUS)
    world.run_for(250)
    assert bought(world) == [("gpu", 1)]
    assert "for --or number 1: buys if the queues before it" in why(world, job)
    user.wait()
    assert bought(world) == [("gpu", 1), ("cpu", 1)] and ways(world, job) == [1]


def test_the_other_way_buys_while_the_first_is_paused(site):
    world, user = site(queues(cpu="", gpu="gpus: 2"))
    world.server.call("pause_queue", "gpu")
    user.submit(**ON_CPUS)
    user.wait()
    assert bought(world) == [("cpu", 1)]


def test_a_job_is_taken_if_any_of_its_ways_can_run(site):
    world, user = site(queues(cpu=""))
    job = user.submit(**ON_CPUS)
    assert "first way is of no use" in user.notes[0]
    assert "waits for one of the others" in summary(world, job)
    assert not world.server.call("jobs", ["all"], (), 0)["rows"][0]["stuck"]
    user.submit(gpus=1, alternatives=(Request(cpus=9, alternative=1),))
    user.submit(alternatives=(Request(allocs=("cup",), alternative=1),))
    assert "no GPUs" in user.refusals[0] and "no queue 'cup'" in user.refusals[1]
    user.wait()


def test_a_limit_grows_in_every_way_that_shares_it(site):
    world, user = site(nodes=1)
    limits = {"mem": 10, "more_mem": (20,)}
    other = Request(cpus=4, alternative=1, **limits)
    job = user.submit(gpus=1, alternatives=(other,), uses=lambda _: 15, **limits)
    user.wait()
    shown = world.server.call("show", str(job), None)
    assert [each["request"]["mem"] for each in shown["attempts"]] == [10, 20]
