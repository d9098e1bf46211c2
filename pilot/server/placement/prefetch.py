"""Queues short tasks behind running ones, to hide the round trip, and asks for them back."""

from collections.abc import Sequence
from itertools import islice

from pilot.server.entities.run import Slot
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Worker
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.queueing.eligibility import can_serve, cores_kept_for_gpus, may_start

_SHORT = 1.0  # seconds
_COVERED = 0.08  # how much work a slot holds in reserve, in seconds
_DEEPEST = 256
_DEEPEST_WHILE_FILLING = 2  # each turn opens more slots, whose long lines would make turns long
_MOST_PER_CLASS = 65536  # prefetched runs; the server needs seconds to handle that many


class Prefetcher:
    def __init__(self, dispatcher: RunDispatcher) -> None:
        self._dispatcher = dispatcher

    def balance(self, idle: Sequence[Worker], woken: Sequence[TaskClass], now: float) -> None:
        """After placement, tops up slots, and recalls prefetched runs that could start sooner.

        `idle` are the workers that still have room, and `woken` the classes that got new tasks.
        """
        dispatcher = self._dispatcher
        if idle or woken:
            for task_class in list(dispatcher.prefetching):
                if not task_class.chains:
                    del dispatcher.prefetching[task_class]
                elif any(_outranks(other, task_class) for other in woken):
                    for slot in task_class.chains:
                        self._recall(slot, 1)
                elif not task_class.waiting:
                    self._share_out(task_class, idle, now)
        advanced, dispatcher.advanced = dispatcher.advanced, {}
        for slot in advanced:
            if slot.runs and slot.task_class.waiting:
                self._top_up(slot, now)

    def recall_delayed(self, now: float) -> None:
        """Recalls the prefetched runs that are stuck behind a task that has proved long."""
        for task_class in self._dispatcher.prefetching:
            for slot in task_class.chains:
                age = now - (slot.runs[0].started or now)
                if age > _SHORT or not slot.worker.is_usable or slot.worker.throttle:
                    self._recall(slot, 1)

    def _top_up(self, slot: Slot, now: float) -> None:
        task_class, worker = slot.task_class, slot.worker
        pace, lane, reservation = task_class.turnover, worker.kind.own, worker.group.reservation
        if not pace.count or pace.mean > _SHORT or not task_class.may_prefetch:
            return
        if not worker.is_usable or worker.throttle:
            return
        if reservation and worker in reservation.workers:
            return
        if worker.kind.for_gpus and cores_kept_for_gpus(task_class, worker, now):
            return
        if slot.runs[-1].is_revoked or slot.runs[0].is_void or task_class.avoid:
            return
        if now - (slot.runs[0].started or now) > _SHORT:
            return
        if not can_serve(task_class, worker, now + 2 * _SHORT):
            return
        slots = len(task_class.slots)
        fair_share = task_class.waiting // slots + 1
        deepest = _DEEPEST_WHILE_FILLING if worker.kind.is_partly_filled else _DEEPEST
        depth = min(int(_COVERED / (pace.mean + 1e-6)) + 1, deepest, _MOST_PER_CLASS // slots)
        for _ in range(min(depth + 1 - len(slot.runs), fair_share)):
            if not lane or lane[0].task_class is not task_class:
                return
            self._dispatcher.prefetch(slot, now)

    def _share_out(self, task_class: TaskClass, idle: Sequence[Worker], now: float) -> None:
        request = task_class.request
        openings = sum(
            worker.free.cpus // request.cpus
            for worker in dict.fromkeys(idle)
            if worker.free.fits(request)
            and may_start(task_class, worker, now)
            and not (worker.group.reservation and worker in worker.group.reservation.workers)
        )
        holders = (slot for slot in task_class.chains if not slot.runs[1].is_revoked)
        for slot in islice(holders, openings):
            held = sum(not run.is_revoked for run in islice(slot.runs, 1, None))
            self._recall(slot, 1 + held // 2)

    def _recall(self, slot: Slot, kept: int) -> None:
        self._dispatcher.revoke(islice(slot.runs, kept, None))


def _outranks(woken: TaskClass, prefetched: TaskClass) -> bool:
    return (
        woken.waiting > 0
        and woken.priority > prefetched.priority
        and not woken.standing.keys().isdisjoint(prefetched.standing)
    )
