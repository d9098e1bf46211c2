"""The waiting work as the planner sees it: what live workers will not take soon."""

import math
from collections.abc import Sequence
from itertools import islice

from autoalloc.planner import Absorbed, Want
from autoalloc.queue import Queue
from pilot.model.matching import Offer, Request, mismatches
from pilot.model.units import PARTS
from pilot.server.entities.capacity import Capacity
from pilot.server.entities.task_class import TaskClass
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.eligibility import can_serve
from pilot.server.queueing.routing import Router

_SHORTEST = 0.001
_SAMPLED_SLOTS = 64
_FIRST_LOOK = 2.0  # seconds in which tasks of unknown length may yet prove short

_Nodes = list[tuple[Capacity, int]]  # each with how many nodes are like it


class BacklogDemand:
    """The backlog as the planner's `Demand`. Each plan makes a new one."""

    def __init__(self, backlog: Backlog, router: Router) -> None:
        self.holds_until = math.inf  # when it may differ, though nothing has happened
        self._backlog = backlog
        self._router = router
        self._classes: dict[Want, TaskClass] = {}

    def wants(self, now: float) -> Sequence[Want]:
        waiting = [each for each in self._backlog.classes.values() if each.waiting and each.routes]
        for task_class in sorted(waiting, key=_urgency):
            task_class.since = task_class.since or now
            count = min(task_class.headroom, task_class.waiting - self._taken_soon(task_class, now))
            if count > 0 and not self._router.class_stuck(task_class, now):
                self._classes[Want(count, task_class.routes, task_class.since)] = task_class
        return list(self._classes)

    def absorb(self, queue: Queue, nodes: int, work: Sequence[tuple[Want, int]]) -> Absorbed:
        offer = self._router.offer_of(queue)._replace(nodes=nodes)
        # While the size of a queue's nodes is unknown, one allocation is assumed to take it all.
        empty = None if offer.cpus is None else [(Capacity(offer), nodes)]
        counts = []
        for want, count in work:
            task_class = self._classes[want]
            if mismatches(task_class.request, offer):
                count = 0
            elif empty:
                limited = task_class.limited
                most = limited.template.value.max_per_node if limited else None
                at_once = _pack(empty, task_class.request, count, most or count)
                count = min(count, at_once * _rounds(task_class, queue))
            counts.append(count)
        if not empty:
            return Absorbed(counts, 1.0)
        return Absorbed(counts, sum(_fullness(free, offer) * n for free, n in empty) / nodes)

    def _taken_soon(self, task_class: TaskClass, now: float) -> int:
        """How many of its tasks live workers will start within the queue's `idle_timeout`."""
        if not (task_class.slots or task_class.reserved):
            return 0
        queue = self._router.config.queues.get(task_class.routes[0][0])
        horizon = queue.idle_timeout if queue else 0.0
        reservations = (group.reservation for group in task_class.reserved)
        taken = float(sum(bool(each and each.start <= now + horizon) for each in reservations))
        sample = list(islice(task_class.slots, _SAMPLED_SLOTS))
        if not sample:
            return int(taken)
        ages = [now - (slot.runs[0].started or now) for slot in sample]
        if task_class.pace is None and max(ages) < _FIRST_LOOK:
            self.holds_until = now + _FIRST_LOOK
            return task_class.waiting
        length = max(_length(task_class), sum(ages) / len(ages))
        lasting = sum(
            slot.worker.is_usable and can_serve(task_class, slot.worker, now + horizon)
            for slot in sample
        )
        return int(taken + len(task_class.slots) * lasting / len(sample) * horizon / length)


def _length(task_class: TaskClass) -> float:
    """How long one of its tasks takes: as measured, or else its time limit."""
    if task_class.pace is not None:
        return max(task_class.pace, _SHORTEST)
    return max(task_class.request.time or math.inf, _SHORTEST)


def _rounds(task_class: TaskClass, queue: Queue) -> int:
    """How many tasks in a row one slot takes, before a second allocation would be worth having."""
    horizon = min(queue.idle_timeout, queue.task_time or math.inf)
    return max(int(horizon / _length(task_class)), 1)


def _urgency(task_class: TaskClass) -> tuple[int, ...]:
    request = task_class.request
    return (
        *(-task_class.priority, len(task_class.routes), -request.nodes, -request.all_cpus),
        *(-request.gpus, -request.cpus, task_class.first_job),
    )


def _pack(nodes: _Nodes, request: Request, count: int, per_node: int) -> int:
    """Takes room for up to `count` tasks, a layer of one share per node at a time."""
    placed = 0
    for _ in range(per_node):
        fitting = [index for index, (free, _) in enumerate(nodes) if free.fits(request)]
        tasks = min(sum(nodes[index][1] for index in fitting) // request.nodes, count - placed)
        if not tasks:
            break
        placed += tasks
        shares = tasks * request.nodes
        for index in fitting:
            free, alike = nodes[index]
            if shares < alike:
                nodes.append((free.copy(), alike - shares))
                nodes[index] = free, shares
            free.take(request)
            shares -= alike
            if shares <= 0:
                break
    return placed


def _fullness(free: Capacity, offer: Offer) -> float:
    return 1 - min(
        free.cpus / free.total_cpus,
        sum(free.gpus) / (offer.gpus * PARTS) if offer.gpus else 1,
        free.mem / offer.mem if offer.mem else 1,
    )
