"""Limits that grow by themselves, by `pq retry` and by `pq modify`."""

import pytest

from pilot.model.errors import Refused
from pilot.model.matching import Request
from tests.server.helpers import bought, hints, modify, queues, restart, retry, runs, states


def had(world, job, limit="mem"):
    """By task, the limit of each attempt."""
    found = {}
    for each in runs(world, job):
        found.setdefault(each.run.task, []).append(getattr(each.template.request, limit))
    return found


def test_each_task_grows_as_far_as_it_needs_and_pays_no_retry(site):
    world, user = site(nodes=1)
    uses = (5, 15, 30, 50)
    options = {"mem": 10, "more_mem": (20, 40), "retries": 1, "max_restarts": 0, "seconds": 4}
    job = user.submit(tasks=4, uses=lambda run: uses[run.task], **options)
    world.run_for(3)
    restart(world)
    user.wait()
    assert had(world, job) == {0: [10], 1: [10, 20], 2: [10, 20, 40], 3: [10, 20, 40, 40]}
    assert states(user, job) == "fffx"
    attempts = world.server.call("show", str(job), 2)["attempts"]
    assert [(each["reason"], each["request"]["mem"]) for each in attempts] == [
        ("memory", 10),
        ("memory", 20),
        (None, 40),
    ]


def test_a_grown_task_moves_to_the_queue_that_fits(site):
    world, user = site(queues(short="walltime: 10m", long="walltime: 5h"))
    job = user.submit(seconds=600, time=300.0, more_time=(3600.0,))
    user.wait()
    assert bought(world) == [("short", 1), ("long", 1)] and states(user, job) == "f"


def test_a_later_limit_that_nothing_could_give_is_refused(site):
    _, user = site(queues(cpu="mem: 64B"))
    user.submit(mem=10, more_mem=(99,))
    user.submit(time=60.0, more_time=(7200.0,))
    assert "--mem 99B (a later" in user.refusals[0] and "--time 2h (a later" in user.refusals[1]


@pytest.mark.parametrize("target", [(1, 0), 1])
def test_new_limits_of_a_retry_reach_no_other_task(site, target):
    world, user = site(nodes=1, cpus=1)
    job = user.submit(tasks=3, seconds=10, mem=10, uses=lambda run: 15 * (run.task == 0))
    world.run_for(7)
    assert retry(world, target, mem=(20,))["tasks"] == 1
    restart(world)
    user.wait()
    assert had(world, job) == {0: [10, 20], 1: [10], 2: [10]}


def test_a_task_keeps_its_own_limit_for_the_next_retry_until_a_modify(site):
    world, user = site(nodes=1)
    job = user.submit(tasks=2, mem=10, code=1)
    for change in (
        lambda: retry(world, (job, 0), mem=(20,)),
        lambda: retry(world, job),
        lambda: (modify(world, job, mem=(30,)), retry(world, job)),
    ):
        user.wait()
        change()
    user.wait()
    assert had(world, job) == {0: [10, 20, 20, 30], 1: [10, 10, 30]}
    assert len(world.server.call("show", str(job), 0)["attempts"]) == 4


def test_one_task_of_a_canceled_array_is_retried_alone(site):
    world, user = site()
    job = user.submit(tasks=5)
    world.server.call("cancel", [(str(job), None)])
    retry(world, (job, 3))
    restart(world)
    world.add_node(cpus=1)
    user.wait()
    assert states(user, job) == "cccfc"
    assert retry(world, job)["tasks"] == 4
    user.wait()
    assert states(user, job) == "fffff" and len(runs(world, job)) == 5


@pytest.mark.parametrize("edit", [retry, modify])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"time": (5.0,)}, "--min-time 10s is longer than --time 5s"),
        ({"cpus": 1}, "--ranks-per-node 2 cannot share 1 CPU"),
        ({"mem": (99,)}, "64B of memory"),
        ({"mem": (9, 99)}, "--mem 99B .a later value"),
        ({"allocs": ("cpi",)}, "Did you mean 'cpu'"),
    ],
)
def test_changes_are_checked_like_a_submit(site, edit, changes, words):
    world, user = site(queues(cpu="mem: 64B"))
    job = user.submit(min_time=10.0, cpus=2, ranks_per_node=2)
    if edit is retry:
        world.server.call("cancel", [(str(job), None)])
    before = world.server.call("show", str(job), None)
    with pytest.raises(Refused, match=words):
        edit(world, job, **changes)
    assert world.server.call("show", str(job), None) == before


