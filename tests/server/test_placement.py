"""Which waiting task starts where, and when."""

import pytest

from pilot.model.job import Interpreter


def test_higher_priority_first_then_first_come(site):
    world, user = site(nodes=1, cpus=1)
    jobs = [user.submit(priority=priority) for priority in (0, 0, 0, 5, -1, 5)]
    user.wait()
    assert [each.run.job for each in world.referee.executions] == [
        jobs[n] for n in (0, 3, 5, 1, 2, 4)
    ]


def test_shares_of_a_gpu_are_packed_onto_one_device(site):
    world, user = site(nodes=1, cpus=8, gpus=("a", "b"))
    user.submit(seconds=10, gpus=0.25, tasks=4)
    user.submit(seconds=10, gpus=1)
    world.run_for(1)
    assert [each.run.gpus for each in world.referee.executions] == [("a",)] * 4 + [("b",)]


@pytest.mark.parametrize("small_first", [False, True])
def test_a_wide_task_starts_once_what_runs_has_ended(site, small_first):
    world, user = site(nodes=4)

    def stream():
        user.submit(seconds=lambda _: world.random.uniform(1, 3), tasks=1000 if small_first else 4)
        if not small_first:
            world.after(0.3, stream)

    stream()
    world.run_for(10)
    began, wide = world.now, user.submit(nodes=4, all_cpus=True)
    world.run_for(6)
    assert user.task(wide)["started"] - began < 3.1


def test_a_large_task_on_one_node_is_not_starved_either(site):
    world, user = site(nodes=1)
    user.submit(seconds=lambda run: 1 + run.task, tasks=3)
    large = user.submit(cpus=4)
    user.submit(seconds=2.5, tasks=100)
    world.run_for(5)
    assert user.task(large)["state"] == "finished"


def test_only_tasks_whose_limit_ends_in_time_slip_into_a_reservation(site):
    world, user = site(nodes=2)
    user.submit(seconds=50, time=60.0)
    wide = user.submit(nodes=2, all_cpus=True)
    too_long, unlimited, short = (user.submit(seconds=5, time=t) for t in (70.0, None, 30.0))
    user.wait()
    order = [each.run.job for each in world.referee.executions if not each.run.node_rank]
    assert order[1:] == [short, wide, too_long, unlimited]


def test_a_task_goes_only_where_its_time_is_left(site):
    world, user = site()
    world.add_node(cpus=4, walltime=100)
    lasting = world.add_node(cpus=4, walltime=1000)
    world.run_for(1)
    job = user.submit(time=200.0, tasks=8)
    user.wait()
    assert {task["nodes"] for task in user.tasks(job)} == {(lasting.profile.host,)}


def test_max_per_node_counts_each_node(site):
    world, user = site(nodes=2, cpus=8)
    user.submit(seconds=10, tasks=20, max_per_node=4)
    world.run_for(1)
    assert [len(node.running) for node in world.nodes] == [4, 4]


def test_a_retry_goes_to_another_node(site):
    world, user = site(nodes=2)
    job = user.submit(code=lambda run: int(run.attempt == 1), retries=1)
    user.wait()
    assert len({each.node for each in world.referee.executions}) == 2
    assert user.task(job)["state"] == "finished"


def test_named_workers_take_unpinned_tasks_only_with_backfill(site):
    world, user = site(nodes=1, allocs=("mine",))
    job = user.submit()
    world.run_for(5)
    assert user.task(job)["state"] == "waiting"
    lender = world.add_node(cpus=1, allocs=("mine",), backfill=True)
    user.wait()
    assert user.task(job)["nodes"] == (lender.profile.host,)


def test_a_multi_node_task_stays_within_one_group(site):
    world, user = site()
    for group in "abab":
        world.add_node(cpus=1, group=group)
    job = user.submit(nodes=2, tasks=4)
    user.wait()
    assert {task["nodes"] for task in user.tasks(job)} == {("n1", "n3"), ("n2", "n4")}


def test_prefetch_leaves_no_slot_idle_behind_a_long_task(site):
    world, user = site(nodes=2, cpus=2)
    job = user.submit(seconds=lambda run: 30 if run.task in (100, 395) else 0.001, tasks=400)
    world.run_for(2)
    assert [task["task"] for task in user.tasks(job) if task["state"] != "finished"] == [100, 395]
    assert {task["attempt"] for task in user.tasks(job)} == {1}


def test_a_node_that_fails_what_succeeds_elsewhere_is_set_aside(site):
    world, user = site(nodes=2, cpus=1)
    bad = world.nodes[0]
    job = user.submit(code=lambda run: int(run.id in bad.running), tasks=60)
    user.wait()
    assert sum(task["state"] == "failed" for task in user.tasks(job)) < 8
    assert [each["state"] for each in world.server.call("workers", False)].count("set_aside") == 1


def test_a_job_that_fails_everywhere_sets_no_node_aside(site):
    world, user = site(nodes=2, cpus=1)
    user.submit(code=lambda run: int(run.task > 3), tasks=60)
    user.submit(code=1, tasks=30)
    user.wait()
    assert {each["state"] for each in world.server.call("workers", False)} == {"running"}


def test_retrying_all_passes_over_function_calls(site):
    world, user = site()
    calls = user.submit(interpreter=Interpreter("python", "3.11", ()), entries=(b"call",))
    command = user.submit()
    world.server.call("cancel", [("all", None)])
    assert world.server.call("retry", "all") == 1
    assert [user.task(job)["state"] for job in (calls, command)] == ["canceled", "waiting"]


@pytest.mark.parametrize(("tasks", "on_gpu_node"), [(16, 0), (18, 2)])
def test_plain_workers_fill_first_also_over_several_turns(site, tasks, on_gpu_node):
    world, user = site(nodes=4)
    world.add_node(cpus=4, mem=64, gpus=("0",))
    world.run_for(1)
    user.submit(seconds=100, tasks=tasks)
    world.run_for(0.5)
    nodes = [each.node for each in world.referee.executions]
    assert len(nodes) == tasks and sum(bool(n.profile.gpus) for n in nodes) == on_gpu_node
