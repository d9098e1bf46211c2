"""Hands out disjoint sets of cores, each within a socket where it can be."""

from bisect import insort
from collections.abc import Sequence

from pilot.hardware.cpus import Core


class FreeCores:
    def __init__(self, cores: Sequence[Core]) -> None:
        self._free: dict[int, list[Core]] = {}
        for core in cores:
            self._free.setdefault(core.socket, []).append(core)

    def take(self, count: int) -> list[Core]:
        """Takes `count` cores, or none if too few are free, as when the worker does not pin."""
        sockets = self._free.values()
        if sum(map(len, sockets)) < count:
            return []
        taken: list[Core] = []
        while missing := count - len(taken):
            # The tightest fit keeps whole sockets for large tasks.
            fitting = [free for free in sockets if len(free) >= missing]
            free = min(fitting, key=len) if fitting else max(sockets, key=len)
            taken += free[:missing]
            del free[:missing]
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


def thread_ids(cores: Sequence[Core]) -> list[int]:
    return [thread for core in cores for thread in core.threads]
