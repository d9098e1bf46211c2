"""Workers that are slow to end a task, late, short of descriptors, or bad."""

import os
import signal

import pytest

from tests.support import until


@pytest.mark.parametrize("is_retried", [False, True])
def test_what_follows_a_canceled_task_waits_until_it_has_stopped(pq, is_retried):
    pq.start()
    pq.worker("--cpus", 2)
    pq.worker("--cpus", 2)
    saving = (
        "trap 'echo saves >>log; until [ -e go ]; do sleep 0.1; done; echo saved >>log; exit' TERM"
    )
    body = f"echo starts >>log; [ -e go ] && exit; {saving}; touch up; sleep 300 & wait"
    job = last = pq.submit("--grace", "200s", "sh", "-c", body)
    until((pq.cwd / "up").exists)
    if not is_retried:
        last = pq.submit("--after-any", job, "sh", "-c", "echo starts >>log")
    pq("cancel", job)
    assert pq.task(job)["state"] == "canceled"
    if is_retried:
        pq("retry", job)
    pq("server", "restart")
    until(lambda: {each["state"] for each in pq.json("worker", "list")} == {"running"})
    assert "processes" in pq("why", last).stdout
    (pq.cwd / "go").touch()
    pq("wait", last)
    assert (pq.cwd / "log").read_text() == "starts\nsaves\nsaved\nstarts\n"


def test_a_worker_that_returns_late_keeps_its_attempts_and_results(pq):
    pq.start("queues: {}\nserver: {worker_timeout: 3s}")
    pq.worker("--cpus", 2)
    body = "echo $0 $PQ_ATTEMPT >>log; until [ -e $0 ]; do sleep 0.1; done"
    jobs = [pq.submit("--max-restarts", 1, "sh", "-c", body, name) for name in ("short", "long")]
    log = pq.cwd / "log"
    until(lambda: log.exists() and log.read_text().count("\n") == 2)
    (worker,) = pq.json("worker", "list")
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        pq.until_state(jobs[1], "waiting")
        (pq.cwd / "short").touch()
        pq("server", "restart")
    finally:
        os.kill(worker["pid"], signal.SIGCONT)
    pq("wait", jobs[0])
    pq.until_state(jobs[1], "running")
    (pq.cwd / "long").touch()
    pq("wait", jobs[1])
    assert sorted(log.read_text().splitlines()) == ["long 1", "short 1"]


def test_a_worker_at_its_limit_of_open_files_fails_no_task(pq):
    pq.start()
    pq.spawn_program("prlimit", "--nofile=90", "pq", "worker", "start", "--cpus", 64)
    job = pq.submit(
        "--array", "1-100", "sh", "-c", "until [ -e go ]; do sleep 1; done; echo $PQ_ATTEMPT"
    )
    until(lambda: "Too many open files" in pq("why", job).stdout)
    assert "Too many open files" in " ".join(pq.json("status")["warnings"])
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert pq("logs", job).stdout == "1\n" * 100


def test_a_worker_that_fails_all_at_once_costs_no_task_and_no_dependant(pq):
    pq.start()
    pq.worker("--cpus", 1)
    pq.worker("--cpus", 1)
    body = "[ $PQ_WORKER_ID = 1 ] && exit 1; until [ -e go ]; do sleep 0.1; done"
    job = pq.submit("--array", "1-40", "--max-fails", 1, "sh", "-c", body)
    after = pq.submit("--after", job, "true")
    until(lambda: pq.json("worker", "list")[0]["state"] == "set_aside")
    (pq.cwd / "go").touch()
    pq("wait", after)
    assert {task["state"] for task in pq.json("tasks", job)} == {"finished"}
