"""What it costs a worker and the server to follow 128 running tasks.

`python -m tests.benchmarks.sampling` prints the part of a core that each process takes in all,
and the same with a worker that takes no samples.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from tests.support import Pq, until
from tests.usage.stand_in import WORKING, holding, stand_in_driver

TASKS, SECONDS = 128, 30
FORKS = "import os, time; held = b'x' * (20 << 20); os.fork(); os.fork(); time.sleep(999)"
UNSAMPLED = """
from pilot.cli.main import main
from pilot.worker.usage import gpu_watch, meters
meters.Meters.tick = meters.Meters.report = gpu_watch.GpuWatch.tick = lambda *_: None
main()
"""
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


def measure(shape, is_sampled):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pq = Pq(folder)
        try:
            pq.start()
            pq.env |= stand_in_driver(folder / "driver")
            options = ("--cpus", TASKS, "--gpus", 2, "--mem", "16G")
            program = ("pq",) if is_sampled else (sys.executable, "-c", UNSAMPLED)
            pq.spawn_program(*program, "worker", "start", *options)
            (worker,) = until(lambda: pq.json("worker", "list"))
            if shape:
                job = pq.submit("--array", f"1-{TASKS}", *shape)
                until(lambda: pq.json("jobs", job)[0]["tasks"]["running"] == TASKS)
                time.sleep(SECONDS)  # the first counts of shared memory are the dearest
                assert all(bool(t["use"]["mem"]) == is_sampled for t in pq.json("tasks", job))
            return load([worker["pid"], pq.json("server", "status")["pid"]])
        finally:
            pq.close()


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        for name, shape in SHAPES.items():
            on, off = pool.map(partial(measure, shape), (True, False))
            for index, process in enumerate(("worker", "server")):
                print(f"{name}: {process} {on[index]:.2%}, and {off[index]:.2%} without samples")
