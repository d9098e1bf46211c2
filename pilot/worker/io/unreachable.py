"""Says why no server answers: each address that was tried, what it did, and what to set."""

import contextlib
import errno
import os
import select
import socket
import time
from collections.abc import Sequence

from pilot.protocol.access import Access, is_loopback

NO_SERVER = "No server answers"
_PATIENCE = 4.0  # the kernel takes three seconds to find that no host has an address
_CAUSES = {
    0: "it connects, but this server does not reply",
    errno.ECONNREFUSED: "refused",
    errno.EHOSTUNREACH: "no route",
    errno.ENETUNREACH: "no route",
    errno.ETIMEDOUT: "timed out",
    errno.EAFNOSUPPORT: "no IPv6 here",
    errno.EADDRNOTAVAIL: "no route",
}


def explain(access: Access, was_reached: bool = False) -> str:
    """One line. It takes up to four seconds. An address that `was_reached` needs no advice."""
    addresses = access.reachable_addresses()
    tried = ", ".join(
        f"{f'[{address}]' if ':' in address else address}:{access.port} ({cause})"
        for address, cause in zip(addresses, _causes(addresses, access.port), strict=True)
    )
    return f"{NO_SERVER} at {tried}." + ("" if was_reached else f" {_advice(access)}")


def _advice(access: Access) -> str:
    is_local = all(map(is_loopback, access.addresses))
    if not access.host and is_local:  # only a relay's access file names no host
        return "That is the SSH tunnel from the server, which is down; see `pq alloc list`."
    if not access.host:
        return (
            "That is pq's relay on the login node. The nodes must be able to reach its ports "
            "20000 to 31999: ask the site to open them, or set submit_host to another login node."
        )
    if access.host == os.uname().nodename:
        return "See whether it runs, with `pq server status`."
    if is_local:
        return (
            f"The server on {access.host} listens only on loopback, which no other host can "
            "reach. Set `host` under `server:` in the queue file, or $PQ_HOST, to an address that "
            "the nodes reach, then run `pq server stop` and `pq server start`."
        )
    return (
        f"If the server on {access.host} runs, set `host` (or $PQ_HOST) and `port` under `server:` "
        "in the queue file to an address and a port that the nodes may reach, then run "
        "`pq server stop` and `pq server start`."
    )


def _causes(addresses: Sequence[str], port: int) -> list[str]:
    """ZeroMQ does not tell why it cannot connect, so this tries plain TCP, to all at once."""
    causes = [_CAUSES[errno.ETIMEDOUT]] * len(addresses)
    poll, waiting = select.poll(), {}
    with contextlib.ExitStack() as sockets:
        for index, address in enumerate(addresses):
            try:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                probe = sockets.enter_context(socket.socket(family))
                probe.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    probe.connect((os.fsencode(address), port))  # text would load a codec
            except OSError as error:
                causes[index] = _CAUSES.get(error.errno or -1) or str(error.strerror).lower()
                continue
            waiting[probe.fileno()] = index, probe
            poll.register(probe, select.POLLOUT)
        deadline = time.monotonic() + _PATIENCE
        while waiting and (left := deadline - time.monotonic()) > 0:
            for descriptor, _ in poll.poll(left * 1000):
                poll.unregister(descriptor)
                index, probe = waiting.pop(descriptor)
                code = probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                causes[index] = _CAUSES.get(code) or os.strerror(code).lower()
    return causes
