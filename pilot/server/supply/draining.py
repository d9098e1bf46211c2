"""Replaces allocations that are outdated or have lost a worker, once they are in the way.

One with workers of an older release goes on with the work that it understands. It is *drained*
while the next task in its line needs a feature that it lacks, if it can take no other waiting task,
or if a cap leaves no room for its replacement. It then starts nothing, and is released as soon as
it is idle.
One that has lost a worker is drained if a task needs more, and a cap leaves no room for another.
"""

from autoalloc.allocator import Allocator
from autoalloc.queue import Queue
from autoalloc.supply import Supply
from pilot.protocol import features
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Group
from pilot.server.execution.worker_registry import WorkerRegistry


def drain(registry: WorkerRegistry, allocator: Allocator, now: float) -> None:
    outdated = dict.fromkeys(worker.group for worker in registry.lacking_features)
    for group in registry.groups.values():
        if group.allocation is None:
            continue  # workers that were started by hand are their owner's to replace
        is_short = allocator.is_short_handed(group.allocation, now)
        if not (is_short or group in outdated or next(iter(group.workers.values())).draining):
            continue
        if any(worker.peer is None for worker in group.workers.values()):
            continue  # what they can do is certain only once they have reconnected
        too_few = _why_too_few(group, allocator.supply, now) if is_short else None
        reason = too_few or _why_drain(group, allocator.supply, now)
        for worker in group.workers.values():
            if worker.draining != reason:
                worker.draining = reason
                registry.review(worker)
        if too_few and not group.slots:
            why = "some of its nodes had no worker"
            allocator.release(group.allocation, why, now, at_fault=True)
        elif reason and not group.slots:
            # If even this server's own purchases are outdated, buying more cannot help. So they
            # count as failed starts, which pause the queue.
            is_new = not group.allocation.adopted
            advice = ": upgrade the pq that this queue's nodes run" if is_new else ""
            why = f"its workers were outdated{advice}"
            allocator.release(group.allocation, why, now, at_fault=is_new)


def _why_too_few(group: Group, supply: Supply, now: float) -> str | None:
    for entry in sorted(entry for kind in group.kinds for entry in kind.wide):
        waiting, nodes = entry.task_class, entry.task_class.request.nodes
        if nodes <= len(group.workers) or waiting.headroom <= 0 or waiting.reserved:
            continue
        routes = _routes(waiting, supply)
        can_pay = not all(supply.why_not_spend(queue, size, now) for queue, size in routes)
        if can_pay and _waits_for_a_place(waiting, supply, now):
            return f"to be replaced, as job {waiting.first_job} needs {nodes} nodes"
    return None


def _why_drain(group: Group, supply: Supply, now: float) -> str | None:
    line = sorted(entry for kind in group.kinds for entry in kind.own)
    waiting = [entry.task_class for entry in line if entry.task_class.headroom > 0]
    if not waiting or _understands(group, waiting[0]):
        return None
    if all(supply.why_not_spend(queue, size, now) for queue, size in _routes(waiting[0], supply)):
        return None  # no replacement would come
    has_other_work = any(_understands(group, task_class) for task_class in waiting)
    if has_other_work and not _waits_for_a_place(waiting[0], supply, now):
        return None
    needs = waiting[0].needs
    missing = {need for worker in group.workers.values() for need in needs - worker.features}
    return f"to be replaced, as job {waiting[0].first_job} needs {features.listed(missing)}"


def _understands(group: Group, task_class: TaskClass) -> bool:
    able = sum(task_class.needs <= worker.features for worker in group.workers.values())
    return able >= min(task_class.request.nodes, len(group.workers))


def _waits_for_a_place(task_class: TaskClass, supply: Supply, now: float) -> bool:
    """True if nothing runs the class or is on its way for it, and none of its queues may buy."""
    grace = supply.settings.startup_grace
    coming = (each.route for each in supply.live.values() if each.is_coming(now, grace))
    if task_class.slots or any(route in task_class.routes for route in coming):
        return False
    return all(supply.obstacle(queue, size, now) for queue, size in _routes(task_class, supply))


def _routes(task_class: TaskClass, supply: Supply) -> list[tuple[Queue, int]]:
    return [
        (supply.queues[name], size) for name, size in task_class.routes if name in supply.queues
    ]
