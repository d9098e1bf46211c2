"""Measures `pq top` on 10,000 jobs and an array of a million: `python -m tests.cli.top_speed`."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from pilot import Client
from tests.cli.emulator import DOWN, END, ENTER, ESCAPE, HOME, PAGE_DOWN, Top
from tests.cli.helpers import counts, until_counts
from tests.support import Pq, until

ENDED_TASKS, WATCHED_SECONDS = 20_000, 10
ARRAY = f"[ $PQ_TASK_ID -le {ENDED_TASKS} ] || exec sleep 3600; [ $((PQ_TASK_ID % 100)) != 0 ]"


def fill(pq):
    """Half of the jobs have ended, and so are on disk alone."""
    pq.start()
    pq.worker("--cpus", 8, stderr=subprocess.DEVNULL)
    with Client(dir=pq.dir) as client:
        client.submit_many(
            [{"command": ["true"], "name": f"sim-{n}", "hold": True} for n in range(1, 10_001)]
        )
    pq("cancel", "1-5000")
    array = pq.submit("--array", "1-1000000", "sh", "-c", ARRAY)
    until(lambda: counts(pq, array)["failed"] == ENDED_TASKS // 100, timeout=900)
    until_counts(pq, array, running=8)


def timed(top, keys, pattern):
    began = time.perf_counter()
    top.press(keys, pattern)
    return (time.perf_counter() - began) * 1000


def tell(what, milliseconds):
    print(
        f"{what:42} median {statistics.median(milliseconds):4.0f} ms, most {max(milliseconds):4.0f}"
    )


def tell_load(what, **processes):
    def used():
        return [sum(process.cpu_times()[:2]) for process in processes.values()]

    before = used()
    time.sleep(WATCHED_SECONDS)
    shares = (
        f"{name} {(b - a) / WATCHED_SECONDS:.1%}"
        for name, a, b in zip(processes, before, used(), strict=True)
    )
    print(f"{what:42} of a core: {', '.join(shares)}")


def measure(pq):
    processes = {"server": psutil.Process(pq.json("server", "status")["pid"])}
    tell_load("Without pq top", **processes)
    top = Top(pq, columns=120, lines=40)
    tell("First screen", [timed(top, "", "q quits")])
    processes["top"] = psutil.Process(top.process.pid)
    tell_load("Status", **processes)
    top.press("2", "All jobs(?s:.*)^>10001 ")
    tell("Jobs: Down", [timed(top, DOWN, f"^> *{10_000 - n} ") for n in range(100)])
    tell("Jobs: PgDn", [timed(top, PAGE_DOWN, f"^> *{9901 - 36 * n} ") for n in range(1, 51)])
    tell(
        "Jobs: End, Home", [timed(top, *each) for each in [(END, "^> +1 "), (HOME, "^>10001")] * 10]
    )
    tell_load("Jobs", **processes)
    tell("Jobs: filter with one match", [timed(top, f"/sim-4321{ENTER}", "^> *4321 ")])
    tell_load("Jobs: that filter", **processes)
    top.press(ESCAPE, "^>10001 ")
    top.press(ENTER, r"^>10001\.1 ")
    tell("Tasks: PgDn", [timed(top, PAGE_DOWN, rf"^>10001\.{1 + 35 * n} ") for n in range(1, 51)])
    ends = [(END, r"^>10001\.1000000 "), (HOME, r"^>10001\.1 ")]
    tell("Tasks: End, Home", [timed(top, *each) for each in ends * 10])
    tell_load("Tasks", **processes)
    for word, first in ("running", ENDED_TASKS + 1), ("failed", 100), ("999999", 999_999):
        tell(
            f"Tasks: filter {word}",
            [timed(top, f"/\x15{word}{ENTER}", rf"Filter {word}(?s:.*)^>10001\.{first} ")],
        )
        tell_load("Tasks: that filter", **processes)
    top.finish("q")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        driver = Pq(Path(folder))
        try:
            fill(driver)
            measure(driver)
        finally:
            driver.close()
