"""What is bought, what is not, and when it is given back."""

import pytest

from autoalloc.backends.base import Rejected
from tests.server.helpers import bought, queue, queues, starts, until_finished, why


def test_it_buys_what_the_work_fills_and_planning_again_changes_nothing(site):
    world, user = site(queues(cpu="max_pending: 9"))
    world.batch.waits["cpu"] = (300, 300)
    user.submit(seconds=100, tasks=10)
    world.run_for(200)
    assert bought(world) == [("cpu", 1)] * 3
    user.wait()
    assert len(bought(world)) == 3


def test_tasks_that_say_they_are_short_buy_less(site):
    world, user = site(queues(cpu="max_pending: 9"))
    user.submit(seconds=3, time=5.0, tasks=16)
    user.wait()
    assert bought(world) == [("cpu", 1)]


def test_work_that_is_held_back_is_no_demand(site):
    world, user = site(queues(cpu="max_pending: 9"))
    first = user.submit(seconds=100, tasks=20, max_parallel=4)
    user.submit(seconds=1, tasks=4, after=(first,))
    user.wait()
    assert bought(world) == [("cpu", 1)]


def test_nothing_is_bought_for_what_live_workers_will_soon_take(site):
    world, user = site(queues(cpu=""))
    user.submit(seconds=0.1)
    world.run_until(lambda: world.referee.executions)
    user.submit(seconds=0.1, tasks=400)
    user.wait()
    assert bought(world) == [("cpu", 1)]


@pytest.mark.parametrize(("wait", "tasks", "count"), [(1, 8, 1), (1, 200, 4), (60, 200, 1)])
def test_tasks_wait_less_for_live_workers_where_allocations_start_quickly(site, wait, tasks, count):
    world, user = site(queues(cpu="idle_timeout: 2m, max_allocations: 4"))
    world.batch.waits["cpu"] = (wait, wait)
    user.submit(seconds=1)
    world.run_until(lambda: world.referee.executions)
    user.submit(seconds=1, tasks=tasks)
    user.wait()
    assert len(bought(world)) == count


def test_one_quick_start_does_not_lead_to_many_slow_ones(site):
    world, user = site(queues(cpu="idle_timeout: 5m, max_allocations: 20, max_pending: 20"))
    world.batch.waits["cpu"] = (1, 1)
    until_finished(world, user, user.submit(seconds=1))
    world.batch.waits["cpu"] = (60, 60)
    until_finished(world, user, user.submit(seconds=1, tasks=200))
    world.run_for(100)
    assert len(bought(world)) == 2 and len(world.batch.live()) == 1


def test_nothing_is_bought_while_many_tasks_are_placed_over_several_turns(site):
    world, user = site(queues(cpu="cpus: 8, nodes: 16"))
    until_finished(world, user, user.submit(seconds=1))
    job = user.submit(seconds=500, tasks=128)
    world.run_for(5)
    assert len(starts(world, job)) == 128 and len(set(starts(world, job))) > 8
    assert bought(world) == [("cpu", 16)]


def test_one_allocation_teaches_the_size_of_exclusive_nodes(site):
    world, user = site(queues(cpu="max_pending: 9").replace("cpus: 4", "exclusive: true"))
    world.batch.waits["cpu"] = (50, 50)
    user.submit(seconds=200, tasks=12)
    too_large = user.submit(cpus=5)
    world.run_for(45)
    assert len(bought(world)) == 1
    world.run_for(20)
    assert len(bought(world)) == 3
    assert "cannot run at present" in why(world, too_large)
    assert f"job {too_large}" in world.server.call("status")["warnings"][0]


@pytest.mark.parametrize(
    ("server", "keys", "most"),
    [("", "max_pending: 3", 3), ("", "max_allocations: 1", 1), ("max_allocations: 3", "", 3)],
)
def test_caps(site, server, keys, most):
    world, user = site(queues(server, a=keys, b="max_allocations: 2" if server else "gpus: 1"))
    world.batch.waits = {"a": (500, 500), "b": (500, 500)}
    user.submit(tasks=1000)
    world.run_for(100)
    assert len(bought(world)) == most


