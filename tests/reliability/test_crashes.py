"""Real processes, killed and starved."""

import os
import random
import resource
import signal
import subprocess
import threading
import time
from collections import Counter

from pilot import Client, ServerUnavailable
from pilot.server.io.clock import Clock
from tests.cli.helpers import gated
from tests.support import until


def server_pid(pq):
    return pq.json("server", "status")["pid"]


def test_twenty_kills_lose_nothing_and_repeat_nothing(pq, monkeypatch):
    monkeypatch.setenv("PQ_HOST", "127.0.0.1")
    pq.start()
    for _ in range(2):
        pq.worker("--cpus", 4)
    note = ("sh", "-c", "echo $PQ_JOB_ID.$PQ_TASK_ID >>ran")
    quiet = {"cwd": pq.cwd, "stdout": "none", "stderr": "none"}
    dice, keyed, is_over = random.Random(5), {}, threading.Event()

    def submit_keyed(client):
        while not is_over.wait(0.02):
            key = f"key-{len(keyed)}"
            try:
                keyed[key] = client.submit(note, key=key, **quiet).id
            except ServerUnavailable:
                continue

    with Client(pq.dir) as client:
        submitter = threading.Thread(target=submit_keyed, args=(client,))
        submitter.start()
        arrays, cut_short = [], 0
        try:
            for _ in range(20):
                pid, ran = server_pid(pq), pq.cwd / "ran"
                arrays.append(client.submit(note, array=range(250), **quiet).id)
                goal = f"{arrays[-1]}.{dice.randrange(150)}\n"
                while not (ran.exists() and goal in ran.read_text()):
                    time.sleep(0.002)
                os.kill(pid, signal.SIGKILL)
                cut_short += f"{arrays[-1]}.249\n" not in ran.read_text()
                until(lambda: pq("server", "start", code=None).returncode == 0)
        finally:
            is_over.set()
            submitter.join()
        pq("wait", "all")
        assert {key: client.submit(note, key=key, **quiet).id for key in keyed} == keyed

    expected = [f"{job}.{task}" for job in arrays for task in range(250)]
    expected += [f"{job}.0" for job in keyed.values()]
    runs = Counter((pq.cwd / "ran").read_text().split())
    assert [task for task in expected if runs[task] != 1] == []
    assert max(runs.values()) == 1
    assert pq.json("status")["tasks"]["finished"] == len(runs)
    assert cut_short and len(keyed) > 20


def test_an_abandoned_worker_leaves_and_the_next_server_gets_its_results(pq):
    pq.start("queues: {}\nserver: {worker_timeout: 2s}")
    job = pq.submit(*gated("go", then="echo once >>ran; exit 7"))
    worker = pq.worker("--cpus", 1, "--idle-timeout", "1s")
    pq.until_state(job, "running")
    pq.kill_server()
    (pq.cwd / "go").touch()
    worker.wait(60)
    pq("server", "start")
    pq("wait", job, code=1)
    assert (pq.task(job)["exit_code"], pq.task(job)["attempt"]) == (7, 1)
    assert (pq.cwd / "ran").read_text() == "once\n"


def test_workers_find_a_server_on_another_port(pq):
    pq.start()
    pq.worker("--cpus", 1)
    job = pq.submit(*gated("go"))
    pq.until_state(job, "running")
    old_port = pq.json("server", "status")["port"]
    pq.kill_server()
    (pq.dir / "server.json").unlink()
    (pq.cwd / "go").touch()
    pq("server", "start")
    pq("wait", job)
    assert pq.json("server", "status")["port"] != old_port
    assert pq.task(job)["attempt"] == 1


def test_a_server_that_was_stopped_for_long_loses_no_worker(pq):
    pq.start("queues: {}\nserver: {worker_timeout: 5s}")
    worker = pq.worker("--cpus", 1, stderr=subprocess.PIPE)
    job = pq.submit(*gated("go"))
    pq.until_state(job, "running")
    pid = server_pid(pq)
    os.kill(pid, signal.SIGSTOP)
    assert any("No server answers" in line for line in worker.stderr)
    time.sleep(2)  # with the worker's patience so far, more than worker_timeout
    os.kill(pid, signal.SIGCONT)
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1
    assert "worker_gone" not in pq("events").stdout


def test_a_failed_write_is_not_acknowledged_and_damages_nothing(pq):
    pq.start()
    pq.worker("--cpus", 1)
    running = pq.submit(*gated("go"))
    pq.until_state(running, "running")
    pid = server_pid(pq)
    _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, hard))

    refused = pq("submit", "true", code=3)
    assert refused.stdout == "" and "Free some space" in refused.stderr
    (pq.cwd / "go").touch()
    assert [job["state"] for job in pq.json("jobs")] == ["running"]

    resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))
    pq("wait", running)
    assert pq.submit("true") == running + 1
    pq.kill_server()
    pq("server", "start")
    pq("wait", "all")
    assert pq.task(running)["attempt"] == 1


def test_setting_the_date_does_not_move_the_server_s_clock(monkeypatch):
    clock, real = Clock(), time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86400)
    assert abs(clock.now() - real()) < 3600
