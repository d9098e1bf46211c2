"""Tasks that come after single tasks, and the repair of what a failure has canceled."""

import pytest

from pilot.model.changes import Changes
from pilot.model.errors import Refused
from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from tests.server.helpers import bought, hints, queues, restart, retry, runs, states, summary


def pipeline(world, user, bad=(1,)):
    """Three stages of four items and a gather, run to their end. Clear the set to mend them."""
    bad = set(bad)
    first = user.submit(tasks=4, code=lambda run: int(run.task in bad))
    second = user.submit(tasks=4, after_each=(first,))
    third = user.submit(tasks=4, after_each=(second,))
    user.submit(after=(third,))
    user.wait()
    return bad


def test_an_item_moves_on_as_soon_as_its_own_parent_has_finished(site):
    world, user = site(nodes=2)
    first = user.submit(tasks=3, seconds=lambda run: 100 if run.task == 0 else 1)
    second = user.submit(tasks=3, after_each=(first,))
    third = user.submit(tasks=3, after_each=(second,))
    world.run_for(10)
    assert [states(user, job) for job in (first, second, third)] == ["rff", "wff", "wff"]
    assert "comes after task 2.0 (waiting)" in summary(world, third, 0)
    assert "the task with the same id in job 1" in summary(world, second)
    restart(world)
    user.wait()
    assert [len(runs(world, job)) for job in (first, second, third)] == [3, 3, 3]


def test_a_later_stage_buys_only_for_the_items_that_are_ready(site):
    world, user = site(queues(cpu="", gpu="gpus: 1, max_allocations: 9, max_pending: 9"))
    first = user.submit(tasks=4, seconds=lambda run: 900 if run.task else 1)
    user.submit(tasks=4, gpus=1, after_each=(first,))
    world.run_for(200)
    assert bought(world) == [("cpu", 1), ("gpu", 1)]


def test_an_item_waits_for_each_of_its_parents(site):
    world, user = site(nodes=2)
    one = user.submit(tasks=3, seconds=lambda run: 50 if run.task == 0 else 1)
    other = user.submit(tasks=3, code=lambda run: int(run.task == 2))
    world.run_for(5)
    child = user.submit(tasks=3, after_each=(one, other))
    world.run_for(5)
    assert states(user, child) == "wfc"
    world.server.call("forget", [str(other)])
    world.referee.forgettable.add(other)
    restart(world)
    user.wait()
    assert states(user, child) == "ffc"


def test_one_retry_repairs_all_that_one_failure_canceled(site):
    world, user = site(nodes=1)
    bad = pipeline(world, user)
    assert [states(user, job) for job in (1, 2, 3, 4)] == ["fxff", "fcff", "fcff", "c"]
    assert "goes back to task 1.1, which failed" in summary(world, 3, 1)
    assert "`pq retry 1 --downstream`" in hints(world, 4)
    bad.clear()
    done = retry(world, (1, 1), downstream=True)
    assert (done["tasks"], done["downstream"], done["jobs"]) == (4, 3, "jobs 1-4")
    user.wait()
    assert [len(runs(world, job)) for job in (1, 2, 3, 4)] == [5, 4, 4, 1]


def test_a_plain_retry_counts_what_stays_canceled_and_a_later_one_revives_it(site):
    world, user = site(nodes=1)
    pipeline(world, user, bad=(1, 2)).clear()
    assert retry(world, (1, 2))["downstream"] == 2
    user.wait()
    assert [states(user, job) for job in (1, 2)] == ["fxff", "fccf"]
    done = retry(world, (1, 2), downstream=True)
    assert done["tasks"] == 2 and "Job 4 comes after job 3" in done["notes"][0]
    user.wait()
    assert [states(user, job) for job in (2, 3, 4)] == ["fcff", "fcff", "c"]
    assert retry(world, (1, 1))["downstream"] == 3


def test_downstream_leaves_what_the_user_canceled_or_another_failure_dooms(site):
    world, user = site(nodes=1)
    bad = {0, 1, 2}
    one = user.submit(tasks=3, code=lambda run: int(run.task in bad))
    other = user.submit(tasks=3, code=lambda run: int(run.task == 1))
    child = user.submit(tasks=3, after_each=(one, other))
    world.server.call("cancel", [(str(child), 2)])
    user.wait()
    bad.clear()
    assert retry(world, one, downstream=True)["downstream"] == 1
    user.wait()
    assert states(user, child) == "fcc"
    done = retry(world, child)
    assert done["tasks"] == 1 and "`pq retry 2.1`" in done["notes"][0]
    user.wait()
    with pytest.raises(Refused, match=r"comes after task 2\.1, which did not finish"):
        retry(world, child)


