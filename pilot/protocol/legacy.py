"""All that is done for the workers, clients, drivers and servers of release 0.1.0.

That release differs from all later ones in three ways:
- It rejects a record that has more fields than it knows.
- Its peers say neither what they can do nor which store they belong to.
- Its processes import some of pq's modules late, and after an upgrade they get this release's.
  So this module also runs inside them, where it may use only names that 0.1.0 had.

Two modules exist only because it imports their paths: `pilot/worker/calls/pool.py` and
`pilot/integrations/_pools.py`. Its workers also run `pilot/worker/bin/*`, `pilot/worker/agent.py`
and `pilot/worker/calls/runner.py` by path, so those keep their paths and their arguments.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pilot.protocol import rpc

if TYPE_CHECKING:  # every command imports this module, and few need the messages
    from autoalloc.allocation import Allocation
    from pilot.protocol import messages as m

VERSION = "0.1.0"

# How many fields each record had.
FIELD_COUNTS = {
    **{"Request": 13, "Offer": 7, "Interpreter": 3, "Template": 19, "JobSpec": 9},
    **{"Progress": 8, "CallResult": 5, "Access": 7, "FileOperation": 6},
    **{"Profile": 16, "Ended": 12, "Hello": 4, "Leaving": 1, "Goodbye": 1, "Farewell": 3},
    **{"Welcome": 4, "Define": 3, "Node": 5, "Run": 16, "Kill": 1, "Revoke": 1},
    **{"Acknowledge": 1, "Stop": 1, "Resync": 0},
}

# Its workers ignore a `Welcome` with an epoch below one that they have seen, but never this one.
HIGHEST_EPOCH = 2**62

_MOST_IGNORED_WELCOMES = 3
_RETURN_AFTER = 1.0  # seconds; the server of 0.1.0 sends a returned call again at once


def narrowed(value: Any) -> Any:
    """`value`, with each record in it cut down to the fields that 0.1.0 knows."""
    if isinstance(value, tuple | list):
        return [narrowed(item) for item in value[: FIELD_COUNTS.get(type(value).__name__)]]
    if isinstance(value, dict):
        return {key: narrowed(item) for key, item in value.items()}
    return value


def is_of_another_store(profile: m.Profile, session: int) -> bool:
    """For a worker that the store has never seen: a later session means an earlier server.

    A worker of an allocation needs no guess, since its token names the store.
    """
    return profile.version == VERSION and not profile.allocation and session > 1


def has_seen_a_later_server(profile: m.Profile, ignored_welcomes: int) -> bool:
    """Such a worker answers each `Welcome` with another `Hello` on the same connection."""
    return profile.version == VERSION and ignored_welcomes >= _MOST_IGNORED_WELCOMES


def has_loaded_calls(ended: m.Ended) -> bool:
    """Whether this report of a function call shows that the worker can run more of them.

    A worker imports the code for calls at its first one. If that was before the upgrade, it has
    its own; otherwise it has a `ReturningPool`, whose calls never exit.
    """
    return ended.reason == "exit"


def has_its_own_code(profile: m.Profile, allocation: Allocation) -> bool:
    """Whether a new worker of 0.1.0 comes from another installation, which is not upgraded.

    Such a worker can import the code for function calls as it always could.
    """
    queue = allocation.queue
    is_elsewhere = bool(queue.pq_command or queue.submit_host or queue.backend == "ssh")
    return profile.version == VERSION and is_elsewhere and not allocation.adopted


def as_api(server: Any) -> rpc.Api:
    """A driver's `Job.logs` passes the untyped function behind the API."""
    return rpc.api(server) if callable(server) else server


class ReturningPool:
    """Takes the place of the code for function calls in a worker that had not imported it yet.

    The old server may send it a call between the upgrade and its own restart. The call is
    handed back, and the worker's other tasks live on.
    """

    def __init__(self, _site: object, report: Callable[[m.Ended], None]) -> None:
        self._report = report
        self._due: dict[int, float] = {}  # by run

    def start(self, run: m.Run, _template: object) -> None:
        self._due[run.id] = time.monotonic() + _RETURN_AFTER

    def end(self, run: int) -> None:
        from pilot.protocol import messages

        if self._due.pop(run, None) is not None:
            self._report(messages.Ended(run, messages.RETURNED))

    def tick(self, now: float) -> None:
        for run in [run for run, due in self._due.items() if now >= due]:
            self.end(run)

    def _nothing(self, *_: object) -> None:
        """There is no process to signal, to dismiss or to close."""

    signal = make_room = close = _nothing
