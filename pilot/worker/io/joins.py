"""Matches the connections of first nodes with the runs for which this worker is another node."""

from collections.abc import Callable
from typing import NamedTuple

from pilot.worker.io.event_loop import Timers
from pilot.worker.io.peer_messages import Dismiss, Done, FromOtherNode, Join, Message

_FORGET_AFTER = 3600.0  # a join whose run never came


class _Expected(NamedTuple):
    on_join: Callable[[bytes], object]
    on_message: Callable[[Message], object]


class _EarlyJoin(NamedTuple):
    peer: bytes
    time: float


class Joins:
    """A run comes from the server and its `Join` from the first node, in either order."""

    def __init__(self, clock: Timers, send: Callable[[bytes, FromOtherNode], bool]) -> None:
        """`send` sends a message to a peer, and returns False if its connection is gone."""
        self._clock = clock
        self.send = send
        self._expected: dict[int, _Expected] = {}  # by run
        self._early: dict[int, _EarlyJoin] = {}  # by run
        self._runs: dict[bytes, int] = {}  # by peer

    def __contains__(self, run: int) -> bool:
        """Whether the run is expected or has a connection."""
        return run in self._expected or run in self._runs.values()

    def expect(
        self, run: int, on_join: Callable[[bytes], object], on_message: Callable[[Message], object]
    ) -> None:
        """`on_join` gets the first node's peer, possibly at once. `on_message` gets the rest."""
        self._expected[run] = _Expected(on_join, on_message)
        if early := self._early.pop(run, None):
            self._join(early.peer, run)

    def forget(self, run: int, peer: bytes | None) -> None:
        del self._expected[run]
        if peer is not None:
            del self._runs[peer]

    def received(self, peer: bytes, message: Message) -> None:
        if isinstance(message, Join):
            self._join(peer, message.run)
        elif peer in self._runs:
            self._expected[self._runs[peer]].on_message(message)
        elif isinstance(message, Dismiss):  # the run has not come yet, or has ended already
            self._early = {run: early for run, early in self._early.items() if early.peer != peer}
            self.send(peer, Done(cpu_time=0.0, peak_mem=0))

    def _join(self, peer: bytes, run: int) -> None:
        if expected := self._expected.get(run):
            self._runs[peer] = run
            expected.on_join(peer)
            return
        now = self._clock.now()
        self._early = {
            other: early for other, early in self._early.items() if now - early.time < _FORGET_AFTER
        }
        self._early[run] = _EarlyJoin(peer, now)
