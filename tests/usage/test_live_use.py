"""CPU and memory of real processes, while they run and after."""

import os
import signal
import sys
import time

import pilot
from tests.support import until

MB = 1 << 20
HOLDS_AND_SPINS = f"""
import os
held = b"x" * 100 * {MB}
while not os.path.exists("go"):
    pass
"""
FORKS = f"""
import os, time
held = b"x" * 100 * {MB}
for _ in range(3):
    if not os.fork():
        break
else:
    open("forked", "w")
while not os.path.exists("go"):
    time.sleep(0.1)
"""


def sampled(pq, job, mem):
    def task():
        found = pq.task(job)
        return found if ((found["use"] or {}).get("mem") or 0) > mem else None

    return until(task, what="a sample")


def test_a_running_task_shows_its_use_over_all_nodes_and_keeps_it_when_canceled(pq):
    pq.start()
    for _ in range(2):
        pq.worker("--cpus", 1, "--group", "pair")
    job = pq.submit("--nodes", 2, "--each-node", sys.executable, "-c", HOLDS_AND_SPINS)
    waiting = pq.submit("true")
    task = sampled(pq, job, 200 * MB)
    assert task["use"]["cpus"] > 0 and task["cpu_time"] > 0 and task["cpus"] == 2
    assert 100 * MB < task["peak_mem"] < 200 * MB  # of one node, as --mem is
    assert pq.task(waiting)["use"] is None
    assert pq.json("jobs", job)[0]["use"]["mem"] > 200 * MB
    assert "Using      CPUs " in pq("show", job).stdout and "MEM USE" in pq("tasks", job).stdout
    with pilot.Client(pq.dir) as client:
        assert client.job(job).tasks()[0].use.mem > 200 * MB
        assert [100 * MB < each.use.mem < 200 * MB for each in client.workers()] == [True, True]
    pq("cancel", job)
    canceled = pq.task(job)
    assert canceled["cpu_time"] >= task["cpu_time"] and canceled["use"] is None
    pq("wait", waiting)
    assert {(w["use"]["cpus"], w["use"]["mem"]) for w in pq.json("worker", "list")} == {(0, 0)}


def test_shared_pages_count_once_and_a_sleeping_task_is_idle(pq):
    pq.start()
    pq.worker("--cpus", 1)
    job = pq.submit("--mem", "250M", sys.executable, "-c", FORKS)
    until((pq.cwd / "forked").exists)
    until(lambda: sampled(pq, job, 90 * MB)["use"]["cpus"] < 0.1)
    assert pq.task(job)["use"]["mem"] < 150 * MB
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert pq.task(job)["peak_mem"] < 150 * MB


def test_a_call_is_not_charged_for_the_calls_before_it(pq):
    pq.start()
    pq.worker("--cpus", 1)

    def spin():
        while time.process_time() < 1:
            pass
        return os.getpid()

    def sleep():
        while True:
            time.sleep(1)

    with pilot.Client(pq.dir) as client, client.executor() as pool:
        pid, sleeping = pool.submit(spin).result(), pool.submit(sleep)
        task = until(lambda: [t for t in client.job(1).tasks("running") if t.use.mem])[0]
        assert task.cpu_time < 0.5
        os.kill(pid, signal.SIGKILL)
        assert sleeping.exception()


def test_a_call_does_not_have_the_peak_of_the_call_before_it(pq):
    pq.start()
    pq.worker("--cpus", 1)

    def hold(size, until_there_is):
        held = b"x" * size
        while not until_there_is.exists():
            time.sleep(0.05)
        return os.getpid(), len(held)

    pids = set()
    with pilot.Client(pq.dir) as client, client.executor() as pool:
        for size in 300 * MB, 0:
            call = pool.submit(hold, size, pq.cwd / str(size))
            until(lambda: any(t.use.mem for t in client.job(1).tasks("running")))
            (pq.cwd / str(size)).touch()
            pids.add(call.result()[0])
        large, small = client.job(1).tasks()
    assert len(pids) == 1 and large.peak_mem > 300 * MB > 2 * small.peak_mem
