"""What is free now on one node. `mismatches` says whether a request could ever fit."""

from typing import NamedTuple

from pilot.model.matching import Offer, Pool, Request
from pilot.model.units import PARTS
from pilot.server.entities.pools import Pools
from pilot.server.store.records import SlotRecord


class Share(NamedTuple):
    """What one slot has of a node's CPUs and GPUs."""

    cpus: int
    gpus: tuple[int, ...]  # places in the worker's list
    pool: str | None = None
    zones: tuple[int, ...] = ()  # on a worker with pools: how many of `cpus` are from each

    @classmethod
    def of(cls, slot: SlotRecord) -> "Share":
        return cls(slot.cpus, slot.gpus, slot.pool, slot.zones)


class Capacity:
    __slots__ = ("cpus", "gpus", "mem", "pools", "resources", "total_cpus", "zones")

    def __init__(self, offer: Offer) -> None:
        assert offer.cpus is not None
        self.cpus = self.total_cpus = offer.cpus
        self.gpus = [PARTS] * offer.gpus  # free parts of each
        self.mem = float("inf") if offer.mem is None else offer.mem
        self.resources = dict(offer.resources)
        self.pools = Pools(offer) if offer.pools else None
        self.zones = list(offer.zones)  # free CPUs of each

    def copy(self) -> "Capacity":
        free = Capacity(Offer(self.total_cpus))
        free.cpus, free.gpus, free.mem = self.cpus, list(self.gpus), self.mem
        free.resources = dict(self.resources)
        free.pools, free.zones = self.pools, list(self.zones)
        return free

    def with_all_cpus(self) -> "Capacity":
        """A copy in which no CPU is taken."""
        free = self.copy()
        free.cpus, free.zones = self.total_cpus, list(self.pools.offer.zones) if self.pools else []
        return free

    def within(self, pool: Pool) -> "Capacity":
        """What is free in one pool, as if that were a node. It is only for reading."""
        assert self.pools
        part = Capacity(Offer(self.pools.offer.cpus_in(pool)))
        part.cpus = sum(self.zones[zone] for zone in pool.zones)
        part.gpus = [self.gpus[place] for place in pool.gpus]
        part.mem, part.resources = self.mem, self.resources
        return part

    def fits(self, request: Request) -> bool:
        if self.pools:
            return self._pool_for(request) is not None
        if self.cpus < (self.total_cpus if request.all_cpus else request.cpus):
            return False
        if self.mem < request.mem:
            return False
        if request.all_gpus:
            if self.gpus.count(PARTS) < len(self.gpus):
                return False
        elif request.gpus >= PARTS:
            if self.gpus.count(PARTS) * PARTS < request.gpus:
                return False
        elif request.gpus and max(self.gpus, default=0) < request.gpus:
            return False
        for name, amount in request.resources:  # noqa: SIM110, as a generator costs time here
            if self.resources.get(name, 0) < amount:
                return False
        return True

    def has(self, request: Request, share: Share) -> bool:
        """Whether exactly this share is free."""
        after = self.copy()
        after.adjust(request, share, -1)
        return min(after.cpus, after.mem, *after.gpus, *after.zones, *after.resources.values()) >= 0

    def take(self, request: Request, room: "Capacity | None" = None) -> Share:
        """Reserves capacity for a request that fits, and returns the share that it got.

        On a worker with pools, `room` is the part of what is free that it is to come from.
        """
        if self.pools:
            share = (room or self)._choose_in_pool(request)
        else:
            cpus = self.total_cpus if request.all_cpus else request.cpus
            share = Share(cpus, self._choose_gpus(request))
        self.adjust(request, share, -1)
        return share

    def adjust(self, request: Request, share: Share, sign: int) -> None:
        """Give a share back (1), or take exactly this one (-1)."""
        self.cpus += sign * share.cpus
        self.mem += sign * request.mem
        for place in share.gpus:
            self.gpus[place] += sign * parts_of_each_gpu(request)
        for name, amount in request.resources:
            self.resources[name] += sign * amount
        if share.zones:
            for zone, cpus in enumerate(share.zones):
                self.zones[zone] += sign * cpus

    def leaves_room(self, request: Request, other: Request) -> bool:
        """True if starting `request` would take nothing that `other` needs."""
        if self.cpus - request.cpus < other.cpus:
            return False
        after = self.copy()
        after.take(request)
        uses_gpus = request.gpus or request.all_gpus
        contested = other._replace(
            gpus=other.gpus if uses_gpus else 0,
            all_gpus=other.all_gpus and bool(uses_gpus),
            mem=other.mem if request.mem else 0,
            resources=tuple(r for r in other.resources if r[0] in dict(request.resources)),
        )
        return after.fits(contested)

    def _pool_for(self, request: Request) -> Pool | None:
        assert self.pools
        return next((p for p in self.pools.open_to(request) if self.within(p).fits(request)), None)

    def _choose_in_pool(self, request: Request) -> Share:
        pool = self._pool_for(request)
        assert self.pools and pool
        gpus = self.pools.choose_gpus(request, pool, self.gpus)
        cpus = self.pools.offer.cpus_in(pool) if request.all_cpus else request.cpus
        zones = self.pools.choose_cpus(cpus, pool, gpus, self.zones)
        return Share(cpus, gpus, pool.name or None, zones)

    def _choose_gpus(self, request: Request) -> tuple[int, ...]:
        if request.all_gpus:
            return tuple(range(len(self.gpus)))
        if not request.gpus:
            return ()
        if request.gpus < PARTS:  # the fullest GPU that fits, to keep whole ones free
            return (min((free, n) for n, free in enumerate(self.gpus) if free >= request.gpus)[1],)
        whole = [place for place, free in enumerate(self.gpus) if free == PARTS]
        return tuple(whole[: request.gpus // PARTS])


def parts_of_each_gpu(request: Request) -> int:
    return PARTS if request.all_gpus else min(request.gpus, PARTS)
