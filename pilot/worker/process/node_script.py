"""The node script that started this worker, and that starts another if it is killed."""

import contextlib
import errno
import hashlib
import socket
import time
from typing import NamedTuple

from pilot.worker.process.watchdog import pause
from pilot.worker.wrappers.calling import agent_name

VARIABLE = "PQ_NODE_SCRIPT"  # `autoalloc.backends.script` sets it
_LONGEST_START = 3600.0  # more means that a container has an uptime of its own


class NodeScript(NamedTuple):
    id: str
    starts: int  # how many workers it has started, this one included
    deadline: float | None  # on the monotonic clock

    @property
    def mark_prefix(self) -> int:
        return self._mark_prefix(self.starts)

    @property
    def earlier_mark_prefixes(self) -> set[int]:
        return set(map(self._mark_prefix, range(1, self.starts)))

    @property
    def scratch_name(self) -> str:
        return self._digest("scratch").hex()[:12]

    def await_predecessors(self, patience: float) -> bool:
        """Waits for a worker that lost its watchdog to end its tasks. Whether all have gone."""
        until = time.monotonic() + patience
        for prefix in self.earlier_mark_prefixes:
            while _is_listening(agent_name(prefix)):
                if time.monotonic() > until:
                    return False
                pause(0.05)
        return True

    def _mark_prefix(self, start: int) -> int:
        return int.from_bytes(self._digest(str(start))[:4], "big") >> 2 | 1

    def _digest(self, purpose: str) -> bytes:
        return hashlib.sha256(f"{self.id} {purpose}".encode()).digest()


def read_node_script(text: str) -> NodeScript | None:
    """`text` has the id, the count, the uptime and the time left then, in hundredths of seconds."""
    try:
        script, starts, then, *left = text.split()
        deadline = None
        if left:
            deadline = time.monotonic() + int(left[0]) / 100 - _seconds_since(int(then) / 100)
        return NodeScript(script, int(starts), deadline)
    except ValueError:
        return None


def _seconds_since(uptime: float) -> float:
    with contextlib.suppress(OSError), open("/proc/uptime") as file:
        passed = float(file.read().split()[0]) - uptime
        if 0 <= passed <= _LONGEST_START:
            return passed
    return 0.0


def _is_listening(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(f"\0{name}") != errno.ECONNREFUSED
