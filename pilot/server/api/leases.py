"""Which leases live programs hold, and the removal of values that nothing refers to.

A lease lasts as long as the connection that last asked for it. Nothing of it is stored: programs
ask a new server again, and until they have had the time, it gives up no job and no folder.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pilot.protocol import wire
from pilot.protocol.rpc import PROBE
from pilot.server.api.subscriptions import Sent
from pilot.server.state import State

_RECONNECT = 5.0  # seconds for a program whose connection has broken to be back
_SWEEP_INTERVAL = 600.0
_PROBE = wire.encode(wire.PUSH, PROBE, None)  # only a send shows that a connection is gone


class RemoveValues(NamedTuple):
    """An effect: remove the folders of these leases."""

    leases: tuple[str, ...]


@dataclass(slots=True)
class _Program:
    seen: float
    leases: set[str] = field(default_factory=set)


class Leases:
    def __init__(
        self, send: Callable[[Sent], object], with_folders: Callable[[], Iterable[str]]
    ) -> None:
        self._send = send
        self._with_folders = with_folders
        self._programs: dict[bytes, _Program] = {}  # by peer
        self._holders: dict[str, _Program] = {}  # by lease
        self._unheld_since: dict[str, float] = {}  # of open jobs, and of folders without a job
        self._ended: set[str] = set()  # whose folders may have to go
        self._removing = 0
        self._next_sweep = 0.0

    def take(self, peer: bytes, leases: Iterable[str], now: float) -> None:
        program = self._programs.setdefault(peer, _Program(now))
        for lease in leases:
            self._release(lease)
            self._holders[lease] = program
            program.leases.add(lease)

    def end(self, state: State, leases: Sequence[str], is_complete: bool, now: float) -> None:
        state.calls.close(leases, is_complete, now)
        for lease in leases:
            self._release(lease)
        self._ended.update(leases)

    def is_freeing(self, state: State) -> bool:
        """Whether values of forgotten jobs may still take room."""
        return bool(self._removing or self._ended or state.forgetting.leases)

    def tick(self, state: State, dropped: Container[bytes], now: float) -> None:
        """Ends the leases of programs that are gone."""
        for peer, program in list(self._programs.items()):
            if program.leases and peer not in dropped:
                program.seen = now
                self._send((peer, _PROBE))
            elif not program.leases or now - program.seen > _RECONNECT:
                self.end(state, list(program.leases), False, now)
                del self._programs[peer]
        unheld = [job.lease for job in state.calls.unended() if job.is_open]
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL
            unheld += (each for each in self._with_folders() if not state.reader.has_lease(each))
        for lease in unheld:
            if lease not in self._holders:
                self._unheld_since.setdefault(lease, now)
        limit = now - state.sessions.worker_timeout
        if late := [lease for lease, since in self._unheld_since.items() if since < limit]:
            self.end(state, late, False, now)

    def after_commit(self, state: State) -> list[RemoveValues]:
        ended, self._ended = self._ended | state.forgetting.leases, set()
        state.forgetting.leases.clear()
        unheld = sorted(lease for lease in ended if lease not in self._holders)
        unused = tuple(lease for lease in unheld if not state.reader.has_lease(lease))
        self._removing += bool(unused)
        return [RemoveValues(unused)] if unused else []

    def removed(self) -> None:
        self._removing -= 1

    def _release(self, lease: str) -> None:
        self._unheld_since.pop(lease, None)
        if holder := self._holders.pop(lease, None):
            holder.leases.remove(lease)
