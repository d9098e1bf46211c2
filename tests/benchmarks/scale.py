"""The real server under many workers, tasks and requests. The workers are `pretenders.py`."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time

import common as c
import psutil
from with_pq import PQ, QUIET, finish, pq, server_pid

from pilot import Client
from pilot.client.channel import Channel
from pilot.protocol.folder import Folder

_PRETENDERS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "pretenders.py")
_MEASURED = 100_000  # tasks
_MANY = 10_000  # workers
_PER_PROCESS = 2500  # of pretenders, each of which takes two descriptors
_WIDE_SHARE = 50  # one task in so many takes two nodes
_SUBMIT = f"import pilot; pilot.Client().submit_many([{c.TRUE}] * {c.JOBS})"
_BULK = {
    "submit": [sys.executable, "-c", _SUBMIT],
    "modify": [PQ, "modify", "all", "--priority", "1"],
    **{name: [PQ, name, "all"] for name in ("cancel", "retry", "forget")},
}


class Site:
    def __init__(self, stack, workers):
        os.environ.update(PQ_DIR=os.path.abspath("pq"), PQ_HOST="127.0.0.1")
        os.mkdir("pq")
        with open("pq/queues.yaml", "w") as file:
            file.write("queues: {}")
        self.client = stack.enter_context(Client())
        self.channel = stack.enter_context(Channel(Folder()))
        self.server = psutil.Process(server_pid())
        stack.callback(lambda: self.server.send_signal(signal.SIGKILL))
        self.pretenders = []
        for first in range(0, workers, _PER_PROCESS):
            numbers = str(first), str(min(first + _PER_PROCESS, workers))
            command = [sys.executable, _PRETENDERS, *numbers]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.pretenders.append(stack.enter_context(process))
            assert process.stdout.readline() == b"ready\n"

    def submit(self, tasks, requests=1):
        """Evenly over so many distinct requests, with 2-node tasks mixed in."""
        jobs = [
            {"command": c.TRUE, "array": range(tasks // requests), "mem": f"{n + 1}M"}
            for n in range(requests)
        ]
        wide = {"command": c.TRUE, "array": range(tasks // _WIDE_SHARE), "nodes": 2, "cpus": 1}
        return self.client.submit_many([wide, *jobs], **QUIET)

    def mark(self):
        """Tasks finished, the server's CPU seconds, and the time."""
        finished = self.channel.call("status")["tasks"]["finished"]
        return finished, sum(self.server.cpu_times()[:2]), time.perf_counter()

    def cost_since(self, mark):
        tasks, cpu, seconds = (b - a for a, b in zip(mark, self.mark(), strict=True))
        return {"us": cpu / tasks * 1e6, "rate": tasks / seconds}


def per_task(workers=100, waiting=_MEASURED, requests=1):
    with contextlib.ExitStack() as stack:
        site = Site(stack, workers)
        mark = site.mark()
        if waiting > _MEASURED:
            # As many 2-node tasks among those measured as in the other cases.
            jobs = site.submit(_MEASURED, requests)
            site.client.submit(c.TRUE, array=range(waiting), mem="1M", **QUIET)
            list(map(finish, jobs))
        for _ in range(_MEASURED // waiting):
            list(site.client.as_completed(site.submit(waiting, requests)))
        return site.cost_since(mark)


def status_ms():
    return statistics.median(c.timed(lambda: pq("status")) for _ in range(9)) * 1000


def crowd(workers):
    with contextlib.ExitStack() as stack:
        site = Site(stack, workers)
        time.sleep(2)
        before = sum(site.server.cpu_times()[:2])
        time.sleep(20)
        share = (sum(site.server.cpu_times()[:2]) - before) / 20 * 100
        idle = status_ms()
        site.client.submit(c.TRUE, array=range(10 * c.ARRAY), **QUIET)
        site.client.submit(c.TRUE, array=range(c.ARRAY), nodes=2, cpus=1, **QUIET)
        time.sleep(2)
        return {"idle": share, "status": idle, "busy": status_ms()}


def longest_wait(channel, process):
    longest = 0.0
    while process.poll() is None:
        longest = max(longest, c.timed(lambda: channel.call("ping")))
        time.sleep(0.1)
    return longest


def bulk():
    """For how long each edit of very many jobs keeps a second client waiting."""
    with contextlib.ExitStack() as stack:
        site, waits = Site(stack, 0), {}
        for name, command in _BULK.items():
            if name == "forget":  # which takes only ended jobs
                pq("cancel", "all")
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                waits[f"bulk {name}"] = longest_wait(site.channel, process)
            assert process.returncode == 0
        assert not site.client.jobs()
        return waits


def history(tasks):
    with contextlib.ExitStack() as stack:
        site = Site(stack, 10)
        for _ in range(tasks // _MEASURED):  # arrays of 100, so that jobs pile up too
            jobs = [{"command": c.TRUE, "array": range(100)} for _ in range(_MEASURED // 100)]
            list(site.client.as_completed(site.client.submit_many(jobs, **QUIET)))
        memory = site.server.memory_info().rss / 2**20
        site.pretenders[0].kill()
        seconds = statistics.median(c.timed(lambda: pq("server", "restart")) for _ in range(3))
        site.server = psutil.Process(server_pid())
        return {"mb": memory, "restart": seconds}


if __name__ == "__main__":
    c.drive(
        {
            "workers=10": lambda: per_task(workers=10),
            "workers=10000": lambda: per_task(workers=_MANY),
            "waiting=1000": lambda: per_task(workers=10, waiting=1000),
            "waiting=1000000": lambda: per_task(workers=10, waiting=c.ARRAY),
            "requests=1": lambda: per_task(),
            "requests=1000": lambda: per_task(requests=1000),
            "crowd=2000": lambda: crowd(2000),
            "crowd=10000": lambda: crowd(_MANY),
            "bulk": bulk,
            "ended=100000": lambda: history(100_000),
            "ended=1000000": lambda: history(1_000_000),
        }
    )
