"""Connects to the coordinator of a call's ranks. A rank's process starts with only this module.

Each side proves that it knows the call's key before the other unpickles anything. pq's own srun
reaches its nodes in the same way.
"""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

_CONNECT_PATIENCE, _PROOF_PATIENCE = 5, 60  # seconds


def listen(addresses: Sequence[str]) -> tuple[socket.socket, list[str]]:
    """Listens where the worker does. Returns the addresses for ranks to try, too."""
    if len(addresses) < 2:
        address = addresses[0] if addresses else "127.0.0.1"
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, 0), family=family, backlog=4096), [address]
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    listener = socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=is_dual)
    return listener, [os.uname().nodename, *sorted(addresses, key="127.0.0.1".__eq__)]


def dial(contact: dict[str, Any], rank: int | None) -> Connection:
    """`rank` is None for a keeper. Afterwards, `contact` lists only the address that worked."""
    problems = []
    for address in contact["addresses"]:
        try:
            plain = socket.create_connection((address, contact["port"]), _CONNECT_PATIENCE)
            connection = authenticated(plain, contact["key"], is_listener=False)
        except (OSError, EOFError, AuthenticationError, AssertionError) as error:
            problems.append(f"{address}: {error!r}")
        else:
            contact["addresses"] = [address]
            connection.send(rank)
            return connection
    sys.exit(
        f"pq: {os.uname().nodename} cannot reach port {contact['port']} of the task's first node "
        f"({'; '.join(problems)}). Check that the nodes may connect to each other."
    )


def authenticated(plain: socket.socket, key: str, is_listener: bool) -> Connection:
    """Takes over the socket."""
    with plain:
        plain.setblocking(True)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _limit_reads(plain, _PROOF_PATIENCE)
        connection = Connection(os.dup(plain.fileno()))
        steps = (deliver_challenge, answer_challenge)
        for step in steps if is_listener else reversed(steps):
            step(connection, key.encode())
        _limit_reads(plain, 0)
    return connection


def _limit_reads(plain: socket.socket, seconds: int) -> None:
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
