"""Shares a task's CPUs and GPUs out among its steps, which Slurm would all start at once.

A step holds a lock on one byte of a file for each CPU and GPU that it takes, until its srun ends.
"""

import fcntl
import itertools
import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pilot.worker.wrappers.binding import near_gpu
from pilot.worker.wrappers.calling import Failure
from pilot.worker.wrappers.shares import Share
from pilot.worker.wrappers.steps import Step

_GATE, _TURNS, _CPUS, _GPUS = range(4)  # the file's regions
_PLACES = 1 << 16  # of each node in a region
_PAUSE = 0.1


class Seat(NamedTuple):
    """What a step has on one node, as places in its share."""

    node: int
    cores: Sequence[int]
    gpus: Sequence[int]


class Seats:
    def __init__(self, shares: Sequence[Share], mark_file: str) -> None:
        """`mark_file` is the task's on this node. The worker removes what is put beside it."""
        self._shares = shares
        os.makedirs(f"{mark_file}.seats", exist_ok=True)
        self._file = os.open(f"{mark_file}.seats/locks", os.O_RDWR | os.O_CREAT, 0o600)
        os.set_inheritable(self._file, True)

    def take(self, step: Step) -> list[Seat]:
        if not step.waits:
            turn = next(n for n in itertools.count() if self._lock(_TURNS, 0, n))
            return self._shared(step, turn)
        # Steps wait in line at the gate, so that a large one is not starved by small ones.
        if step.patience == math.inf:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._offset(_GATE, 0, 0))
        deadline = time.monotonic() + step.patience
        while not (self._lock(_GATE, 0, 0) and (seats := self._own(step))):
            if time.monotonic() > deadline:
                raise Failure("other steps have the CPUs or GPUs that it needs.")
            time.sleep(_PAUSE)
        self._unlock(_GATE, 0, [0])
        return seats

    def _shared(self, step: Step, turn: int) -> list[Seat]:
        """For a step that waits for none: steps that run at once go round the nodes and CPUs."""
        lap, first = divmod(turn * step.nodes, len(step.allowed))
        order = [*step.allowed[first:], *step.allowed[:first]]
        seats = []
        for position, node in enumerate(_chosen(step, order)):
            share = self._shares[node]
            cores, gpus = self._amounts(step, position, share)
            free = _rotated(share.size, lap * cores), _rotated(len(share.gpus), lap * gpus)
            seats.append(_seat(node, share, step.ranks_on(position), cores, gpus, *free))
        return seats

    def _own(self, step: Step) -> list[Seat] | None:
        """Takes free CPUs and GPUs on the emptiest nodes, or nothing if too few are free."""
        counts_cpus, counts_gpus = bool(step.cpus_per_rank), step.gpus_on(0) is not None
        free = {
            node: (
                self._free(_CPUS, node, self._shares[node].size, counts_cpus),
                self._free(_GPUS, node, len(self._shares[node].gpus), counts_gpus),
            )
            for node in step.allowed
        }
        needs = {node: self._amounts(step, 0, self._shares[node], False) for node in step.allowed}
        order = sorted(
            step.allowed,
            key=lambda n: (
                len(free[n][0]) < needs[n][0] or len(free[n][1]) < needs[n][1],
                self._shares[n].size - len(free[n][0]),
                -len(free[n][1]),
            ),
        )
        seats = []
        for position, node in enumerate(_chosen(step, order)):
            share = self._shares[node]
            cores, gpus = self._amounts(step, position, share)
            if cores > len(free[node][0]) or gpus > len(free[node][1]):
                return None
            seats.append(_seat(node, share, step.ranks_on(position), cores, gpus, *free[node]))
        for seat in seats:
            for place in seat.cores if counts_cpus else ():
                self._lock(_CPUS, seat.node, place)
            for place in seat.gpus if counts_gpus else ():
                self._lock(_GPUS, seat.node, place)
        return seats

    def _amounts(
        self, step: Step, position: int, share: Share, capped: bool = True
    ) -> tuple[int, int]:
        cores = step.ranks_on(position) * step.cpus_per_rank or share.size
        gpus = step.gpus_on(position)
        gpus = len(share.gpus) if gpus is None else gpus
        return (min(cores, share.size), min(gpus, len(share.gpus))) if capped else (cores, gpus)

    def _free(self, region: int, node: int, count: int, is_counted: bool) -> list[int]:
        if not is_counted:
            return list(range(count))
        free = [place for place in range(count) if self._lock(region, node, place)]
        self._unlock(region, node, free)
        return free

    def _lock(self, region: int, node: int, place: int) -> bool:
        try:
            fcntl.lockf(
                self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._offset(region, node, place)
            )
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, region: int, node: int, places: Iterable[int]) -> None:
        for place in places:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._offset(region, node, place))

    def _offset(self, region: int, node: int, place: int) -> int:
        return (region * len(self._shares) + node) * _PLACES + place


def _chosen(step: Step, order: Sequence[int]) -> list[int]:
    """The nodes that it names, then the first of `order`, as Slurm will number them."""
    return sorted(list(dict.fromkeys([*step.required, *order]))[: step.nodes])


def _rotated(count: int, first: int) -> list[int]:
    return [(first + n) % count for n in range(count)]


def _seat(
    node: int,
    share: Share,
    ranks: int,
    cores: int,
    gpus: int,
    free_cores: Sequence[int],
    free_gpus: Sequence[int],
) -> Seat:
    """Picks so many of the free places, each rank's cores near its GPU if that is known."""
    own_gpus, left = sorted(free_gpus[:gpus]), list(free_cores)
    if cores == share.size or not (share.is_near and 0 < gpus <= ranks <= cores):
        return Seat(node, sorted(left[:cores]), own_gpus)
    picked: list[int] = []
    for rank in range(ranks):
        near = near_gpu(share, own_gpus[rank * gpus // ranks])
        best = sorted(left, key=near.__contains__, reverse=True)[: cores // ranks]
        picked += best
        left = [place for place in left if place not in best]
    return Seat(node, picked, own_gpus)
