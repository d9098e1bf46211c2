"""Hands out disjoint sets of cores, each near its GPUs or within a socket where it can be."""

from bisect import insort
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from pilot.hardware.cpus import Core
from pilot.model.matching import Pool


class FreeCores:
    def __init__(
        self,
        cores: Iterable[Core],
        zones: Sequence[frozenset[int]] = (),
        pools: Iterable[Pool] = (),
    ) -> None:
        """`zones` has the CPU ids of each, on a worker with `pools`."""
        self._zones = zones
        self._pool_threads = {pool.name: frozenset(pool.cpu_ids) for pool in pools if pool.cpu_ids}
        self._free: dict[int, list[Core]] = {}
        for core in cores:
            self._free.setdefault(core.socket, []).append(core)

    def take(
        self, count: int, near: Sequence[frozenset[int]] = (), quotas: Sequence[int] = ()
    ) -> list[Core]:
        """Takes `count` cores, or none if too few are free, as when the worker does not pin.

        `near` has the CPU ids near each of a task's GPUs. The result then has an even part for
        each GPU in turn, so that ranks which split it evenly run near their own GPUs. `quotas` has
        the most that may come from each zone.
        """
        if len(quotas) > 1:
            return self._take_by_zone(count, near, quotas)
        sockets = self._free.values()
        if sum(map(len, sockets)) < count:
            return []
        if not near:
            return _pick(sockets, count)
        sizes = _even_parts(count, near)
        parts = [self._take_among(cpus, size) for cpus, size in zip(near, sizes, strict=True)]
        # Gaps are filled last, or they would take cores that are near a later GPU.
        rest = iter(_pick(sockets, count - sum(map(len, parts))))
        for part, size in zip(parts, sizes, strict=True):
            part += islice(rest, size - len(part))
        return [core for part in parts for core in part]

    def _take_by_zone(
        self, count: int, near: Sequence[frozenset[int]], quotas: Sequence[int]
    ) -> list[Core]:
        taken: list[Core] = []
        left, anywhere = list(quotas), frozenset[int]().union(*self._zones)
        for cpus, size in (*zip(near, _even_parts(count, near), strict=True), (anywhere, count)):
            goal = min(len(taken) + size, count)
            for place, zone in enumerate(self._zones):
                part = self._take_among(zone & cpus, min(goal - len(taken), left[place]))
                left[place] -= len(part)
                taken += part
        return FreeCores(sorted(taken)).take(len(taken), near)  # in the order of the GPUs

    def _take_among(self, cpus: frozenset[int], most: int) -> list[Core]:
        sockets = [[c for c in free if c.threads[0] in cpus] for free in self._free.values()]
        taken = _pick(sockets, min(most, sum(map(len, sockets))))
        for core in taken:
            self._free[core.socket].remove(core)
        return taken

    def take_these(self, cores: Sequence[Core], quotas: Sequence[int] = ()) -> bool:
        """Takes exactly these cores, if all of them are free and within the `quotas`."""
        if len(quotas) > 1 and any(
            sum(core.threads[0] in zone for core in cores) > quota
            for zone, quota in zip(self._zones, quotas, strict=True)
        ):
            return False
        for core in cores:
            if core not in self._free[core.socket]:
                return False
        for core in cores:
            self._free[core.socket].remove(core)
        return True

    def give_back(self, cores: Sequence[Core]) -> None:
        for core in cores:
            insort(self._free[core.socket], core)

    def in_pool(self, cores: Sequence[Core], pool: str | None) -> Sequence[Core]:
        """The cores, each with only those of its hardware threads that the pool names."""
        if pool is None or not (named := self._pool_threads.get(pool)):
            return cores
        return [Core(c.socket, tuple(filter(named.__contains__, c.threads))) for c in cores]


def _even_parts(count: int, near: Sequence[frozenset[int]]) -> list[int]:
    return [count // len(near) + (place < count % len(near)) for place in range(len(near))]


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
