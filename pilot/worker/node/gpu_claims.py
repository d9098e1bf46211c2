"""Keeps workers on one node off each other's GPUs, where the batch system does not name them.

A claim is a socket in the abstract namespace: all users of the node share that, and the kernel
frees a name when its last holder ends.
"""

import errno
import select
import socket
import time
from collections.abc import Iterable

_PREDECESSOR_PATIENCE = 40.0
_held: list[socket.socket] = []  # for as long as the worker lives


def claim(candidates: Iterable[str], count: int, owner: str | None) -> list[str]:
    """Takes the first `count` free ones, or as many as there are.

    An earlier worker of the same `owner` may still be ending its tasks, and is waited for.
    """
    until = time.monotonic() + _PREDECESSOR_PATIENCE
    while owner and not _take(f"gpus-of-{owner}") and time.monotonic() < until:
        select.select((), (), (), 0.1)
    taken: list[str] = []
    for gpu in candidates:
        if len(taken) < count and _take(f"gpu-{gpu}"):
            taken.append(gpu)
    return taken


def _take(name: str) -> bool:
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0pq-{name}"[:100])
    except OSError as error:
        holder.close()
        return error.errno != errno.EADDRINUSE
    _held.append(holder)
    return True
