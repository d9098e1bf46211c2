"""Which pool, GPUs and CPUs a request gets on a worker that has pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pilot.model.matching import Offer, Pool, Request, pool_mismatches
from pilot.model.units import PARTS


@dataclass(frozen=True)
class Pools:
    """Arguments named `free` hold what is free of each of the worker's GPUs, or zones."""

    offer: Offer

    def open_to(self, request: Request) -> list[Pool]:
        """The request's pools that are large enough. An unpinned task may use the whole worker."""
        if not request.allocs:
            return [self._whole]
        named = self.offer.pools_named(request)
        return [pool for pool in named if not pool_mismatches(request, self.offer, pool)]

    def choose_gpus(self, request: Request, pool: Pool, free: Sequence[int]) -> tuple[int, ...]:
        """Those that the fewest pools have, and then the fullest, to keep whole ones free."""
        if request.all_gpus:
            return pool.gpus
        fitting = (place for place in pool.gpus if free[place] >= min(request.gpus, PARTS))
        best = sorted(fitting, key=lambda place: (len(self._of_gpu[place]), free[place]))
        return tuple(sorted(best[: _devices(request)]))

    def emptiest_gpus(self, request: Request, pool: Pool, free: Sequence[int]) -> Sequence[int]:
        """Those that a request should wait for, if too few are free."""
        best = sorted(pool.gpus, key=lambda place: (-free[place], len(self._of_gpu[place])))
        return best if request.all_gpus else best[: _devices(request)]

    def choose_cpus(
        self, count: int, pool: Pool, gpus: Sequence[int], free: Sequence[int]
    ) -> tuple[int, ...]:
        """How many to take from each zone, up to `count` in all.

        Cores that the fewest pools have go first. A pool counts less if the task has one of its
        GPUs already, so that the other pools keep cores to go with theirs.
        """
        entered = {name for place in gpus for name in self._of_gpu[place]}
        taken, pools = [0] * len(free), self._of_zone
        for zone in sorted(pool.zones, key=lambda z: (len(pools[z] - entered), len(pools[z]))):
            taken[zone] = min(free[zone], count)
            count -= taken[zone]
        return tuple(taken)

    @cached_property
    def _whole(self) -> Pool:
        return Pool("", tuple(range(self.offer.gpus)), tuple(range(len(self.offer.zones))))

    @cached_property
    def _of_gpu(self) -> list[set[str]]:
        return [{p.name for p in self.offer.pools if n in p.gpus} for n in self._whole.gpus]

    @cached_property
    def _of_zone(self) -> list[set[str]]:
        return [{p.name for p in self.offer.pools if n in p.zones} for n in self._whole.zones]


def _devices(request: Request) -> int:
    return -(-request.gpus // PARTS)
