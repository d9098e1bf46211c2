"""Whether a class may start on a worker now, leaving aside free capacity and reservations."""

from collections.abc import Container
from enum import Enum, auto

from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Worker


class Obstacle(Enum):
    """Placement and `pq why` both go by these, so they cannot disagree."""

    NOT_ROUTED_HERE = auto()
    WORKER_UNUSABLE = auto()
    WORKER_OUTDATED = auto()
    WORKER_THROTTLED = auto()
    NO_WALLTIME = auto()
    NOTHING_TO_BACKFILL = auto()  # guests alone must not keep an allocation alive
    MAX_PARALLEL = auto()
    MAX_PER_NODE = auto()
    FAILED_HERE = auto()


def may_start(task_class: TaskClass, worker: Worker, now: float) -> bool:
    return obstacle(task_class, worker, now) is None


def obstacle(task_class: TaskClass, worker: Worker, now: float) -> Obstacle | None:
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
    if standing is Standing.GUEST and worker.group.allocation and not worker.group.own_slots:
        return Obstacle.NOTHING_TO_BACKFILL
    if job := task_class.limited:
        if task_class.headroom <= 0:
            return Obstacle.MAX_PARALLEL
        most = job.template.value.max_per_node
        if most and sum(slot.task_class.limited is job for slot in worker.slots.values()) >= most:
            return Obstacle.MAX_PER_NODE
        troubled = job.throttle.troubled if job.throttle else ()
        if worker.id in troubled and _has_untroubled_worker(task_class, troubled, now):
            return Obstacle.FAILED_HERE
    if task_class.avoid and _has_better_node(task_class, worker):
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
        and may_start(task_class, other, now)
        for kind in task_class.standing
        for other in map(kind.workers.__getitem__, kind.open)
    )


def _has_better_node(task_class: TaskClass, worker: Worker) -> bool:
    """True if a retry should wait for another host, or failing that for another worker."""
    assert task_class.avoid is not None
    failed_worker, failed_host = task_class.avoid
    if worker.profile.host != failed_host or task_class.request.nodes > 1:
        return False
    if worker.group.allocation and not worker.group.allocation.worked:
        # An unused allocation may have been bought for this retry. Refusing it would only buy
        # another, which the batch system may well put on the same host.
        return False
    for kind, standing in task_class.standing.items():
        for other in kind.workers.values() if standing is Standing.OWN else ():
            is_able = other.is_usable and can_serve(task_class, other, other.heard)
            is_better = other.profile.host != failed_host or worker.id == failed_worker
            if other is not worker and is_able and is_better:
                return True
    return False
