"""Relays the packets of `pq exec` and `pq run --pty`, and cleans up after clients that vanish.

Nothing of it is stored. Each packet of a client's names its worker, so a new server can carry on.
The two ends see to losses and to flow control; see `pilot.protocol.interactive`.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from pilot.model import limits
from pilot.model.job import HANGUP
from pilot.protocol import wire
from pilot.protocol.rpc import Place
from pilot.protocol.schema import Malformed, read
from pilot.server.api.subscriptions import Sent
from pilot.server.state import State

_RECONNECT = 3.0  # seconds for a client whose connection has broken to be back
_FIRST_WORD = 30.0  # for the client of a job with --pty to show itself to this server
_LARGEST_PACKET = limits.MESSAGE_BYTES // 2
_PROBE = wire.encode(wire.FROM_TASK, b"", None)  # only a send shows that a connection is gone


@dataclass(slots=True)
class _Client:
    peer: bytes | None
    heard: float
    place: Place | None = None


class Attachments:
    def __init__(self, send: Callable[[Sent], object]) -> None:
        self._send = send
        self._clients: dict[bytes, _Client] = {}  # by token
        self._owners: dict[int, _Client] = {}  # of the unended jobs with --pty
        self._last_job: int | None = None  # that was looked at

    def from_client(self, state: State, peer: bytes, fields: tuple[Any, ...], now: float) -> None:
        token, place, packet = read(tuple[bytes, Place, bytes], fields)
        _check_size(token, packet)
        self._clients[token] = _Client(peer, now, place)
        if place.worker not in state.registry.workers:
            self._send((peer, wire.encode(wire.FROM_TASK, token, None)))
        else:
            self._tell_worker(state, token, place, packet)

    def from_worker(self, fields: tuple[Any, ...]) -> None:
        token, packet = read(tuple[bytes, bytes | None], fields)
        _check_size(token, packet or b"")
        if (client := self._clients.get(token)) and client.peer:
            self._send((client.peer, wire.encode(wire.FROM_TASK, token, packet)))

    def attend(self, job: int, peer: bytes, now: float) -> None:
        self._owners[job] = _Client(peer, now)

    def forget_jobs(self) -> None:
        """After a rebuild, in which ids may have been taken back."""
        self._last_job = None

    def tick(self, state: State, dropped: Container[bytes], now: float) -> None:
        """Hangs up for clients that are gone, and cancels their jobs with `--pty`."""
        timeout = state.sessions.worker_timeout

        def is_gone(client: _Client) -> bool:
            if client.peer is None:
                return now - client.heard > min(_FIRST_WORD, timeout)
            return now - client.heard > (_RECONNECT if client.peer in dropped else timeout)

        self._find_owned_jobs(state, now)
        for job, owner in list(self._owners.items()):
            if job not in state.lookup.unended:
                del self._owners[job]
            elif is_gone(owner):
                self._cancel(state, [job], now)
            elif owner.peer:
                self._send((owner.peer, _PROBE))
        for token, client in list(self._clients.items()):
            assert client.place and client.peer
            if is_gone(client):
                del self._clients[token]
                self._tell_worker(state, token, client.place, None)
            elif now - client.heard > _RECONNECT:
                self._send((client.peer, _PROBE))

    def cancel_all(self, state: State, now: float) -> None:
        """At a stop, or the next server would buy nodes for terminals that are long gone."""
        self._find_owned_jobs(state, now)
        self._cancel(state, self._owners, now)

    def _cancel(self, state: State, jobs: Iterable[int], now: float) -> None:
        for job in filter(None, map(state.lookup.unended.get, jobs)):
            if not state.faults.resists_cancel(job.id):
                state.lifecycle.cancel_job(job, HANGUP, now)

    def _find_owned_jobs(self, state: State, now: float) -> None:
        unended, last = state.lookup.unended, state.lookup.last_job
        new = unended if self._last_job is None else range(self._last_job + 1, last + 1)
        self._last_job = last
        for job in filter(None, map(unended.get, new)):
            if job.template.value.pty:
                self._owners.setdefault(job.id, _Client(None, now))

    def _tell_worker(self, state: State, token: bytes, place: Place, packet: bytes | None) -> None:
        if (worker := state.registry.workers.get(place.worker)) and worker.peer:
            self._send((worker.peer, wire.encode(wire.TO_TASK, token, place, packet)))


def _check_size(token: bytes, packet: bytes) -> None:
    if len(token) + len(packet) > _LARGEST_PACKET:
        raise Malformed("a packet is too large")
