"""Keeps workers on one node off each other's GPUs, where the batch system does not name them.

A claim is a socket in the abstract namespace: all users of the node share that, and the kernel
frees a name when its last holder ends.
"""

import errno
import socket
from collections.abc import Iterable

_held: list[socket.socket] = []  # for as long as the worker lives


def claim(candidates: Iterable[str], count: int) -> list[str]:
    """Takes the first `count` free ones, or as many as there are."""
    taken: list[str] = []
    for gpu in candidates:
        if len(taken) < count and _take(gpu):
            taken.append(gpu)
    return taken


def _take(gpu: str) -> bool:
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0pq-gpu-{gpu}"[:100])
    except OSError as error:
        holder.close()
        return error.errno != errno.EADDRINUSE
    _held.append(holder)
    return True
