"""Whether a class may start on a worker, apart from free room and reservations."""

from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Worker

_TRAVEL = 0.1  # for the assignment to arrive
_LONGEST_DRAIN = 60.0


def may_start(task_class: TaskClass, worker: Worker, now: float) -> bool:
    standing = task_class.standing.get(worker.kind)
    if standing is None or not worker.is_usable:
        return False
    if standing is Standing.GUEST and worker.group.allocation and not worker.group.own_slots:
        return False
    if worker.deadline is not None and not has_time(task_class, worker, now):
        return False
    if task_class.limited and not _within_limits(task_class, worker):
        return False
    return task_class.avoid is None or not _has_better_node(task_class, worker)


def has_time(task_class: TaskClass, worker: Worker, start: float) -> bool:
    if worker.deadline is None:
        return True
    request, lifetime = task_class.request, worker.deadline - worker.joined
    needed = request.time_needed + _TRAVEL
    if request.time is None and request.min_time is None:
        # Nothing says how long it takes, so leave a margin, and go by its like if pq can buy more.
        needed += min(lifetime / 20, _LONGEST_DRAIN)
        if worker.group.allocation and task_class.pace and not request.signal_lead:
            needed = max(needed, min(task_class.pace * 1.1, lifetime / 2))
    return start + needed <= worker.deadline


def _within_limits(task_class: TaskClass, worker: Worker) -> bool:
    job = task_class.limited
    assert job is not None
    if task_class.headroom <= 0:
        return False
    most = job.template.value.max_per_node
    return most is None or sum(s.task_class.limited is job for s in worker.slots.values()) < most


def _has_better_node(task_class: TaskClass, worker: Worker) -> bool:
    """For a retry: another host if there is one, or else another worker."""
    assert task_class.avoid is not None
    failed_worker, failed_host = task_class.avoid
    if worker.profile.host != failed_host or task_class.request.nodes > 1:
        return False
    if worker.group.allocation and not worker.group.allocation.worked:
        return False  # it may have been bought for this retry, and so would the next one
    for kind, standing in task_class.standing.items():
        for other in kind.workers.values() if standing is Standing.OWN else ():
            if (
                other is worker
                or not other.is_usable
                or not has_time(task_class, other, other.heard)
            ):
                continue
            if other.profile.host != failed_host or worker.id == failed_worker:
                return True
    return False