def test_new_limits_that_would_reach_no_task_are_refused(site):
    world, user = site()
    with pytest.raises(Refused, match="pq modify"):
        retry(world, user.submit(), mem=(9,))


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_new_time_reaches_a_running_task(site, is_cut_off):
    world, user = site(nodes=1)
    longer, shorter = (user.submit(seconds=100, time=time) for time in (60.0, 600.0))
    world.run_for(5)
    world.nodes[0].cut_until = world.now + 3 * is_cut_off
    assert modify(world, longer, time=(200.0,))["tasks"] == 1
    modify(world, shorter, time=(30.0,))
    if is_cut_off:
        restart(world)
    user.wait()
    assert (user.task(longer)["attempt"], states(user, longer)) == (1, "f")
    assert user.task(shorter)["reason"] == "timeout"


def test_a_task_that_times_out_before_its_new_time_arrives_runs_again(site):
    world, user = site(nodes=1)
    job = user.submit(seconds=20, time=10.0)
    world.run_for(8)
    world.nodes[0].cut_until = world.now + 8
    modify(world, job, time=(60.0,))
    user.wait()
    assert (user.task(job)["attempt"], states(user, job)) == (2, "f")


def test_a_new_time_says_what_it_cannot_do(site):
    world, user = site()
    world.add_node(cpus=1, walltime=100)
    job = user.submit(seconds=50, time=60.0)
    world.run_for(2)
    assert "allocation ends before" in modify(world, job, time=(300.0,))["notes"][0]
    world.add_node(cpus=1, version="0.1.0", features=())
    old = user.submit(seconds=50, time=60.0)
    world.run_for(2)
    with pytest.raises(Refused, match="outdated worker"):
        modify(world, old, time=(300.0,))


def test_max_parallel_can_be_set_and_raised(site):
    world, user = site()
    job = user.submit(tasks=9, seconds=99)
    modify(world, job, max_parallel=1)
    world.add_node(cpus=4)
    world.run_for(3)
    assert states(user, job).count("r") == 1
    modify(world, job, max_parallel=3)
    assert states(user, job).count("r") == 3


def test_an_alternative_follows_a_change_except_where_it_differs(site):
    world, user = site()
    ways = (Request(cpus=4, mem=10, time=400.0, alternative=1),)
    job = user.submit(gpus=1, mem=10, time=100.0, alternatives=ways)
    for changes, expected in (
        ({"mem": (20,), "time": (200.0,), "cpus": 2}, (20, 400.0, 4)),
        ({"time": (800.0,)}, (20, 800.0, 4)),
    ):
        modify(world, job, **changes)
        (other,) = world.server.call("show", str(job), None)["alternatives"]
        assert (other["mem"], other["time"], other["cpus"]) == expected


def test_a_job_s_time_leaves_out_outages_and_the_wait_for_a_retry(site):
    world, user = site(nodes=1)
    job = user.submit(
        tasks=2, seconds=lambda run: 4 + run.task, code=lambda run: int(run.attempt == 1)
    )
    world.run_for(1)
    world.server.crash(downtime=30)
    world.run_for(100)
    retry(world, job)
    user.wait()
    restart(world)
    (view,) = world.server.call("jobs", [str(job)], (), 0)["rows"]
    assert view["run_time"] == pytest.approx(10, abs=0.2)


def test_a_new_limit_reaches_an_alternative_that_has_less(site):
    world, user = site(nodes=1)
    other = Request(cpus=4, mem=10, alternative=1)
    job = user.submit(gpus=1, mem=40, uses=lambda _: 15, alternatives=(other,))
    user.wait()
    retry(world, job, mem=(20,))
    user.wait()
    assert had(world, job) == {0: [10, 20]}


def test_one_hint_covers_causes_that_are_too_many_to_name(site):
    world, user = site(nodes=4, mem=1 << 34)
    options = {"mem": 1 << 30, "time": 2.0, "uses": lambda run: run.task % 2 * 3 << 29}
    job = user.submit(tasks=110, seconds=lambda run: 1 if run.task % 2 else 3, **options)
    user.wait()
    assert hints(world, job).count("pq retry") == 1
    assert "--mem 2G" in hints(world, job) and "--time 4s" in hints(world, job)


def test_the_hint_is_a_plain_retry_once_a_modify_has_raised_the_limit(site):
    world, user = site(nodes=1)
    job = user.submit(seconds=9, time=2.0)
    user.wait()
    modify(world, job, time=(60.0,))
    assert hints(world, job) == "`pq retry 1` runs it again."
