"""Keeps workers free for a blocked task, so that a stream of smaller ones cannot starve it.

Each group holds at most one reservation. Another task may still start on a reserved worker if its
`--time` ends before the reserved task can start, or if it takes nothing that the latter needs.

A wide task (several nodes, or whole ones) may reserve while older small tasks of its priority are
still waiting. It then reserves only workers that run no wide task, so that wide and small tasks
alternate on them and neither starves.
"""

import math
from itertools import chain

from pilot.server.entities.reservation import Reservation
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Group, Worker
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.queueing.eligibility import has_time, may_start

_FEWEST_CANDIDATES = 16
_MOST_CLASSES_TRIED = 8


class Reservations:
    def __init__(self, registry: WorkerRegistry, dispatcher: RunDispatcher) -> None:
        self.startup_grace = 0.0
        self._registry = registry
        self._dispatcher = dispatcher

    def drop(self, group: Group) -> None:
        if reservation := group.reservation:
            group.reservation = None
            reservation.task_class.reserved.remove(group)
            self._registry.freed.update(reservation.workers)

    def renew(self, group: Group, now: float) -> None:
        """Chooses the workers of the group's reservation again."""
        if reservation := group.reservation:
            self.drop(group)
            self.claim(group, reservation.task_class, now, reservation.is_overtaking)

    def claim_for_wide(self, group: Group, now: float) -> None:
        if group.reservation and group.reservation.task_class.is_wide:
            return
        for kind in group.kinds:
            for entry in kind.wide[:_MOST_CLASSES_TRIED]:
                first = kind.own[0]
                overtakes = not first.task_class.is_wide
                if entry.rank > first.rank or self.claim(group, entry.task_class, now, overtakes):
                    break

    def claim(
        self, group: Group, task_class: TaskClass, now: float, overtakes: bool = False
    ) -> bool:
        held = group.reservation
        if held and (held.task_class is task_class or not held.yields_to(task_class)):
            return False
        nodes = task_class.request.nodes
        is_starting = bool(group.allocation and group.allocation.is_coming(now, self.startup_grace))
        # A starting allocation may have been bought for this very task.
        if task_class.headroom <= (0 if is_starting else len(task_class.reserved)):
            return False
        if len(group.workers) < nodes and not is_starting:
            return False
        chosen = self._choose(group, task_class, now, overtakes)
        if not chosen or (len(chosen) < nodes and not is_starting):
            return False
        self.drop(group)
        start = max(chosen.values()) if len(chosen) == nodes else math.inf
        group.reservation = Reservation(task_class, dict.fromkeys(chosen), start, overtakes)
        task_class.reserved.add(group)
        for worker in chosen:
            for slot in worker.slots.values():
                if len(slot.runs) > 1:
                    self._dispatcher.revoke(list(slot.runs)[1:])
        return True

    def swap_in(self, worker: Worker, now: float) -> None:
        """A worker that has become ready replaces a reserved one that is not."""
        reservation = worker.group.reservation
        if not reservation or reservation.is_overtaking or worker in reservation.workers:
            return
        task_class = reservation.task_class
        if worker.free.fits(task_class.request) and may_start(task_class, worker, now):
            for other in reservation.workers:
                if not other.free.fits(task_class.request):
                    del reservation.workers[other]
                    reservation.workers[worker] = self._registry.freed[other] = None
                    return

    def _choose(
        self, group: Group, task_class: TaskClass, now: float, overtakes: bool
    ) -> dict[Worker, float]:
        """The workers that will be free soonest, each with the latest time at which it will be."""
        nodes = task_class.request.nodes
        found: dict[Worker, tuple[float, float]] = {}
        for worker in chain(group.open.values(), group.workers.values()):
            if worker in found or task_class.standing.get(worker.kind) is not Standing.OWN:
                continue
            if overtakes and any(slot.task_class.is_wide for slot in worker.slots.values()):
                continue
            if may_start(task_class, worker, now):
                ready = worker.ready_at(task_class.request, now)
                if ready == math.inf or has_time(task_class, worker, ready):
                    # Without time limits, prefer recent tasks: old ones tend to run on.
                    oldest = min((s.runs[0].assigned for s in worker.slots.values()), default=now)
                    found[worker] = ready, -oldest
            if len(found) >= max(2 * nodes, _FEWEST_CANDIDATES):
                break
        return {worker: found[worker][0] for worker in sorted(found, key=found.__getitem__)[:nodes]}
