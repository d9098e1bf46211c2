"""Dependencies, priorities, reruns, and changes to submitted jobs."""

from tests.cli.helpers import gated


def test_dependencies(shared):
    first = shared.submit(*gated("go", "exit 3"))
    strict = shared.submit("--after", first, "true")
    indirect = shared.submit("--after", "last", "true")
    lenient = shared.submit("--after-any", f"{first}-{indirect}", "true")
    assert f"job {first}" in shared("why", strict).stdout.lower()
    assert shared.json("jobs", lenient)[0]["waits_for"] == [first, strict, indirect]
    assert f"after job {first} and 2 more" in shared("jobs", lenient).stdout
    (shared.cwd / "go").touch()
    shared("wait", lenient)
    for job in (strict, indirect):
        assert (shared.task(job)["state"], shared.task(job)["reason"]) == ("canceled", "dependency")
    shared("submit", "--after", 10**9, "true", code=2)


def test_higher_priority_first_then_first_come(shared):
    blocker = shared.submit("--cpus", 8, *gated("go"))
    shared.until_state(blocker, "running")
    for name, priority in (("low", -1), ("first", 0), ("second", 0), ("high", 5), ("raised", 0)):
        job = shared.submit("--cpus", 8, "--priority", priority, "sh", "-c", f"echo {name} >>log")
    shared("modify", job, "--priority", 9)
    (shared.cwd / "go").touch()
    shared("wait", f"{blocker}-{job}")
    assert (shared.cwd / "log").read_text().split() == ["raised", "high", "first", "second", "low"]


def test_retries_go_to_another_node_and_append(pq):
    pq.start()
    pq.worker("--cpus", 1)
    pq.worker("--cpus", 1)
    job = pq.submit("--retries", 1, "sh", "-c", "echo $PQ_WORKER_ID; exit 4")
    pq("wait", job, code=1)
    assert (pq.task(job)["attempt"], pq.task(job)["exit_code"]) == (2, 4)
    assert sorted(pq("logs", job).stdout.split()) == ["1", "2"]


def test_retry_reruns_only_what_did_not_finish(shared):
    script = "echo $PQ_TASK_ID >>log; [ $PQ_TASK_ID != 2 -o -e fixed ]"
    job = shared.submit("--array", "1-3", "sh", "-c", script)
    shared("wait", job, code=1)
    (shared.cwd / "fixed").touch()
    shared("retry", job)
    shared("wait", job)
    assert sorted((shared.cwd / "log").read_text().split()) == ["1", "2", "2", "3"]


def test_modify_moves_and_limits_what_waits(pq):
    pq.start("queues: {a: {backend: local, cpus: 1}, b: {backend: local, cpus: 1}}")
    pq("alloc", "pause", "a")
    job = pq.submit("--alloc", "a", "sleep", 100)
    pq("modify", job, "--alloc", "nowhere", code=2)
    pq("modify", job, "--alloc", "b", "--time", "0.2s")
    pq("wait", job, code=1)
    assert (pq.task(job)["alloc"], pq.task(job)["reason"]) == ("b", "timeout")


def test_forget_drops_ended_jobs_and_frees_their_key(shared):
    job = shared.submit("--key", "to forget", *gated("go"))
    assert shared.submit("--key", "to forget", *gated("go")) == job
    shared("submit", "--key", "to forget", "true", code=2)
    shared("forget", job, code=2)
    (shared.cwd / "go").touch()
    shared("wait", job)
    shared("forget", job)
    shared("jobs", job, code=2)
    assert shared.submit("--key", "to forget", "true") > job