@pytest.mark.parametrize("kind", ["after", "after_each", "after_tasks"])
@pytest.mark.parametrize("is_canceled_first", [False, True])
def test_forgetting_a_failed_parent_does_not_free_its_child(site, kind, is_canceled_first):
    world, user = site(nodes=1)
    parent = user.submit(tasks=2, code=lambda run: run.task, seconds=5)
    child = user.submit(tasks=2, **{kind: ((parent, 1) if kind == "after_tasks" else parent,)})
    if is_canceled_first:
        world.server.call("cancel", [(str(child), None)])
    user.wait()
    world.server.call("forget", [str(parent)])
    restart(world)
    with pytest.raises(Refused, match="forgotten"):
        retry(world, child)
    assert "anew" in hints(world, child) or is_canceled_first


def test_forgetting_a_finished_parent_leaves_its_child_retriable(site):
    world, user = site(nodes=1)
    parent = user.submit(tasks=2)
    child = user.submit(tasks=2, after=(parent,), after_each=(parent,))
    world.server.call("cancel", [(str(child), None)])
    user.wait()
    world.server.call("forget", [str(parent)])
    assert retry(world, child)["tasks"] == 2
    world.run_for(10)
    assert states(user, child) == "ff"


def test_a_job_comes_after_one_task(site):
    world, user = site(nodes=2)
    parent = user.submit(
        tasks=3, seconds=lambda run: (5, 5, 99)[run.task], code=lambda run: run.task
    )
    kinds = [{"after_tasks": ((parent, 0),)}, {"after_tasks": ((parent, 1),)}]
    kinds += [{"after_any_tasks": ((parent, 1),)}, {"after_any_tasks": ((parent, 2),)}]
    children = [user.submit(**kind) for kind in kinds]
    world.run_for(20)
    assert [states(user, job) for job in children] == ["f", "c", "f", "w"]
    assert "comes after task 1.2 (running)" in summary(world, children[3])
    with pytest.raises(Refused, match="job 1 has no task 7"):
        spec = JobSpec(0, ("true",), "late", after_tasks=((parent, 7),))
        world.server.call("submit", "late", [Template(Request(), "/")], [spec])


@pytest.mark.parametrize("kind", ["after_any", "after_any_tasks"])
def test_a_restart_does_not_hold_a_job_again_whose_parent_was_retried(site, kind):
    world, user = site(nodes=1, cpus=2)
    parent = user.submit(code=1, seconds=lambda run: 1 if run.attempt == 1 else 500)
    slow = user.submit(seconds=60)
    parents = [(job, 0) if kind == "after_any_tasks" else job for job in (parent, slow)]
    child = user.submit(**{kind: tuple(parents)})
    world.run_for(10)
    retry(world, parent)
    restart(world)
    world.run_for(60)
    assert (states(user, parent), states(user, child)) == ("r", "f")


@pytest.mark.parametrize(
    ("array", "entries", "is_taken"),
    [
        (((0, 2, 1), (2, 3, 1)), None, True),
        (None, ("a", "b", "c"), True),
        (((1, 4, 1),), None, False),
        (((0, 4, 1),), None, False),
        (((0, 6, 2),), None, False),
        (None, None, False),
    ],
)
def test_after_each_takes_only_the_same_ids(site, array, entries, is_taken):
    world, user = site()
    spec = JobSpec(0, ("true",), "child", array, entries, after_each=(user.submit(tasks=3),))
    call = ("submit", "child", [Template(Request(), "/")], [spec])
    if is_taken:
        assert world.server.call(*call)["jobs"] == (2,)
    else:
        with pytest.raises(Refused, match="job 1 has 0-2"):
            world.server.call(*call)


def test_stages_make_objects_and_rows_only_for_items_in_flight(site):
    world, user = site(nodes=1)
    job = user.submit(tasks=2000, seconds=3)
    for _ in range(2):
        job = user.submit(tasks=2000, seconds=3, after_each=(job,), priority=job)
    world.run_for(10)
    restart(world)
    state = world.server.state
    assert sum(len(each.tasks) for each in state.lookup.unended.values()) == 4
    assert world.server.database.execute("SELECT count(*) FROM outcomes").fetchone()[0] < 30
    assert states(user, job).startswith("ffff")


