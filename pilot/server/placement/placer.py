"""Starts waiting tasks where there is room. Each pass looks only at what changed since the last."""

from itertools import chain

from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Kind, Lane, Pool, Worker
from pilot.server.execution.dispatch import Runs
from pilot.server.execution.worker_registry import Fleet
from pilot.server.placement.prefetch import Prefetcher
from pilot.server.placement.reservations import Reservations
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.eligibility import may_start


class Placer:
    def __init__(self, backlog: Backlog, fleet: Fleet, runs: Runs) -> None:
        self.reservations = Reservations(fleet, runs)
        self._prefetcher = Prefetcher(runs)
        self._backlog = backlog
        self._fleet = fleet
        self._runs = runs

    def place(self, now: float) -> None:
        fleet, backlog = self._fleet, self._backlog
        idle: list[Worker] = []
        woken = list(backlog.woken)
        while fleet.freed or fleet.regrouped or backlog.woken or backlog.emptied:
            idle += self._pass(now)
        self._prefetcher.balance(idle, woken, now)

    def reconsider(self, now: float) -> None:
        """For what changes with time alone. Call about once a second, before `place`."""
        for pool in self._fleet.pools.values():
            self.reservations.renew(pool, now)
        for task_class in self._backlog.classes.values():
            if task_class.waiting:
                self._backlog.woken[task_class] = None
        self._prefetcher.recall_delayed(now)

    def _pass(self, now: float) -> list[Worker]:
        """Returns the freed workers that still have room."""
        fleet, backlog, reservations = self._fleet, self._backlog, self.reservations
        for task_class in backlog.emptied:
            for pool in sorted(task_class.reserved, key=lambda pool: pool.name):
                reservations.renew(pool, now)
        backlog.emptied.clear()
        for pool in fleet.regrouped:
            reservations.renew(pool, now)
            reservations.claim_for_wide(pool, now)
        fleet.regrouped.clear()
        freed, fleet.freed = list(fleet.freed), {}
        woken, backlog.woken = backlog.woken, {}
        kinds = {kind: None for each in woken if each.waiting for kind in each.standing}
        # Plain workers first, to keep those with GPUs free.
        by_size = sorted(kinds, key=lambda kind: kind.traits.offer.gpus)
        for worker in freed:
            if worker.is_open and worker.kind not in kinds:
                self._fill(worker, worker.kind.own, now)
        for kind in by_size:
            self._fill_kind(kind, kind.own, now)
        pools = {worker.pool: None for worker in freed if worker.kind.wide or worker.kind.guests}
        for kind in by_size:
            if kind.wide or kind.guests:
                pools.update(dict.fromkeys(kind.pools))
        for pool in pools:
            reservations.claim_for_wide(pool, now)
            self._start_reserved(pool, now)
        for pool in pools:
            self._lend(pool, now)
        return [worker for worker in freed if worker.is_open]

    def _fill_kind(self, kind: Kind, lane: Lane, now: float) -> None:
        """The oldest workers first, so that later allocations can fall idle and be released."""
        index = 0
        while lane and index < len(kind.open):
            worker = kind.workers[kind.open[index]]
            self._fill(worker, lane, now)
            index += index < len(kind.open) and kind.open[index] == worker.id

    def _lend(self, pool: Pool, now: float) -> None:
        if (pool.own_slots or not pool.allocation) and any(kind.guests for kind in pool.kinds):
            for worker in list(pool.open.values()):
                blocked = (each[3] for each in worker.kind.own if may_start(each[3], worker, now))
                self._fill(worker, worker.kind.guests, now, next(blocked, None))

    def _fill(
        self, worker: Worker, lane: Lane, now: float, blocked: TaskClass | None = None
    ) -> None:
        """`blocked` is the best class that could not start; whatever passes it must respect it."""
        pool, room, index = worker.pool, worker.room, 0
        is_own, has_claimed = lane is worker.kind.own, False
        if pool.reservation:
            self.reservations.swap_in(worker, now)
        while index < len(lane) and room.cpus:
            task_class = lane[index][3]
            index += 1
            reservation = pool.reservation
            if reservation and reservation.shuts_out(task_class, worker):
                return
            if not room.fits(task_class.request):
                if blocked is None and is_own and may_start(task_class, worker, now):
                    blocked = task_class
                continue
            if not may_start(task_class, worker, now):
                continue
            if blocked and not has_claimed:
                has_claimed = True
                self.reservations.claim(pool, blocked, now)
                reservation = pool.reservation
            if reservation and not reservation.admits(task_class, worker, now):
                continue
            if self._start(task_class, worker, now):
                index -= 1
            elif blocked is None and is_own:
                blocked = task_class

    def _start_reserved(self, pool: Pool, now: float) -> None:
        if reservation := pool.reservation:
            task_class, workers = reservation.task_class, reservation.workers
            if task_class.waiting and all(w.room.fits(task_class.request) for w in workers):
                first = next(iter(workers))
                if may_start(task_class, first, now):
                    self._start(task_class, first, now)

    def _start(self, task_class: TaskClass, worker: Worker, now: float) -> bool:
        pool, request = worker.pool, task_class.request
        reservation = pool.reservation
        crew = {worker: None}
        if request.nodes > 1:
            if len(pool.open) < request.nodes:
                return False
            is_reserved = reservation and reservation.task_class is task_class
            reserved = reservation.workers if reservation and is_reserved else ()
            for other in chain(reserved, pool.open.values()):
                if (
                    other.room.fits(request)
                    and may_start(task_class, other, now)
                    and (not reservation or reservation.admits(task_class, other, now))
                ):
                    crew[other] = None
                    if len(crew) == request.nodes:
                        break
            else:
                return False
        self._runs.start(task_class, sorted(crew, key=_node_order), now)
        if task_class.reserved:
            if pool in task_class.reserved and not crew.keys().isdisjoint(_reserved(pool)):
                self.reservations.drop(pool)
            if len(task_class.reserved) > task_class.headroom:
                self._backlog.emptied.append(task_class)
        return True


def _reserved(pool: Pool) -> dict[Worker, None]:
    return pool.reservation.workers if pool.reservation else {}


def _node_order(worker: Worker) -> tuple[int, str, int]:
    """As a batch system lists them: cn2 before cn10."""
    return len(worker.profile.host), worker.profile.host, worker.id
