"""pq as installed, with its defaults: a server, and workers started by hand."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import common as c
import spans
from slow_files import slow_environment

from pilot import Client

PQ = os.path.join(os.path.dirname(sys.executable), "pq")
QUIET = {"stdout": "none", "stderr": "none"}


def pq(*arguments):
    return subprocess.run([PQ, *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def server(slots=0, workers=1, environment=None):
    os.environ.update(PQ_DIR=os.path.abspath("pq"), PQ_HOST="127.0.0.1")
    os.mkdir("pq")
    with open("pq/queues.yaml", "w") as file:
        file.write("queues: {}")
    command = [PQ, "worker", "start", "--cpus", str(slots // workers)]
    with Client() as client:
        started = [
            subprocess.Popen(
                command, stderr=subprocess.DEVNULL, env=os.environ | (environment or {})
            )
            for _ in range(slots and workers)
        ]
        try:
            while len(client.workers()) < len(started):
                time.sleep(0.05)
            if slots:
                finish(client.submit(c.TRUE, array=range(slots), **QUIET))
            yield client
        finally:
            pq("server", "stop", "--force")
            for worker in started:
                worker.wait()


def server_pid():
    return int(pq("server", "status").partition("(pid ")[2].partition(")")[0])


def finish(job):
    assert job.wait() == "finished"


def commands(options=QUIET):
    with server(c.SLOTS) as client:
        seconds = c.timed(lambda: finish(client.submit(c.TRUE, array=range(c.TASKS), **options)))
    return c.TASKS / seconds


def packed_rate(command, delay):
    os.chdir(tempfile.mkdtemp(dir="."))
    with server(c.SLEEP_SLOTS, 1, slow_environment(os.getcwd(), delay, os.getcwd())) as client:
        return c.PACKED / c.timed(lambda: finish(client.submit(command, array=range(c.PACKED))))


def slow_files():
    """Tasks with packed output, on a file system that takes 20 ms a lookup and on a quick one."""
    return {
        "quick_files": packed_rate(c.TRUE, 0),
        "slow_files": packed_rate(c.TRUE, 20),
        "quick_printing": packed_rate(c.ECHO, 0),
        "slow_printing": packed_rate(c.ECHO, 20),
    }


def nothing():
    return None


def functions():
    with server(c.FUNCTION_SLOTS) as client, client.executor() as pool:

        def call(count):
            for future in [pool.submit(nothing) for _ in range(count)]:
                future.result()

        call(20)
        return c.CALLS / c.timed(lambda: call(c.CALLS))


def chain():
    with server(c.SLOTS) as client:
        links = [{"command": c.TRUE}]
        for _ in range(c.LINKS - 1):
            links.append({"command": c.TRUE, "after": [links[-1]]})
        return c.timed(lambda: finish(client.submit_many(links, **QUIET)[-1])) / c.LINKS * 1000


def single():
    with server(c.SLOTS) as client:
        return c.single_ms(lambda: finish(client.submit(c.TRUE, **QUIET)))


def sleeps():
    with server(c.SLEEP_SLOTS) as client:
        seconds = c.timed(lambda: finish(client.submit(c.SLEEP, array=range(c.SLEEPS), **QUIET)))
    return c.sleep_efficiency(seconds)


def sleep_each(client, lengths):
    finish(client.submit(spans.timed_sleep("{entry}"), each_line=lengths, **QUIET))


def uneven():
    with server(spans.UNEVEN_SLOTS, workers=2) as client:
        return spans.uneven(partial(sleep_each, client))


def big_node():
    with server(spans.NODE_SLOTS) as client:
        seconds = c.timed(lambda: finish(client.submit(c.TRUE, array=range(c.TASKS), **QUIET)))
        return {"launches": c.TASKS / seconds} | spans.big_node(partial(sleep_each, client))


def three_arrays(are_joined):
    os.chdir(tempfile.mkdtemp(dir="."))
    with server(c.SLOTS) as client:
        arrays = [{"command": c.TRUE}]
        for _ in range(2):
            arrays.append({"command": c.TRUE, "after_each": arrays[-1] if are_joined else None})

        def run():
            for job in client.submit_many(arrays, array=range(c.TASKS), **QUIET):
                finish(job)

        return len(arrays) * c.TASKS / c.timed(run)


def stages():
    return {"plain_arrays": three_arrays(False), "stages": three_arrays(True)}


def array():
    with server() as client:
        seconds = c.timed(lambda: client.submit(c.TRUE, array=range(c.ARRAY), **QUIET))
        return {"array": seconds, "array_memory": c.peak_mb(server_pid())}


def jobs():
    with server() as client:
        return c.timed(lambda: client.submit_many([{"command": c.TRUE} for _ in range(c.JOBS)]))


def process():
    imports = [sys.executable, "-c", "import click, zmq, msgpack"]
    with server():
        pairs = [
            (c.timed(lambda: pq("submit", *c.TRUE)), c.timed(lambda: subprocess.run(imports)))
            for _ in range(20)
        ]
    ours, floor = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    return {"process": ours, "imports": floor}


if __name__ == "__main__":
    every = (commands, functions, chain, single, sleeps, uneven, array, jobs, process, slow_files)
    every += (big_node, stages)
    c.drive({each.__name__: each for each in every} | {"captured": lambda: commands({})})
