"""What is free now on one node. `mismatches` says whether a request could ever fit."""

from typing import NamedTuple

from pilot.model.matching import Offer, Request
from pilot.model.units import PARTS


class Share(NamedTuple):
    """What one slot has of a node's CPUs and GPUs."""

    cpus: int
    gpus: tuple[int, ...]  # places in the worker's list


class Capacity:
    __slots__ = ("cpus", "gpus", "mem", "resources", "total_cpus")

    def __init__(self, offer: Offer) -> None:
        assert offer.cpus is not None
        self.cpus = self.total_cpus = offer.cpus
        self.gpus = [PARTS] * offer.gpus  # free parts of each
        self.mem = float("inf") if offer.mem is None else offer.mem
        self.resources = dict(offer.resources)

    def copy(self) -> "Capacity":
        free = Capacity(Offer(self.total_cpus))
        free.cpus, free.gpus, free.mem = self.cpus, list(self.gpus), self.mem
        free.resources = dict(self.resources)
        return free

    def fits(self, request: Request) -> bool:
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
        return min(after.cpus, after.mem, *after.gpus, *after.resources.values()) >= 0

    def take(self, request: Request) -> Share:
        """Reserves capacity for a request that fits, and returns the share that it got."""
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
