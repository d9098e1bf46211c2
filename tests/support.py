"""Drives the installed `pq` command as a user would."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pilot.client.channel import Channel
from pilot.model.errors import PilotError
from pilot.protocol.claims import standing_claim
from pilot.protocol.folder import Folder

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parent.parent


def until(condition, timeout=60, what=None):
    """The first true value of `condition()`. The time-out only keeps a fault from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.1)
    return value


def has_ended(pid):
    """Also if it is a zombie whose threads have all gone, as without an init that reaps."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Pq:
    """One `$PQ_DIR` and one working folder, on loopback or on the hosts of a lab.

    In a lab, everything runs as its ordinary account, and `root` must lie in `lab.folder`.
    """

    def __init__(self, root, lab=None):
        self.lab = lab
        self._root = root
        self.dir = root / "pq"
        self.cwd = root / "work"
        self.cwd.mkdir(parents=True)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PQ_", "SLURM_", "PBS_"))
        }
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile all of pq
        self.env = inherited | {"PQ_DIR": str(self.dir), "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.env = lab.for_user(self.env) if lab else self.env | {"PQ_HOST": "127.0.0.1"}
        self._children = []

    def __call__(self, *args, **options):
        """Runs `pq ARGS`."""
        return self.run_program("pq", *args, **options)

    def run_program(self, *argv, code=0, host="login", env=None, timeout=120, **options):
        """Runs a command where pq would run, and checks its exit code unless `code` is None."""
        done = subprocess.run(
            self.command(*argv, host=host),
            **{"cwd": self.cwd, "capture_output": True, "text": True} | options,
            env=self.env | (env or {}),
            timeout=timeout,
        )
        assert code is None or done.returncode == code, (argv, done.stdout, done.stderr)
        return done

    def command(self, *argv, host="login"):
        if not self.lab:
            return [*map(str, argv)]
        self.lab.hand_over(self._root)
        return [*self.lab.prefix(host), *map(str, argv)]

    def spawn(self, *args, **options):
        """Starts `pq ARGS` in the background; it is ended with the test."""
        return self.spawn_program("pq", *args, **options)

    def spawn_program(self, *argv, host="login", env=None, **options):
        child = subprocess.Popen(
            self.command(*argv, host=host),
            **{"cwd": self.cwd, "text": True} | options,
            env=self.env | (env or {}),
        )
        self._children.append(child)
        return child

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def _direct(self):
        """A way to the server from this process, if that is as good as the `pq` command.

        A command costs 0.1 s of CPU, so the chores that most tests share do without one.
        """
        is_here = not self.lab and self.env["PQ_DIR"] == str(self.dir)
        is_this_release = shutil.which("pq", path=self.env["PATH"]) == str(BIN / "pq")
        return Channel(Folder(self.dir)) if is_here and is_this_release else None

    def submit(self, *args, **options):
        return int(self("submit", *args, **options).stdout)

    def start(self, queue_file="queues: {}"):
        self.write_queues(queue_file)
        self("server", "start")

    def kill_server(self):
        pid = self.json("server", "status")["pid"]
        os.kill(pid, signal.SIGKILL)
        until(lambda: has_ended(pid), what="the server's end")

    def write_queues(self, text):
        self.dir.mkdir(mode=0o700, exist_ok=True)
        (self.dir / "queues.yaml").write_text(text)

    def worker(self, *args, **options):
        """Starts a worker by hand, and waits until it has registered."""
        before = self._count_workers()
        child = self.spawn("worker", "start", *args, **options)
        until(lambda: self._count_workers() > before, what="a new worker")
        return child

    def _count_workers(self):
        if not (channel := self._direct()):
            return len(self.json("worker", "list", "--all"))
        with channel:
            return len(channel.api.workers(True))

    def task(self, job):
        (task,) = self.json("tasks", job)
        return task

    def until_state(self, job, state):
        until(lambda: self.json("jobs", job)[0]["state"] == state, what=f"job {job} {state}")

    def allocations(self):
        queues = self.json("alloc", "list", "--all")
        return [allocation for queue in queues for allocation in queue["allocations"]]

    def cancel_all(self):
        with Channel(Folder(self.dir)) as channel:
            channel.api.cancel([("all", None)])

    def close(self):
        self._stop_server()
        self.end_children()

    def _stop_server(self):
        if not (channel := self._direct()):
            self("server", "stop", "--force", code=None)
            return
        with contextlib.suppress(PilotError):  # as when none runs
            with channel:
                channel.connect()
                claim = standing_claim(channel.folder)
                channel.api.stop(True)
            until(lambda: not claim or standing_claim(channel.folder) != claim, 120, "its end")

    def end_children(self):
        for child in self._children:
            child.terminate()
        for child in self._children:
            try:
                child.communicate(timeout=20)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
