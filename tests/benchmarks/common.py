"""What every driver shares. A driver is a process that takes one measure and prints it as JSON."""

import json
import os
import statistics
import sys
import tempfile
import time

TRUE, SLEEP = ["/bin/true"], ["/bin/sleep", "0.1"]
ECHO = ["/bin/echo", "a line"]
SLOTS, FUNCTION_SLOTS, SLEEP_SLOTS = 16, 2, 64
TASKS, CALLS, LINKS, SINGLES, SLEEPS = 10_000, 10_000, 200, 40, 1920
ARRAY, JOBS, PACKED = 1_000_000, 100_000, 2000


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def single_ms(run_one):
    """The median for one task at a time, each on a worker that has been idle."""
    times = []
    for _ in range(SINGLES):
        time.sleep(0.05)
        times.append(timed(run_one))
    return statistics.median(times) * 1000


def sleep_efficiency(seconds):
    return 100 * SLEEPS / SLEEP_SLOTS * 0.1 / seconds


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024


def drive(measures):
    """Takes the measure that the command line names, in a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        os.chdir(folder)
        print(json.dumps(measures[sys.argv[1]]()), flush=True)
    os._exit(0)  # some peers take long to free their objects
