"""Killed workers, suspended jobs and wrong dates, on the real cluster."""

import os
import signal

from tests.support import BIN, until

QUEUES = """\
server: {poll_interval: 1s, worker_timeout: %s}
queues:
  cpu: {backend: slurm, partition: cpu, cpus: 2, walltime: 10m, max_allocations: 1, %s}
"""
GATED = "touch up; until [ -e go ]; do sleep 0.1; done"
AHEAD = "env FAKETIME_DONT_FAKE_MONOTONIC=1 faketime -f +1h"


def test_a_worker_is_started_again_and_keeps_its_deadline_on_a_node_whose_date_is_wrong(pq):
    pq.start(QUEUES % ("10m", f"nodes: 2, pq_command: {AHEAD} {BIN}/pq"))
    job = pq.submit("sh", "-c", GATED)
    until((pq.cwd / "up").exists)
    (host,) = pq.task(job)["nodes"]
    (victim,) = (each for each in pq.json("worker", "list") if each["host"] == host)
    os.kill(victim["pid"], signal.SIGKILL)
    until(lambda: pq.task(job)["attempt"] == 2)
    (pq.cwd / "go").touch()
    pq("wait", job, pq.submit("--nodes", 2, "hostname"), "--timeout", "60s")
    workers = pq.json("worker", "list")
    assert [each["allocation"] for each in workers] == ["cpu.1"] * 2
    assert all(400 < each["time_left"] < victim["time_left"] for each in workers)


def test_a_suspended_job_keeps_its_task(pq, lab):
    pq.start(QUEUES % ("4s", ""))
    job = pq.submit("sh", "-c", GATED)
    until((pq.cwd / "up").exists)
    batch_id = pq.allocations()[0]["batch_id"]
    lab("run", "scontrol", "suspend", batch_id)
    try:
        until(lambda: pq.allocations()[0]["state"] == "suspended")
        pq.run_program("sleep", 8)
        assert [each["state"] for each in pq.json("worker", "list", "--all")] == ["suspect"]
    finally:  # frozen processes would outlive the lab
        lab("run", "scontrol", "resume", batch_id)
    (pq.cwd / "go").touch()
    pq("wait", job, "--timeout", "60s")
    assert (pq.task(job)["attempt"], len(pq.allocations())) == (1, 1)


def test_a_worker_started_by_hand_late_in_a_job_knows_what_is_left_whatever_the_date(pq):
    pq.start()
    script = f"sleep 5; {AHEAD} pq worker start"
    pq.run_program("sbatch", "--time=10", "--wrap", script)
    (worker,) = until(lambda: pq.json("worker", "list"))
    assert 500 < worker["time_left"] <= 596
