"""What it costs a worker and the server to follow 128 running tasks.

`python -m tests.benchmarks.sampling` prints the part of a core that each process takes in all.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import Pq, until
from tests.usage.stand_in import WORKING, holding, stand_in_driver

TASKS, SECONDS = 128, 30
FORKS = "import os, time; held = b'x' * (20 << 20); os.fork(); os.fork(); time.sleep(999)"
SHAPES = {
    "no task": None,
    "one process each": ("sleep", 999),
    "a shell and a program, with --mem": ("--mem", "100M", "sh", "-c", "sleep 999; true"),
    "four processes that share 20 MB, with --mem": ("--mem", "60M", sys.executable, "-c", FORKS),
    "on two stand-in GPUs": ("--gpus", 0.015, "sh", "-c", f"{holding(WORKING // 8, 1)}; sleep 999"),
}


def load(pids):
    processes = list(map(psutil.Process, pids))
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(SECONDS)
    return [(sum(p.cpu_times()[:2]) - b) / SECONDS for p, b in zip(processes, before, strict=True)]


def measure(folder, shape):
    pq = Pq(folder)
    try:
        pq.start()
        pq.env |= stand_in_driver(folder / "driver")
        pq.worker("--cpus", TASKS, "--gpus", 2, "--mem", "16G", stderr=sys.stderr)
        if shape:
            job = pq.submit("--array", f"1-{TASKS}", *shape)
            until(lambda: all((t["use"] or {}).get("mem") for t in pq.json("tasks", job)), 300)
            time.sleep(15)  # the first counts of shared memory are the dearest
        return load([pq.json("worker", "list")[0]["pid"], pq.json("server", "status")["pid"]])
    finally:
        pq.close()


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            worker, server = measure(Path(folder), shape)
        print(f"{name}: worker {worker:.2%}, server {server:.2%}", flush=True)
