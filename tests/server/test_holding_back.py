"""Shortages and bad nodes slow work down, and fail none of it."""

from collections import Counter

import pytest


def states(user, job):
    return Counter(task["state"] for task in user.tasks(job))


def worker_states(world):
    workers = sorted(world.server.call("workers", False), key=lambda worker: worker["host"])
    return [worker["state"] for worker in workers]


def told(world, job):
    why = world.server.call("why", str(job), None)
    return " ".join([why["summary"], *why["details"]])


def bad_on(world, host, seconds=600):
    """The options of a job that fails at once on that host."""

    def is_there(run):
        return run.id in next(n for n in world.nodes if n.profile.host == host).running

    return {
        "seconds": lambda run: 0.01 if is_there(run) else seconds,
        "code": lambda run: int(is_there(run)),
    }


def test_a_full_folder_holds_its_job_back_and_no_other(site):
    world, user = site(nodes=2)
    world.full_until[1] = world.now + 600
    held, other = user.submit(tasks=100, max_restarts=0), user.submit(tasks=50)
    world.run_for(590)
    assert (states(user, held), states(user, other)) == ({"waiting": 100}, {"finished": 50})
    assert sum(each.run.job == held for each in world.referee.executions) < 50
    assert "No space left" in told(world, held)
    assert "No space left" in world.server.call("status")["warnings"][0]
    user.wait(limit=300)
    assert {(task["state"], task["attempt"]) for task in user.tasks(held)} == {("finished", 1)}
    assert not world.server.call("status")["warnings"]


def test_a_job_that_is_held_back_buys_only_what_it_needs_to_try(site):
    queue = "{backend: slurm, cpus: 4, walltime: 9h, max_allocations: 20, idle_timeout: 20s}"
    world, user = site(f"queues: {{cpu: {queue}}}")
    world.full_until[1] = world.now + 1000
    user.submit(tasks=80, seconds=100)
    world.run_for(1000)
    assert world.batch.node_seconds_paid() < 1000
    user.wait()


@pytest.mark.parametrize("broken", [0, 1])
def test_a_mount_that_fails_on_one_node_leaves_the_job_to_the_others(site, broken):
    world, user = site(nodes=2)
    world.nodes[broken].lacks_files = True
    user.submit(seconds=2)
    user.wait(limit=10)
    job = user.submit(tasks=40, seconds=5)
    user.wait(limit=100)
    assert states(user, job) == {"finished": 40}


def test_a_node_without_processes_leaves_its_tasks_to_others(site):
    world, user = site(nodes=2)
    world.nodes[0].is_short_until = world.now + 200
    job = user.submit(tasks=40, seconds=10, max_restarts=0)
    world.run_for(150)
    assert states(user, job) == {"finished": 40}
    world.run_for(200)
    later = user.submit(tasks=8, seconds=10)
    world.run_for(5)
    assert states(user, later) == {"running": 8}


@pytest.mark.parametrize("seconds", [0.5, 60])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_bad_node_is_set_aside_and_its_victims_run_again(site, seconds, crashes):
    world, user = site(nodes=2, cpus=1)
    job = user.submit(tasks=100, max_fails=1, **bad_on(world, "n1", seconds))
    after = user.submit(after=(job,))
    if crashes:
        world.after(0.2, world.server.crash, 0.1)
    world.run_for(30)
    assert worker_states(world) == ["set_aside", "running"]
    assert sum(each.exit_code == 1 for each in world.referee.executions) < 20
    world.scripts["job0"] = lambda _: (0.1, 0)
    user.wait()
    assert (states(user, job), states(user, after)) == ({"finished": 100}, {"finished": 1})


@pytest.mark.parametrize("crashes", [False, True])
def test_separate_jobs_and_two_bad_nodes_are_no_different(site, crashes):
    world, user = site(nodes=3, cpus=2)
    bad = [bad_on(world, host, 10) for host in ("n1", "n2")]
    options = {
        "seconds": lambda run: min(each["seconds"](run) for each in bad),
        "code": lambda run: max(each["code"](run) for each in bad),
    }
    jobs = [user.submit(**options) for _ in range(40)]
    if crashes:
        world.after(0.5, world.server.crash, 0.1)
    user.wait()
    assert worker_states(world) == ["set_aside", "set_aside", "running"]
    assert {user.task(job)["state"] for job in jobs} == {"finished"}


def test_a_second_bad_node_does_not_clear_the_first_and_nor_does_a_resume(site):
    world, user = site(nodes=2, cpus=1)

    def is_bad(run):
        return run.id not in world.nodes[1].running

    job = user.submit(
        tasks=100,
        seconds=lambda run: 0.01 if is_bad(run) else 200,
        code=lambda run: int(is_bad(run)),
    )
    world.run_for(20)
    world.add_node(cpus=1)
    world.run_for(20)
    registry = world.server.state.registry
    registry.take_back(next(w for w in registry.workers.values() if w.profile.host == "n1"))
    world.run_for(30)
    assert worker_states(world) == ["set_aside", "running", "set_aside"]
    assert states(user, job)["failed"] == 0


