"""HyperQueue through its Python wheel, whose embedded server keeps no journal.

Server, worker and client are three processes: the worker forks for each task, so sharing one with
the client's objects would slow it. The wheel's own wait polls once a second, so this polls instead.
"""

import contextlib
import os
import subprocess
import sys
import time

import common as c
import hyperqueue

# Loads the extension alone, to keep the forking process small. The wheel cannot start only a
# worker, so this starts a cluster and points its folder at the real server's.
_HOST = """
import importlib.util as util, os, sys
library, own, real, slots = sys.argv[1:]
spec = util.spec_from_file_location("hyperqueue", library)
module = util.module_from_spec(spec)
spec.loader.exec_module(module)
cluster = module.cluster_start(own)
if real:
    os.unlink(own + "/hq-current")
    os.symlink(os.path.realpath(real + "/hq-current"), own + "/hq-current")
    cluster.add_worker(int(slots))
print("READY", flush=True)
sys.stdin.read()
os._exit(0)
"""


class _Pending(Exception):
    pass


class Cluster:
    def __init__(self, stack, slots):
        self._stack = stack
        self.server = self._start("server")
        self.client = hyperqueue.Client(os.path.abspath("server"))
        if slots:
            self._start("worker", os.path.abspath("server"), slots)
            self.run(self.build(c.TRUE, slots))

    def build(self, command, count, chained=False):
        job, before = hyperqueue.Job(), ()
        for _ in range(count):
            task = job.program(command, deps=before, stdout=None, stderr=None)
            before = [task] if chained else ()
        return job._build(self.client)

    def run(self, built, poll=0.01):
        def look_once(jobs):
            if not all(job["completed"] for job in jobs.values()):
                raise _Pending

        job = self.client.connection.submit_job(built)
        while True:
            try:
                assert not self.client.connection.wait_for_jobs([job], look_once)
                return
            except _Pending:
                time.sleep(poll)

    def _start(self, folder, real="", slots=0):
        library = os.path.join(os.path.dirname(hyperqueue.__file__), "hyperqueue.abi3.so")
        os.mkdir(folder)
        process = subprocess.Popen(
            [sys.executable, "-S", "-c", _HOST, library, os.path.abspath(folder), real, str(slots)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        assert "READY\n" in process.stdout
        return process


def seconds_for(slots, command, count, chained=False):
    """Building the job's Python objects is not timed."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, slots)
        built = cluster.build(command, count, chained)
        return c.timed(lambda: cluster.run(built))


def single():
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, c.SLOTS)
        built = [cluster.build(c.TRUE, 1) for _ in range(c.SINGLES)]
        return c.single_ms(lambda: cluster.run(built.pop(), poll=0.0001))


def submit(count):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, 0)
        send = cluster.client.connection.submit_job
        seconds = c.timed(lambda: send(cluster.build(c.TRUE, count)))
        return {"array": seconds, "array_memory": c.peak_mb(cluster.server.pid)}


if __name__ == "__main__":
    c.drive(
        {
            "commands": lambda: c.TASKS / seconds_for(c.SLOTS, c.TRUE, c.TASKS),
            "chain": lambda: seconds_for(c.SLOTS, c.TRUE, c.LINKS, True) / c.LINKS * 1000,
            "single": single,
            "sleeps": lambda: c.sleep_efficiency(seconds_for(c.SLEEP_SLOTS, c.SLEEP, c.SLEEPS)),
            "array": lambda: submit(c.ARRAY),
            "jobs": lambda: submit(c.JOBS)["array"],
        }
    )
