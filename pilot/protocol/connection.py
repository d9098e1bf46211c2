"""The dialling side of the transport: one encrypted connection to the server."""

import math
import time
from collections.abc import Sequence
from typing import Any

import zmq

from pilot.model import limits
from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol import features, legacy, wire
from pilot.protocol.access import Access, is_loopback
from pilot.protocol.schema import Malformed
from pilot.protocol.views import ServerInfo
from pilot.version import __version__

FIRST_PING = wire.encode(wire.RPC, 0, "ping", ())
CROWDED = "crowded"  # the kind of the error that answers it, if the server lacks descriptors

_HEAD_START = 0.25  # of each round of addresses over the next
_FIRST_ROUND = 8
_NO_WAIT = int(zmq.DONTWAIT)


class OtherProtocol(Refused):
    """The server answers, but in a protocol version that this pq does not speak."""


class Crowded(ServerUnavailable):
    """The server lives, but can hold no more connections."""


class Connection:
    """For one thread at a time. ZeroMQ reconnects by itself, and may lose frames in doing so."""

    def __init__(self, socket: "zmq.Socket[bytes]", info: ServerInfo) -> None:
        self.socket = socket
        self.info = info
        self._is_legacy = info.get("version") == legacy.VERSION
        self._unknown_options = features.OF_OPTIONS.difference(info.get("features", ()))

    def send(self, kind: str, *fields: object) -> None:
        """Never blocks: the queue has no limit."""
        fields = legacy.narrowed(fields) if self._is_legacy else fields
        self.socket.send(wire.encode(kind, *fields), _NO_WAIT)

    def send_rpc(self, number: int, method: str, arguments: Sequence[object]) -> None:
        """Refuses to send an option that an older server would ignore."""
        if self._unknown_options and (
            unknown := self._unknown_options.intersection(features.options_in(arguments))
        ):
            raise Refused(
                f"The server is older than this pq, and does not know {features.listed(unknown)}. "
                "Run `pq server restart`, which disturbs no task."
            )
        version = () if self._is_legacy else (__version__,)
        self.send(wire.RPC, number, method, arguments, *version)

    def receive(self, timeout: float = 0) -> tuple[str, tuple[Any, ...]] | None:
        """The next frame's kind and fields, or None if there is none in time."""
        if timeout > 0 and not self.socket.poll(math.ceil(timeout * 1000)):
            return None
        try:
            return _decode(self.socket.recv(_NO_WAIT))
        except zmq.Again:
            return None

    def close(self) -> None:
        self.socket.close()


def error_of(fields: tuple[Any, ...]) -> Refused | ServerUnavailable:
    """The exception that an `ERROR` frame stands for."""
    _, kind, message, *_ = fields
    return Refused(message) if kind == "refused" else ServerUnavailable(message)


def dial(access: Access, timeout: float) -> Connection:
    """Try each of the server's addresses, and keep the first that answers."""
    untried = access.reachable_addresses()
    # Each address costs descriptors and a handshake, and a host may have hundreds.
    count = 1 if is_loopback(untried[0]) else _FIRST_ROUND
    sockets: list[zmq.Socket[bytes]] = []
    try:
        while untried:
            for address in untried[:count]:
                sockets.append(_ping(access, address))
            untried, count = untried[count:], max(2 * count, _FIRST_ROUND)
            if connection := _first_answer(sockets, _HEAD_START if untried else timeout):
                sockets.remove(connection.socket)
                return connection
    finally:
        for socket in sockets:
            socket.close()
    raise ServerUnavailable(
        f"The server on {access.host} (port {access.port}) does not answer. If it is gone for "
        "good, replace it with `pq server start --takeover`."
    )


def endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _ping(access: Access, address: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    try:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.RCVHWM, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, limits.MESSAGE_BYTES + limits.MIB)
        socket.setsockopt(zmq.RECONNECT_IVL_MAX, 2000)
        socket.setsockopt(zmq.IPV6, ":" in address)
        socket.setsockopt(zmq.CURVE_SERVERKEY, access.server_public.encode())
        socket.setsockopt(zmq.CURVE_PUBLICKEY, access.client_public.encode())
        socket.setsockopt(zmq.CURVE_SECRETKEY, access.client_secret.encode())
        socket.connect(endpoint(address, access.port))
    except zmq.ZMQError as error:
        socket.close()
        raise Refused(f"The server's keys or its address {address} are unusable: {error}") from None
    socket.send(FIRST_PING, _NO_WAIT)
    return socket


def _first_answer(sockets: Sequence["zmq.Socket[bytes]"], seconds: float) -> Connection | None:
    poller = zmq.Poller()
    for socket in sockets:
        poller.register(socket, zmq.POLLIN)
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        for socket, _ in poller.poll(math.ceil(left * 1000)):
            kind, fields = _decode(socket.recv())
            if kind == wire.REPLY:
                return Connection(socket, fields[1])
            if kind == wire.ERROR and fields[1] == CROWDED:
                raise Crowded(fields[2])
    return None


def _decode(data: bytes) -> tuple[str, tuple[Any, ...]]:
    try:
        return wire.decode(data)
    except wire.Incompatible as error:
        raise OtherProtocol(
            f"The server is of another release: {error}. Use the server's pq, or replace the "
            "server with `pq server restart`."
        ) from None
    except Malformed as error:
        raise ServerUnavailable(f"The server's answer is unreadable: {error}.") from None
