"""Waiting jobs cost an idle server next to nothing, however many differ in their requests."""

import sys
import time

import psutil

SUBMIT = """
from pilot import Client
jobs = [{"command": ["true"], "time": f"{600 + n}s", "mem": f"{100 + n}K"} for n in range(10_000)]
Client().submit_many(jobs, gpus=1)
"""


def test_ten_thousand_distinct_requests_wait_for_free(pq):
    pq.start()
    pq.submit("--gpus", 1, "--array", "1-2", "sleep", 900)
    for gpu in range(2):
        pq.worker("--cpus", 8, "--gpu-ids", gpu)
    pq.run_program(sys.executable, "-c", SUBMIT)
    pq.spawn("wait", "last")
    pq("run", "true")  # behind them all
    server = psutil.Process(pq.json("server", "status")["pid"])
    used = []
    for _ in range(4):
        before = sum(server.cpu_times()[:2])
        time.sleep(1.2)
        used.append(sum(server.cpu_times()[:2]) - before)
    assert min(used) < 0.025, used  # CPU seconds, which other load does not raise
