"""How the workers of a multi-node run reach each other. The first node dials the others.

| From the first node | From another |
|---|---|
| `JOIN` run | `JOINED` its line for srun |
| `START` port, srun's lines | `EXITED` number, status |
| `LAUNCH` number, shell code, environment, folder, the agent's path | `OUTPUT` stream, data |
| `CREDIT` bytes of output that were written | `TROUBLE` reason, message |
| `DISMISS` | `ENDING`, then `DONE` CPU time, peak memory |
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import zmq

from pilot.protocol import wire
from pilot.protocol.access import Access
from pilot.protocol.listener import Listener
from pilot.protocol.schema import Malformed, read
from pilot.worker.io.event_loop import EventLoop

JOIN, START, LAUNCH, CREDIT, DISMISS = "join", "start", "launch", "credit", "dismiss"
JOINED, EXITED, OUTPUT, TROUBLE = "joined", "exited", "output", "trouble"
ENDING, DONE, HEARTBEAT = "ending", "done", "heartbeat"

_FORGET_AFTER = 3600.0  # a join whose run never came


class RunCallbacks(NamedTuple):
    """The callbacks of a run that this worker does not lead."""

    on_join: Callable[[bytes], object]  # with the route to its first node
    on_frame: Callable[[str, tuple[Any, ...]], object]


def access_to(contact: bytes) -> Access:
    return read(Access, wire.unpack(contact))


class Peers:
    """Its keys are its own, and only the server passes them on."""

    def __init__(self, loop: EventLoop, address: str | None) -> None:
        public, secret = (key.decode() for key in zmq.curve_keypair())
        client_public, client_secret = (key.decode() for key in zmq.curve_keypair())
        self._loop = loop
        self._listener = listener = Listener(secret, client_public, address)
        host, addresses = os.uname().nodename, tuple(listener.addresses)
        self.contact = wire.pack(
            Access(public, client_public, client_secret, host, addresses, listener.port, 0)
        )
        self._joinable: dict[int, RunCallbacks] = {}
        self._runs: dict[bytes, int] = {}  # by route
        self._early: dict[int, tuple[bytes, float]] = {}  # joins that came before their run
        loop.watch(listener.socket.fileno(), self._drain)
        loop.soon(self._drain)

    def expect(self, run: int, callbacks: RunCallbacks) -> None:
        self._joinable[run] = callbacks
        if early := self._early.pop(run, None):
            self._runs[early[0]] = run
            callbacks.on_join(early[0])

    def forget(self, run: int, peer: bytes | None) -> None:
        del self._joinable[run]
        self._runs.pop(peer or b"", None)

    def send(self, peer: bytes, kind: str, *fields: object) -> bool:
        """False if the connection is gone."""
        self._loop.soon(self._drain)  # sending may use up the descriptor's signal
        return self._listener.send(peer, wire.encode(kind, *fields))

    def close(self) -> None:
        self._listener.close()

    def _drain(self) -> None:
        while received := self._listener.receive():
            with contextlib.suppress(Malformed, wire.Incompatible):
                self._received(received[0], *wire.decode(received[1]))

    def _received(self, peer: bytes, kind: str, fields: tuple[Any, ...]) -> None:
        if kind == wire.RPC:  # `dial`'s ping
            self.send(peer, wire.REPLY, 0, {})
        elif kind == JOIN:
            self._join(peer, *read(tuple[int], fields))
        elif peer in self._runs:
            self._joinable[self._runs[peer]].on_frame(kind, fields)
        elif kind == DISMISS:
            self._early = {run: early for run, early in self._early.items() if early[0] != peer}
            self.send(peer, DONE, 0.0, 0)

    def _join(self, peer: bytes, run: int) -> None:
        if callbacks := self._joinable.get(run):
            self._runs[peer] = run
            callbacks.on_join(peer)
            return
        now = time.monotonic()
        self._early = {
            r: early for r, early in self._early.items() if now - early[1] < _FORGET_AFTER
        }
        self._early[run] = (peer, now)
