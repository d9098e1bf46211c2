"""The CPUs that this process may run on."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from pilot.hardware.files import read

_SYSTEM = "/sys/devices/system/cpu"


class Core(NamedTuple):
    """What pq counts as one CPU."""

    socket: int
    threads: tuple[int, ...]  # the kernel's CPU ids


def cores(
    hyperthreads: bool = False, ids: Iterable[int] | None = None, system: str = _SYSTEM
) -> list[Core]:
    """The cores of `ids`, or of the affinity mask. With `hyperthreads`, each thread is a core."""
    siblings: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0) if ids is None else ids):
        topology = f"{system}/cpu{cpu}/topology"
        socket = int(read(f"{topology}/physical_package_id") or 0)
        core = read(f"{topology}/thread_siblings_list") or str(cpu)
        siblings.setdefault((socket, core), []).append(cpu)
    physical = sorted(Core(socket, tuple(threads)) for (socket, _), threads in siblings.items())
    if hyperthreads:
        return [Core(core.socket, (thread,)) for core in physical for thread in core.threads]
    return physical