def test_a_canceled_campaign_goes_on_where_it_was(site):
    world, user = site(nodes=1)
    first = user.submit(tasks=12, seconds=4)
    second = user.submit(tasks=12, after_each=(first,), priority=1)
    world.run_for(7)
    world.server.call("cancel", [("all", None)])
    assert retry(world, "all")["tasks"] == 16
    user.wait()
    assert states(user, second) == "f" * 12 and len(runs(world, second)) == 12


def test_canceling_a_stage_cancels_only_the_items_that_it_had_not_finished(site):
    world, user = site(nodes=1)
    first = user.submit(tasks=12, seconds=4)
    second = user.submit(tasks=12, after_each=(first,))
    world.run_for(6)
    world.server.call("cancel", [(str(first), None)])
    user.wait()
    assert states(user, second) == "ffff" + "c" * 8


def test_canceling_a_large_stage_writes_no_row_for_each_doomed_item(site):
    world, user = site(nodes=1)
    jobs = [user.submit(tasks=1500, seconds=4)]
    for _ in range(2):
        jobs.append(user.submit(tasks=1500, seconds=20, after_each=(jobs[-1],)))
    world.run_for(10)
    world.server.call("cancel", [("1", None)])
    world.run_until(lambda: not world.server.state.lookup.unended)
    assert states(user, 3) == "f" * 8 + "c" * 1492
    assert world.server.database.execute("SELECT count(*) FROM outcomes").fetchone()[0] < 50
    assert retry(world, (1, 700), downstream=True)["downstream"] == 2
    user.wait()
    assert states(user, 3).count("f") == 9 and states(user, 3)[700] == "f"


@pytest.mark.parametrize("delay", [0.02, 0.05, 0.08])
def test_a_parent_that_is_retried_during_a_large_submit_still_holds_its_children(site, delay):
    world, user = site(nodes=1)
    parent = user.submit(code=1, seconds=lambda run: 1 if run.attempt == 1 else 500)
    world.run_for(5)
    specs = [JobSpec(0, ("true",), "child", after=(parent,))] * 200
    world.server.send_call("submit", ("many", [Template(Request(), "/")], specs), lambda _: None)
    world.run_for(delay)
    retry(world, parent)
    world.run_for(10)
    assert states(user, parent) == "r" and states(user, 2) in "wc"


def test_a_parent_that_is_forgotten_during_a_retry_frees_no_item(site):
    world, user = site()
    parent = user.submit(tasks=900)
    child = user.submit(tasks=900, after_each=(parent,))
    world.server.call("cancel", [(str(child), None), (str(parent), 1)])
    world.server.call("cancel", [(str(parent), None)])
    retry(world, (parent, 0))
    world.add_node(cpus=1)
    world.run_for(5)
    answers = []
    world.server.send_call("rerun", ([(str(child), None)], Changes(), False, ()), answers.append)
    world.server.call("forget", [str(parent)])
    world.run_for(10)
    assert "forgotten" in str(answers[0]) and set(states(user, child)) == {"c"}


def test_new_limits_reach_no_item_that_a_retry_leaves_out(site):
    world, user = site(nodes=1)
    parent = user.submit(tasks=2, code=lambda run: int(run.task == 0 and run.attempt == 1))
    child = user.submit(tasks=2, after_each=(parent,), mem=10, uses=lambda run: 15 * run.task)
    user.wait()
    assert retry(world, child, mem=(20,))["tasks"] == 1
    user.wait()
    with pytest.raises(Refused, match=r"First `pq retry 1\.0`"):
        retry(world, child, mem=(30,))
    retry(world, parent, downstream=True)
    user.wait()
    assert [each.template.request.mem for each in runs(world, child)] == [10, 20, 10]


@pytest.mark.parametrize(
    ("parents", "hint"), [(2, "retry 2 --time 2s --down"), (30, "retry 1-30 --down")]
)
def test_the_advice_for_a_gather_covers_every_parent(site, parents, hint):
    world, user = site(nodes=1)
    failing = tuple(user.submit(seconds=9, time=1.0) for _ in range(parents))
    user.submit(after=failing)
    user.wait()
    assert hint in hints(world, parents + 1)