def test_a_budget_counts_what_is_committed(site):
    world, user = site(queues(cpu="walltime: 6m, budget: 0.25, max_pending: 9"))
    job = user.submit(seconds=100, tasks=1000)
    world.run_for(1500)
    assert len(bought(world)) == 2
    assert world.batch.node_seconds_paid() <= 0.25 * 3600
    assert "budget" in why(world, job)


def test_min_utilization_lapses_after_hedge_after(site):
    world, user = site(queues(cpu="min_utilization: 0.75, hedge_after: 100s"))
    job = user.submit(tasks=2)
    world.run_for(95)
    assert not bought(world)
    assert "min_utilization" in why(world, job)
    user.wait(limit=60)
    user.submit(tasks=3)
    user.wait(limit=60)


def test_the_next_queue_buys_after_hedge_after_and_the_stuck_one_is_canceled(site):
    world, user = site(queues(slow="hedge_after: 60s", fast=""))
    world.batch.waits["slow"] = (9999, 9999)
    job = user.submit()
    world.run_for(55)
    assert bought(world) == [("slow", 1)]
    user.wait(limit=100)
    assert bought(world) == [("slow", 1), ("fast", 1)]
    assert user.task(job)["alloc"] == "fast"


def test_demand_that_comes_and_goes_keeps_one_pending_allocation(site):
    world, user = site(queues(cpu=""))
    world.batch.waits["cpu"] = (9999, 9999)
    for _ in range(10):
        job = user.submit()
        world.run_for(5)
        world.server.call("cancel", [(str(job), None)])
        world.run_for(15)
    user.wait(limit=30)
    assert bought(world) == [("cpu", 1)]


@pytest.mark.parametrize("backfill", [True, False])
def test_backfill_lends_room_only_while_its_own_tasks_run(site, backfill):
    world, user = site(queues(cpu="", gpu=f"gpus: 1, backfill: {backfill}"))
    world.batch.waits = {"cpu": (200, 200), "gpu": (0, 0)}
    user.submit(seconds=25, gpus=1)
    small = user.submit(seconds=10, tasks=20)
    user.wait()
    assert [task["alloc"] for task in user.tasks(small)].count("gpu") == (9 if backfill else 0)


def test_workers_that_die_at_start_up_pause_the_queue_after_three(site):
    world, user = site(queues(cpu=""))
    world.batch.broken_queues.add("cpu")
    job = user.submit(tasks=100)
    world.run_for(600)
    assert (len(bought(world)), queue(world, "cpu")["state"]) == (3, "paused")
    assert "module: command not found" in why(world, job)
    world.batch.broken_queues.clear()
    world.server.call("resume_queue", "cpu")
    user.wait()


def test_a_job_limit_backs_off_without_pausing(site):
    world, user = site(queues(cpu=""))
    world.batch.rejections["cpu"] = Rejected("AssocMaxSubmitJobLimit", permanent=False)
    job = user.submit()
    world.run_for(2)
    for _ in range(200):  # during the pauses and the tries alike
        world.run_for(0.1)
        assert "AssocMaxSubmitJobLimit" in why(world, job)
    world.run_for(1000)
    assert 3 < len(queue(world, "cpu")["allocations"]) < 10
    assert "AssocMaxSubmitJobLimit" in why(world, job)
    world.batch.rejections.clear()
    user.wait()


def test_preemption_buys_again_without_pausing(site):
    world, user = site(queues(cpu=""))
    job = user.submit(seconds=100, max_restarts=5)
    for attempt in range(1, 6):
        world.run_until(lambda attempt=attempt: len(world.referee.executions) == attempt)
        world.batch.interrupt(world.batch.live()[-1])
    user.wait()
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", 6)


