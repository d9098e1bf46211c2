"""The listening side of the transport, which admits one key and nobody else."""

import contextlib
import socket as plain_socket
import threading

import zmq

from pilot.model import limits
from pilot.protocol.connection import FIRST_PING, endpoint

_NO_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_OUTBOX_FRAMES = 10_000


class Listener:
    """A ROUTER socket. A *peer* is the id of one connection, and changes at a reconnect."""

    def __init__(self, secret_key: str, admitted_key: str, host: str | None, port: int = 0) -> None:
        """Listens on `host`, or on every address. Raises `OSError` if it cannot."""
        self.pinger_descriptor = 0  # of the connection that last sent `FIRST_PING`
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        # CURVE alone admits anyone who knows the public key, so the gate comes before the bind.
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        threading.Thread(target=_guard, args=(gate, admitted_key), daemon=True).start()
        self.socket = self._context.socket(zmq.ROUTER)
        for option, value in (
            (zmq.LINGER, 500),
            (zmq.ROUTER_MANDATORY, 1),
            (zmq.BACKLOG, 4096),
            (zmq.SNDHWM, _OUTBOX_FRAMES),
            (zmq.MAXMSGSIZE, limits.MESSAGE_BYTES + limits.MIB),
            (zmq.TCP_KEEPALIVE, 1),
            (zmq.CURVE_SERVER, 1),
        ):
            self.socket.setsockopt(option, value)
        self.socket.setsockopt(zmq.CURVE_SECRETKEY, secret_key.encode())
        self.socket.setsockopt(zmq.ZAP_DOMAIN, b"pq")
        try:
            address = _resolve(host) if host else "::"
            is_any = address in ("::", "0.0.0.0")
            self.addresses = own_addresses(with_ipv6=address == "::") if is_any else [address]
            # With IPv6 on, "*" takes IPv4 too.
            self.socket.setsockopt(zmq.IPV6, ":" in self.addresses[-1])
            self.socket.bind(endpoint("*" if is_any else address, port or "*"))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise OSError(error.errno, error.strerror) from None
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def receive(self) -> tuple[bytes, bytes] | None:
        """A peer and its frame, or None if nothing waits."""
        if not self.socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            return None
        peer = self.socket.recv(_NO_WAIT)
        part = self.socket.recv(_NO_WAIT, copy=False)
        data = part.bytes
        while part.more:  # pq sends one part; an unread extra one would be taken for a peer
            part, data = self.socket.recv(_NO_WAIT, copy=False), b""
        if data == FIRST_PING:
            self.pinger_descriptor = int(part.get(zmq.SRCFD))
        return peer, data

    def send(self, peer: bytes, data: bytes) -> bool:
        """False if the peer is gone or has stopped reading."""
        try:
            self.socket.send(peer, _MORE)
            self.socket.send(data, _NO_WAIT)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self.socket.close()
        self._context.term()


def own_addresses(with_ipv6: bool = True) -> list[str]:
    """This host's loopback, IPv4 and IPv6 addresses. Nodes often cannot reach it by name."""
    import psutil

    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    entries = [
        entry
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name.partition(":")[0] not in down  # eth0:1 is an alias of eth0
    ]
    found = [entry.address for entry in entries if entry.family == plain_socket.AF_INET]
    if with_ipv6:  # a link-local address is of no use without the other host's name for the link
        ipv6 = (entry.address for entry in entries if entry.family == plain_socket.AF_INET6)
        found += [address for address in ipv6 if address != "::1" and "%" not in address]
    return list(dict.fromkeys(["127.0.0.1", *found]))


def _resolve(host: str) -> str:
    try:
        found = plain_socket.getaddrinfo(host, None, type=plain_socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError(0, "not a host name") from None
    return str(min(found, key=lambda entry: entry[0] != plain_socket.AF_INET)[4][0])


def _guard(gate: "zmq.Socket[bytes]", admitted_key: str) -> None:
    """Answers ZeroMQ's authentication requests (ZAP) until the context ends."""
    from zmq.utils import z85

    admitted = [b"CURVE", z85.decode(admitted_key.encode())]
    with contextlib.suppress(zmq.ContextTerminated), gate:
        while True:
            version, request, _domain, _address, _peer, *credentials = gate.recv_multipart()
            status = b"200" if credentials == admitted else b"400"
            gate.send_multipart([version, request, status, b"", b"", b""])