@pytest.mark.parametrize("first_code", [0, 1])
def test_a_node_that_goes_bad_beside_a_surviving_task_is_found(site, first_code):
    world, user = site(nodes=2, cpus=2)
    began, seen = world.now, []

    def script(run):
        if run.id not in world.nodes[0].running:
            return 600, 0
        seen.append(run)
        return (0.01, 1) if world.now > began + 5 else (600, 0) if seen[1:] else (50, first_code)

    job = user.submit(tasks=200)
    world.scripts["job0"] = script
    world.run_for(80)
    assert worker_states(world) == ["set_aside", "running"]
    assert states(user, job)["failed"] == first_code and len(seen) < 20


@pytest.mark.parametrize("cpus", [1, 8])
@pytest.mark.parametrize("fails_after", [0.005, 0.1])
def test_a_bad_input_on_the_only_witness_does_not_cover_for_a_bad_node(site, cpus, fails_after):
    world, user = site(nodes=2, cpus=cpus)
    bad_input = []

    def script(run):
        if run.id in world.nodes[0].running:
            return 0.01, 1
        bad_input[:] = bad_input or [run.task]
        return (fails_after, 1) if [run.task] == bad_input else (600, 0)

    job = user.submit(tasks=200)
    world.scripts["job0"] = script
    world.run_for(60)
    assert worker_states(world) == ["set_aside", "running"]
    assert states(user, job)["failed"] == 1


@pytest.mark.parametrize("cpus", [1, 4])
def test_a_small_node_that_fails_tasks_slowly_is_found(site, cpus):
    world, user = site(nodes=2, cpus=cpus)
    job = user.submit(tasks=200)
    world.scripts["job0"] = lambda run: (28, 1) if run.id in world.nodes[0].running else (900, 0)
    world.run_for(500)
    assert worker_states(world) == ["set_aside", "running"]
    assert states(user, job)["failed"] == 0


def test_the_success_that_makes_a_failure_final_still_counts(site):
    _, user = site(nodes=2, cpus=1)
    times = {0: 100, 1: 0.1, 2: 0.5}
    job = user.submit(
        tasks=9,
        seconds=lambda run: times[run.task],
        code=lambda run: int(run.task == 1),
        max_fails=1,
    )
    user.wait()
    assert states(user, job) == {"failed": 1, "finished": 1, "canceled": 7}


def test_a_hold_is_lifted_even_if_the_tasks_then_fail(site):
    world, user = site(nodes=4)
    world.full_until[1] = world.now + 5
    job = user.submit(tasks=160, seconds=0.5, code=1)
    world.run_for(30)
    assert states(user, job) == {"failed": 160}


def test_a_shortage_on_every_new_node_slows_buying(site):
    queue = "{backend: slurm, cpus: 4, walltime: 9h, max_allocations: 2, idle_timeout: 20s}"
    world, user = site(f"queues: {{cpu: {queue}}}")
    add_node, ends = world.add_node, world.now + 1000

    def add_short_node(**profile):
        node = add_node(**profile)
        node.is_short_until = ends
        return node

    world.add_node = add_short_node
    user.submit(tasks=40, seconds=20)
    world.run_for(1000)
    assert len(world.batch.jobs) <= 10
    user.wait()


def test_a_victim_that_may_not_run_twice_fails_and_says_why(site):
    world, user = site(nodes=2, cpus=1)
    job = user.submit(tasks=30, max_restarts=0, **bad_on(world, "n1", 10))
    user.wait()
    failed = [task for task in user.tasks(job) if task["state"] == "failed"]
    assert 5 <= len(failed) < 15 and "set aside" in failed[0]["message"]
    assert len(world.referee.executions) == 30


@pytest.mark.parametrize("seconds", [0.01, 0.9])
def test_a_job_that_fails_everywhere_fails_quickly(site, seconds):
    world, user = site(nodes=4)
    job = user.submit(tasks=160, seconds=seconds, code=1)
    stopped = user.submit(tasks=1000, seconds=seconds, code=1, max_fails=3, priority=-1)
    world.run_for(11 * seconds + 2)
    assert states(user, job) == {"failed": 160}
    assert states(user, stopped)["canceled"] > 950
    assert set(worker_states(world)) == {"running"}


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6])
def test_bad_inputs_run_once_and_set_no_node_aside(site, share):
    world, user = site(nodes=4)
    bad = {task for task in range(400) if world.random.random() < share}
    job = user.submit(
        tasks=400,
        seconds=lambda run: 0.01 if run.task in bad else world.random.uniform(1, 8),
        code=lambda run: int(run.task in bad),
    )
    user.wait()
    assert states(user, job)["failed"] == len(bad) and len(world.referee.executions) == 400


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("options", [{}, {"retries": 1}, {"max_restarts": 0}])
def test_a_node_is_taken_back_when_its_victims_fail_elsewhere_too(site, options, crashes):
    world, user = site(nodes=2, cpus=1)
    job = user.submit(
        tasks=30,
        seconds=lambda run: 0.01 if 0 < run.task < 15 else 20,
        code=lambda run: int(0 < run.task < 15),
        **options,
    )
    world.run_for(18)
    assert "set_aside" in worker_states(world)
    if crashes:
        world.server.crash(0.1)
    user.wait()
    world.run_for(300)
    assert set(worker_states(world)) == {"running"}
    assert states(user, job) == {"failed": 14, "finished": 16}


def test_a_slow_launch_counts_against_no_time_limit_and_is_explained(site):
    world, user = site(nodes=1)
    world.launch_delay = lambda: 25
    job = user.submit(seconds=4, time=5.0)
    world.run_for(10)
    assert "Cannot reach /slow" in told(world, job)
    user.wait()
    assert user.task(job)["state"] == "finished"
