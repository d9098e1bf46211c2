"""Whether a class may start on a worker now, leaving aside free capacity and reservations."""

from collections import Counter
from collections.abc import Container
from enum import Enum, auto

from pilot.model.units import PARTS
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Group, Worker
from pilot.server.queueing.lending import is_worth_lending
from pilot.server.queueing.pool_room import Room, find_room

_CLASSES_TRIED = 8


class Obstacle(Enum):
    """Placement and `pq why` both go by these, so they cannot disagree."""

    NOT_ROUTED_HERE = auto()
    WORKER_UNUSABLE = auto()
    WORKER_OUTDATED = auto()
    WORKER_THROTTLED = auto()
    NO_WALLTIME = auto()
    NOTHING_TO_BACKFILL = auto()  # guests alone must not keep an allocation alive
    NOT_WORTH_LENDING = auto()
    MAX_PARALLEL = auto()
    MAX_PER_NODE = auto()
    COUNTER = auto()
    FAILED_HERE = auto()
    KEPT_FOR_GPUS = auto()
    EARLIER_WAY = auto()
    KEPT_IN_POOL = auto()


def may_start(task_class: TaskClass, worker: Worker, now: float) -> bool:
    return obstacle(task_class, worker, now) is None


def obstacle(task_class: TaskClass, worker: Worker, now: float) -> Obstacle | None:
    found = _obstacle_of_this_way(task_class, worker, now)
    if found is None and task_class.first is not task_class:
        earlier = task_class.ways[: task_class.request.alternative]
        return Obstacle.EARLIER_WAY if any(_can_start(way, now) for way in earlier) else None
    return found


def _can_start(task_class: TaskClass, now: float) -> bool:
    ready: Counter[Group] = Counter()
    for kind in task_class.standing:
        for worker in map(kind.workers.__getitem__, kind.open):
            has_room = _has_room(task_class, worker, now)
            if has_room and not _obstacle_of_this_way(task_class, worker, now):
                ready[worker.group] += 1
                if ready[worker.group] == task_class.request.nodes:
                    return True
    return False


def _obstacle_of_this_way(task_class: TaskClass, worker: Worker, now: float) -> Obstacle | None:
    if found := _obstacle_of_any_attempt(task_class, worker, now):
        return found
    if task_class.avoid and _has_better_node(task_class, worker, now):
        return Obstacle.FAILED_HERE
    if worker.free.pools:
        return Obstacle.KEPT_IN_POOL if room_for(task_class, worker, now).kept_for else None
    if worker.kind.for_gpus and worker.free.fits(task_class.request):
        kept = cores_kept_for_gpus(task_class, worker, now)
        return Obstacle.KEPT_FOR_GPUS if worker.free.cpus - task_class.request.cpus < kept else None
    return None


def room_for(task_class: TaskClass, worker: Worker, now: float) -> Room:
    """What the class may take of a worker that has pools."""
    return find_room(task_class, worker, now, _obstacle_of_any_attempt)


def cores_kept_for_gpus(task_class: TaskClass, worker: Worker, now: float) -> int:
    """How many cores a task without GPUs must leave, so that waiting tasks can use idle GPUs."""
    request = task_class.request
    if request.gpus or task_class.is_wide or worker.group in task_class.reserved:
        return 0
    if not any(worker.free.gpus):
        return 0
    free = worker.free.with_all_cpus()
    for entry in worker.kind.for_gpus[:_CLASSES_TRIED]:
        other = entry.task_class
        is_due = other.priority >= task_class.priority and free.fits(other.request)
        if is_due and not other.avoid and other.first is other and may_start(other, worker, now):
            each = other.request.gpus
            fitting = sum(parts // min(each, PARTS) for parts in free.gpus) // max(each // PARTS, 1)
            return min(fitting, other.headroom) * other.request.cpus
    return 0


def _obstacle_of_any_attempt(task_class: TaskClass, worker: Worker, now: float) -> Obstacle | None:
    standing = task_class.standing.get(worker.kind)
    if standing is None:
        return Obstacle.NOT_ROUTED_HERE
    if not worker.is_usable:
        return Obstacle.WORKER_UNUSABLE
    if not task_class.needs <= worker.features:
        return Obstacle.WORKER_OUTDATED
    if worker.throttle and len(worker.slots) >= worker.throttle.most:
        return Obstacle.WORKER_THROTTLED
    if worker.deadline is not None and not has_time(task_class, worker, now):
        return Obstacle.NO_WALLTIME
    if standing is not Standing.OWN and (allocation := worker.group.allocation):
        if standing is Standing.GUEST and not worker.group.own_slots:
            return Obstacle.NOTHING_TO_BACKFILL
        is_backfill = standing is Standing.GUEST or (
            allocation.queue.backfill and worker.group.own_slots
        )
        if not is_backfill and not is_worth_lending(task_class, worker.group, now):
            return Obstacle.NOT_WORTH_LENDING
    if task_class.counters and task_class.counters.room(task_class) <= 0:
        return Obstacle.COUNTER
    if job := task_class.limited:
        if task_class.own_headroom <= 0:
            return Obstacle.MAX_PARALLEL
        most = job.template.value.max_per_node
        if most and job.on_hosts and job.on_hosts[worker.node] >= most:
            return Obstacle.MAX_PER_NODE
        troubled = job.throttle.troubled if job.throttle else ()
        if worker.id in troubled and _has_untroubled_worker(task_class, troubled, now):
            return Obstacle.FAILED_HERE
    return None


def has_time(task_class: TaskClass, worker: Worker, start: float) -> bool:
    return worker.has_time(task_class.request, start, task_class.pace)


def can_serve(task_class: TaskClass, worker: Worker, start: float) -> bool:
    """Whether the worker could run the class's tasks from `start` on, once it is free."""
    return task_class.needs <= worker.features and has_time(task_class, worker, start)


def _has_untroubled_worker(task_class: TaskClass, troubled: Container[int], now: float) -> bool:
    """A mount may hang on one node alone, so a held job tries the others that have room."""
    return task_class.request.nodes == 1 and any(
        other.id not in troubled
        and not other.group.reservation
        and other.free.fits(task_class.request)
        and not _obstacle_of_any_attempt(task_class, other, now)
        for kind in task_class.standing
        for other in map(kind.workers.__getitem__, kind.open)
    )


def _has_better_node(task_class: TaskClass, worker: Worker, now: float) -> bool:
    """True if a retry should go to another host, or failing that to another worker.

    It waits for a busy one only if other work keeps this worker from idling meanwhile.
    """
    assert task_class.avoid is not None
    failed_worker, failed_host = task_class.avoid
    if worker.profile.host != failed_host or task_class.request.nodes > 1:
        return False
    may_wait = _has_other_work(worker, now)
    for kind, standing in task_class.standing.items():
        for other in kind.workers.values() if standing is Standing.OWN else ():
            is_better = other.profile.host != failed_host or worker.id == failed_worker
            if other is worker or not is_better:
                continue
            is_able = not _obstacle_of_any_attempt(task_class, other, now)
            if is_able and (may_wait or _has_room(task_class, other, now)):
                return True
    return False


def _has_room(task_class: TaskClass, worker: Worker, now: float) -> bool:
    reservation = worker.group.reservation
    fits = worker.free.fits(task_class.request)
    return fits and (not reservation or reservation.admits(task_class, worker, now))


def _has_other_work(worker: Worker, now: float) -> bool:
    return any(
        not other.avoid
        and other.request.nodes == 1
        and _has_room(other, worker, now)
        and may_start(other, worker, now)
        for other in (entry.task_class for entry in worker.kind.own[:_CLASSES_TRIED])
    )