def test_failed_listings_end_nothing(site):
    world, user = site(queues(cpu=""))
    world.batch.waits["cpu"] = (400, 400)
    user.submit()
    world.run_for(1)
    world.weather.batch_trouble = 1
    world.run_for(300)
    assert [each["state"] for each in queue(world, "cpu")["allocations"]] == ["pending"]


def test_one_listing_per_interval_however_many_allocations(site):
    world, user = site(queues(a="max_pending: 9", b="max_pending: 9"))
    user.submit(seconds=500, tasks=1000)
    world.run_for(100)
    assert len(bought(world)) == 20
    assert world.batch.listings <= 100 / 5 + 1


def test_a_task_that_outlasts_a_whole_allocation_fails_with_walltime(site):
    world, user = site(queues(cpu="walltime: 5m"))
    job = user.submit(seconds=400)
    user.wait()
    assert (user.task(job)["reason"], len(bought(world))) == ("walltime", 1)


def test_a_task_cut_short_by_an_old_allocation_gets_a_fresh_one(site):
    _, user = site(queues(cpu="walltime: 5m, max_allocations: 1"))
    first = user.submit(seconds=200)
    job = user.submit(seconds=200, cpus=2, after=(first,))
    user.wait()
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("finished", 2)


def test_checkpoints_cost_neither_retries_nor_restarts(site):
    world, user = site(queues(cpu="walltime: 2m"))
    options = {"signal": 10, "signal_lead": 20.0, "min_time": 30.0, "max_restarts": 0}
    job = user.submit(seconds=lambda run: 5 if run.attempt == 5 else 999, **options)
    user.wait()
    assert (user.task(job)["state"], len(bought(world))) == ("finished", 5)


@pytest.mark.parametrize(("lead", "ends"), [(60.0, ("finished", 2)), (600.0, ("failed", 1))])
def test_the_signal_counts_back_from_the_task_s_own_time_if_that_is_longer(site, lead, ends):
    world, user = site(queues(cpu="walltime: 5h"))
    options = {"time": 600.0, "signal": 10, "signal_lead": lead, "max_restarts": 0}
    job = user.submit(seconds=lambda run: 5 if run.attempt == 2 else 9999, **options)
    user.wait()
    task = user.task(job)
    assert (task["state"], task["attempt"], len(bought(world))) == (*ends, 1)
    assert task["reason"] == (None if lead < 600 else "timeout")


def test_work_of_a_removed_queue_says_so_and_can_be_moved(site):
    world, user = site(queues(old=""))
    world.batch.waits["old"] = (9999, 9999)
    job = user.submit(allocs=("old",))
    world.run_for(1)
    world.server.call("load_queues", queues(new=""), None)
    assert "removed" in why(world, job)
    assert f"pq modify {job} --alloc new" in why(world, job)
    world.server.call("modify", str(job), ("new",), None, None)
    user.wait(limit=100)


def test_stopping_keeps_work_and_costs_no_restart(site):
    world, user = site(queues(cpu=""))
    job = user.submit(seconds=100, tasks=6, max_restarts=0)
    world.run_for(30)
    world.server.call("stop", True)
    world.run_until(lambda: world.server.machine is None, limit=30)
    world.run_for(5)
    assert not world.batch.live()
    world.server.start()
    user.wait()
    assert {task["state"] for task in user.tasks(job)} == {"finished"}


def test_very_many_classes_are_planned_for_less_often(site, monkeypatch):
    monkeypatch.setattr("pilot.server.supply.buyer._CLASSES_PER_SECOND", 1)
    world, user = site(queues(cpu=""))
    plans = {}
    for priority in range(10):
        user.submit(priority=priority)
    for _ in range(30):
        world.run_for(1)
        plan = world.server.state.allocator.plan
        plans[id(plan)] = plan
    assert len(plans) <= 4
    user.wait()
