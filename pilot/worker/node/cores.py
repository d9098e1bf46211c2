"""Hands out disjoint sets of cores, each near its GPUs or within a socket where it can be."""

from bisect import insort
from collections.abc import Collection, Sequence
from itertools import islice

from pilot.hardware.cpus import Core


class FreeCores:
    def __init__(self, cores: Sequence[Core]) -> None:
        self._free: dict[int, list[Core]] = {}
        for core in cores:
            self._free.setdefault(core.socket, []).append(core)

    def take(self, count: int, near: Sequence[frozenset[int]] = ()) -> list[Core]:
        """Takes `count` cores, or none if too few are free, as when the worker does not pin.

        `near` has the CPU ids near each of a task's GPUs. The result then has an even part for
        each GPU in turn, so that ranks which split it evenly run near their own GPUs.
        """
        sockets = self._free.values()
        if sum(map(len, sockets)) < count:
            return []
        if not near:
            return _pick(sockets, count)
        even, extra = divmod(count, len(near))
        sizes = [even + (place < extra) for place in range(len(near))]
        parts = [self._take_among(cpus, size) for cpus, size in zip(near, sizes, strict=True)]
        # Gaps are filled last, or they would take cores that are near a later GPU.
        rest = iter(_pick(sockets, count - sum(map(len, parts))))
        for part, size in zip(parts, sizes, strict=True):
            part += islice(rest, size - len(part))
        return [core for part in parts for core in part]

    def _take_among(self, cpus: frozenset[int], most: int) -> list[Core]:
        sockets = [[c for c in free if c.threads[0] in cpus] for free in self._free.values()]
        taken = _pick(sockets, min(most, sum(map(len, sockets))))
        for core in taken:
            self._free[core.socket].remove(core)
        return taken

    def take_these(self, cores: Sequence[Core]) -> bool:
        """Takes exactly these cores, if all of them are free."""
        if not all(core in self._free[core.socket] for core in cores):
            return False
        for core in cores:
            self._free[core.socket].remove(core)
        return True

    def give_back(self, cores: Sequence[Core]) -> None:
        for core in cores:
            insort(self._free[core.socket], core)


def _pick(sockets: Collection[list[Core]], count: int) -> list[Core]:
    """Removes `count` cores from these lists, which hold enough."""
    taken: list[Core] = []
    while missing := count - len(taken):
        # The tightest fit keeps whole sockets for large tasks.
        fitting = [free for free in sockets if len(free) >= missing]
        free = min(fitting, key=len) if fitting else max(sockets, key=len)
        taken += free[:missing]
        del free[:missing]
    return taken


def thread_ids(cores: Sequence[Core]) -> list[int]:
    return [thread for core in cores for thread in core.threads]
