"""Starts waiting tasks where there is room. Each pass looks only at what changed since the last."""

from itertools import chain

from pilot.server.entities.lane import Lane
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Group, Kind, Worker
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.placement.prefetch import Prefetcher
from pilot.server.placement.prospects import has_prospect, has_time_for_any
from pilot.server.placement.reservations import Reservations
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.chore import FEW_CLASSES, LONGEST_REST
from pilot.server.queueing.eligibility import may_start

_UNITS_PER_START = 8  # so that workers' reports are read as fast as tasks are started
_SHORT_WALK = 16  # classes that are tried one by one before a lane's shapes are asked


class Placer:
    def __init__(
        self, backlog: Backlog, registry: WorkerRegistry, dispatcher: RunDispatcher, units: int
    ) -> None:
        """`units` is the size of a slice, which bounds the starts on each kind in one turn."""
        self.partly_filled: list[Kind] = []  # whose other workers are left for the next turn
        self._at_once = max(units // _UNITS_PER_START, 1)
        self.reservations = Reservations(registry, dispatcher)
        self._prefetcher = Prefetcher(dispatcher)
        self._backlog = backlog
        self._registry = registry
        self._dispatcher = dispatcher
        self._reconsidered = 0.0
        self._walked = 0  # classes that were tried since then, far down their lanes

    def place(self, now: float) -> None:
        registry, backlog = self._registry, self._backlog
        idle: list[Worker] = []
        woken = list(backlog.woken)
        while registry.freed or registry.regrouped or backlog.woken or backlog.emptied:
            idle += self._pass(now)
        self._prefetcher.balance(idle, woken, now)

    def resume(self, now: float) -> None:
        """Lets the next `place` go on with the kinds that are `partly_filled`."""
        for kind in self.partly_filled:
            kind.is_partly_filled = False
        for kind in self._registry.kinds.values():  # others may have left tasks to those
            for entry in kind.own[:1]:
                self._backlog.woken[entry.task_class] = None
        self.partly_filled.clear()

    def reconsider(self, now: float) -> None:
        """Looks again at all that can change with time alone.

        It runs about once a second, and rests in proportion to the long walks that filling took.
        """
        if now >= self._reconsidered + min(self._walked / FEW_CLASSES, LONGEST_REST):
            self._reconsidered, self._walked = now, 0
            for group in self._registry.groups.values():
                self.reservations.renew(group, now)
            for kind in self._registry.kinds.values():
                for entry in (*kind.own[:1], *kind.guests[:1]):  # which wakes all behind it
                    self._backlog.woken[entry.task_class] = None
        self._prefetcher.recall_delayed(now)

    def _pass(self, now: float) -> list[Worker]:
        """Returns the freed workers that still have room."""
        registry, backlog, reservations = self._registry, self._backlog, self.reservations
        for task_class in backlog.emptied:
            for group in sorted(task_class.reserved, key=lambda group: group.name):
                reservations.renew(group, now)
        backlog.emptied.clear()
        for group in registry.regrouped:
            reservations.renew(group, now)
            reservations.claim_for_wide(group, now)
        registry.regrouped.clear()
        freed, registry.freed = list(registry.freed), {}
        woken, backlog.woken = backlog.woken, {}
        kinds = {kind: None for each in woken if each.waiting for kind in each.standing}
        # Plain workers first, to keep those with GPUs free.
        by_size = sorted(kinds, key=lambda kind: kind.traits.offer.gpus)
        for worker in freed:
            if worker.is_open and worker.kind not in kinds:
                self._fill(worker, worker.kind.own, now)
        for kind in by_size:
            self._fill_kind(kind, now)
        groups = {worker.group: None for worker in freed if worker.kind.wide or worker.kind.guests}
        for kind in by_size:
            if (kind.wide or kind.guests) and not kind.is_partly_filled:
                groups.update(dict.fromkeys(kind.groups))
        for group in groups:
            reservations.claim_for_wide(group, now)
            self._start_reserved(group, now)
        for group in groups:
            if not any(kind.is_partly_filled for kind in group.kinds):  # own work goes first
                self._lend(group, now)
        return [worker for worker in freed if worker.is_open]

    def _fill_kind(self, kind: Kind, now: float) -> None:
        """Fills the oldest workers first, so that later allocations fall idle and are released."""
        lane, index = kind.own, 0
        enough = self._dispatcher.last_run + self._at_once
        while lane and index < len(kind.open) and not kind.is_partly_filled:
            if self._dispatcher.last_run >= enough:
                kind.is_partly_filled = True
                self.partly_filled.append(kind)
                return
            worker = kind.workers[kind.open[index]]
            self._fill(worker, lane, now)
            index += index < len(kind.open) and kind.open[index] == worker.id

    def _lend(self, group: Group, now: float) -> None:
        may_lend = group.own_slots or not group.allocation
        if any(kind.guests and (may_lend or kind.traits.next_smaller_size) for kind in group.kinds):
            for worker in list(group.open.values()):
                lane = worker.kind.own
                is_late = len(lane) > _SHORT_WALK and not has_time_for_any(lane, worker, now)
                own = () if is_late else (entry.task_class for entry in lane)
                blocked = (each for each in own if may_start(each, worker, now))
                self._fill(worker, worker.kind.guests, now, next(blocked, None))

    def _fill(
        self, worker: Worker, lane: Lane, now: float, blocked: TaskClass | None = None
    ) -> None:
        """Starts tasks from the lane on one worker, in order, until nothing more fits.

        `blocked` is the first class that does not fit. Before a later class overtakes it, it gets a
        reservation, so that it cannot starve.
        """
        group, free, index = worker.group, worker.free, 0
        is_own, has_claimed, asks_at = lane is worker.kind.own, False, _SHORT_WALK
        if group.reservation:
            self.reservations.swap_in(worker, now)
        while index < len(lane) and free.cpus:
            task_class = lane[index].task_class
            if index == asks_at:
                # A later class that merely fits would still get `blocked` its reservation.
                must_start = has_claimed or not blocked
                if not has_prospect(lane, index, worker, now, must_start):
                    return
                self._walked += index if index > FEW_CLASSES else 0
                asks_at *= 2
            index += 1
            reservation = group.reservation
            if reservation and reservation.shuts_out(task_class, worker):
                return
            if not free.fits(task_class.request):
                if blocked is None and is_own and may_start(task_class, worker, now):
                    blocked = task_class
                continue
            if not may_start(task_class, worker, now):
                continue
            if self.partly_filled and self._has_plainer_room(task_class, worker.kind):
                continue
            if blocked and not has_claimed:
                has_claimed = True
                self.reservations.claim(group, blocked, now)
                reservation = group.reservation
                if free.pools and not may_start(task_class, worker, now):
                    continue  # the new reservation keeps what it would have taken
            if reservation and not reservation.admits(task_class, worker, now):
                continue
            if self._start(task_class, worker, now):
                index -= 1
            elif blocked is None and is_own:
                blocked = task_class

    def _has_plainer_room(self, task_class: TaskClass, kind: Kind) -> bool:
        """Whether later turns will place it on workers with fewer GPUs, if it fits there."""
        plainer = (
            each for each in self.partly_filled if each.traits.offer.gpus < kind.traits.offer.gpus
        )
        return any(task_class.standing.get(each) is Standing.OWN for each in plainer)

    def _start_reserved(self, group: Group, now: float) -> None:
        if reservation := group.reservation:
            task_class, workers = reservation.task_class, reservation.workers
            if task_class.waiting and all(w.free.fits(task_class.request) for w in workers):
                first = next(iter(workers))
                if may_start(task_class, first, now):
                    self._start(task_class, first, now)

    def _start(self, task_class: TaskClass, worker: Worker, now: float) -> bool:
        group, request = worker.group, task_class.request
        reservation = group.reservation
        chosen = {worker: None}
        if request.nodes > 1:
            if len(group.open) < request.nodes:
                return False
            is_reserved = reservation and reservation.task_class is task_class
            reserved = reservation.workers if reservation and is_reserved else ()
            for other in chain(reserved, group.open.values()):
                if (
                    other.free.fits(request)
                    and may_start(task_class, other, now)
                    and (not reservation or reservation.admits(task_class, other, now))
                ):
                    chosen[other] = None
                    if len(chosen) == request.nodes:
                        break
            else:
                return False
        self._dispatcher.start(task_class, sorted(chosen, key=_node_order), now)
        if task_class.reserved:
            if group in task_class.reserved and not chosen.keys().isdisjoint(_reserved(group)):
                self.reservations.drop(group)
            if len(task_class.reserved) > task_class.headroom:
                self._backlog.emptied.append(task_class)
        for way in task_class.ways if task_class.first.others else ():
            self._backlog.woken[way] = None  # a later way may have waited for this one to be full
            if len(way.reserved) > way.headroom:
                self._backlog.emptied.append(way)
        return True


def _reserved(group: Group) -> dict[Worker, None]:
    return group.reservation.workers if group.reservation else {}


def _node_order(worker: Worker) -> tuple[int, str, int]:
    """As a batch system lists them: cn2 before cn10."""
    return len(worker.profile.host), worker.profile.host, worker.id
