"""The sockets between the workers of a multi-node run. The first node dials the others."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from pilot.protocol import wire
from pilot.protocol.access import Access
from pilot.protocol.connection import Connection, dial
from pilot.protocol.listener import Listener
from pilot.protocol.schema import Malformed, read
from pilot.worker.io.connection import LoopConnection
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.joins import Joins
from pilot.worker.io.log import log
from pilot.worker.io.peer_messages import (
    FromFirstNode,
    FromOtherNode,
    Message,
    code_of,
    read_message,
)

_DIAL_PATIENCE = 5.0


class PeerLink:
    """A first node's connection to one other worker."""

    def __init__(
        self,
        loop: EventLoop,
        connection: Connection,
        on_message: Callable[[Message], object],
        on_broken: Callable[[], object],
    ) -> None:
        self._on_message, self._on_broken = on_message, on_broken
        self._connection = LoopConnection(loop, connection, self._received, on_broken)

    def send(self, message: FromFirstNode) -> None:
        self._connection.send(code_of(message), *message)

    def close(self) -> None:
        self._connection.close()

    def _received(self, code: str, fields: tuple[Any, ...]) -> None:
        try:
            message = read_message(code, fields)
        except Malformed as error:  # skipping it could leave the run waiting for ever
            log(f"Another worker sent something unreadable: {error}.")
            self.close()
            self._on_broken()
            return
        if message is not None:
            self._on_message(message)


class Peers:
    """Listens for first nodes, and dials other workers.

    Each worker makes its own keys. They are part of `contact`, which only the server passes on.
    """

    def __init__(self, loop: EventLoop, address: str | None) -> None:
        """Listens on `address`, or on every address. Raises `OSError` if it cannot."""
        public, secret = (key.decode() for key in zmq.curve_keypair())
        client_public, client_secret = (key.decode() for key in zmq.curve_keypair())
        self._loop = loop
        self._listener = listener = Listener(secret, client_public, address)
        access = Access(
            server_public=public,
            client_public=client_public,
            client_secret=client_secret,
            host=os.uname().nodename,
            addresses=tuple(listener.addresses),
            port=listener.port,
            epoch=0,
        )
        self.addresses = access.addresses
        self.contact = wire.pack(access)
        self.joins = Joins(loop, self._send_message)
        loop.watch(listener.socket.fileno(), self._drain)
        loop.soon(self._drain)

    def dial(
        self,
        contact: bytes,
        then: Callable[[PeerLink | None], object],
        on_message: Callable[[Message], object],
        on_broken: Callable[[], object],
    ) -> None:
        """Dials a worker in the background. `then` gets the link, or None if nobody answers."""

        def dialled(result: Connection | Exception) -> None:
            link = None
            if not isinstance(result, Exception):
                with contextlib.suppress(zmq.ZMQError):  # no descriptor is free
                    link = PeerLink(self._loop, result, on_message, on_broken)
            then(link)

        self._loop.in_thread(partial(_dial, contact), dialled, is_long=True)

    def close(self) -> None:
        self._listener.close()

    def _send_message(self, peer: bytes, message: FromOtherNode) -> bool:
        return self._send(peer, wire.encode(code_of(message), *message))

    def _send(self, peer: bytes, data: bytes) -> bool:
        self._loop.soon(self._drain)  # a send can swallow the edge that announces a frame
        return self._listener.send(peer, data)

    def _drain(self) -> None:
        while received := self._listener.receive():
            peer, data = received
            try:
                code, fields = wire.decode(data)
                message = read_message(code, fields)
            except (Malformed, wire.Incompatible) as error:
                log(f"Another worker sent something unreadable: {error}.")
                continue
            if code == wire.RPC:  # the ping with which `dial` finds a working address
                self._send(peer, wire.encode(wire.REPLY, 0, {}))
            elif message is not None:
                self.joins.received(peer, message)


def _dial(contact: bytes) -> Connection:
    return dial(read(Access, wire.unpack(contact)), _DIAL_PATIENCE)
