"""Runs a backend without a server. In the worker's place is a probe that records what it got."""

import asyncio
import json
import sys
from pathlib import Path

from autoalloc.backends.base import Home, Order
from autoalloc.queue import Queue
from tests.support import until

HOSTILE = "a'b\"c $(touch RAN) `touch RAN`;touch RAN {x} %j *"

_PROBE = """
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
seen = {"host": os.uname().nodename, "argv": sys.argv[2:], "env": dict(os.environ)}
path = f"{sys.argv[1]}/{os.getpid()}"
with open(path, "w") as file:
    json.dump(seen, file)
os.rename(path, f"{path}.json")
if "PROBE_STAYS" in os.environ:
    signal.sigwait([signal.SIGTERM])
sys.exit(int(os.environ.get("PROBE_EXIT", 0)))
"""


class Site:
    """A backend with blocking calls. `open_backend` makes it from a `Home`."""

    def __init__(self, root, open_backend):
        self.seen = root / "seen"
        self.seen.mkdir()
        self.hostile = HOSTILE.replace("RAN", str(root / "ran"))
        command = (sys.executable, "-c", _PROBE, str(self.seen))
        self.home = Home(root / HOSTILE, command, ("127.0.0.1", 1), lambda *_: "")
        self.backend = open_backend(self.home)
        self._ran = [root / "ran", Path.home() / "RAN"]
        self._count = 0

    def order(self, backend, size=1, **keys):
        self._count += 1
        queue = Queue(self.hostile, backend, nodes=(size,), **keys)
        return Order(queue, self._count, f"pq-test-{self._count}", size)

    def __getattr__(self, name):
        return lambda *arguments: asyncio.run(getattr(self.backend, name)(*arguments))

    def ended(self, order):
        def listed():
            return [each for each in self.list([order]) if each.state == "ended"]

        return until(listed, what="the allocation's end")[0]

    def probes(self, count):
        until(lambda: len(list(self.seen.glob("*.json"))) >= count, what=f"{count} probes")
        return [json.loads(path.read_text()) for path in self.seen.glob("*.json")]

    def ran_hostile_text(self):
        return any(path.exists() for path in self._ran)


def option(probe, name):
    return probe["argv"][probe["argv"].index(name) + 1]
