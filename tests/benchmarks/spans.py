"""How busy slots are, by the clocks of the tasks themselves. A process's start counts as idle."""

import os
import subprocess
from pathlib import Path

# The long ones come near the end, so that all that is left gets prefetched behind them.
UNEVEN, UNEVEN_SLOTS = ["2" if n in (380, 385, 390) else "0.005" for n in range(400)], 4
NODE_SLOTS, NODE_LENGTHS = 256, (0.05, 0.1, 0.2, 0.5, 1, 2)

_NODE_SECONDS, _LEAST_ROUNDS = 3, 4


def timed_sleep(seconds):
    """The command of a task. It is built in the current folder."""
    if not os.path.exists("timed_sleep"):
        source = Path(__file__).with_name("timed_sleep.c")
        subprocess.run(["gcc", "-O", "-o", "timed_sleep", source], check=True)
    return [os.path.abspath("timed_sleep"), seconds, os.path.abspath("spans")]


def busy_percent(slots, tasks, from_start=0):
    """From that start, counted from 0, until the last one."""
    with open("spans") as file:
        spans = sorted(tuple(map(float, line.split())) for line in file)
    os.unlink("spans")
    assert len(spans) == tasks
    first, last = spans[from_start][0], spans[-1][0]
    busy = sum(max(min(end, last) - max(start, first), 0) for start, end in spans)
    return 100 * busy / slots / (last - first)


def uneven(run):
    """`run` takes a list of lengths, and runs a task for each."""
    run(UNEVEN)
    return 100 - busy_percent(UNEVEN_SLOTS, len(UNEVEN))


def big_node(run):
    """For each length, from when the node could first be full."""
    found = {}
    for length in NODE_LENGTHS:
        tasks = NODE_SLOTS * max(round(_NODE_SECONDS / length), _LEAST_ROUNDS)
        run([str(length)] * tasks)
        found[f"busy {length}"] = busy_percent(NODE_SLOTS, tasks, from_start=NODE_SLOTS - 1)
    return found
