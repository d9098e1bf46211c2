"""Whether an allocation that was bought for wider tasks should run its queue's smaller ones.

It is *needed* while it runs a task of its own size, or while smaller ones nearly fill it. For
`idle_timeout` after that it is paid for anyway, and takes a task if that costs less than a new
allocation would. Later it takes only what ends before it would be released, so that a trickle of
small tasks cannot keep it alive.

A task of unknown length is assumed to be short. If a few small tasks last so long that running
them again elsewhere costs far less, the allocation is released under them, once at most for each.
"""

import math

from autoalloc.queue import Queue
from autoalloc.supply import Supply
from pilot.model.matching import Offer
from pilot.model.units import PARTS
from pilot.server.entities.run import Slot
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Group, Outlook

_NEARLY_FULL = 0.75
_BEARABLE = 2  # times the price of a new allocation; up to that, no task is ever moved
_LAST_PART = 0.1  # of a task; then it no longer helps to fill the allocation
_SHORTEST_OVERTIME = 300.0
_CLASSES_COUNTED = 64
_KEPT_PER_SLOT = 0.001  # seconds; so a large allocation is not walked in every turn


def is_worth_lending(task_class: TaskClass, group: Group, now: float) -> bool:
    allocation = group.allocation
    assert allocation
    if allocation.joined < allocation.order.nodes:
        return False  # the task that it was bought for has not had its chance
    queue, outlook = allocation.queue, _outlook(group, now)
    load = outlook.lasting + max(outlook.waiting, _nodes(task_class, group))
    if load >= _NEARLY_FULL * allocation.order.nodes:
        return True
    idle_ends = (allocation.spare_since or now) + queue.idle_timeout
    is_in_time = bool(group.own_slots) or now < idle_ends
    size = _bought_for(load, task_class.request.nodes, queue)
    length = task_class.expected_length
    if length is None:
        is_bearable = allocation.order.nodes <= _BEARABLE * size
        return is_in_time and (is_bearable or task_class.next_may_be_moved)
    paid_until = max(outlook.busy_until, idle_ends if is_in_time else now)
    price_here = allocation.order.nodes * (now + length - paid_until)
    return price_here <= (size * (length + queue.idle_timeout) if is_in_time else 0.0)


def is_full(group: Group, now: float) -> bool:
    assert group.allocation
    return _outlook(group, now).busy >= _NEARLY_FULL * group.allocation.order.nodes


def is_cheaper_to_move(group: Group, supply: Supply, now: float) -> bool:
    """True if only smaller tasks hold the allocation, and had better start again elsewhere."""
    allocation = group.allocation
    assert allocation
    queue, since = allocation.queue, allocation.spare_since or now
    overtime = now - since - queue.idle_timeout
    if overtime < _SHORTEST_OVERTIME or not (slots := _slots(group)):
        return False
    for slot in slots:
        if not slot.task_class.is_smaller_than(slot.worker.kind):
            return False
        if not slot.runs[0].task.may_be_moved:
            return False
    first_start = min(slot.runs[0].started or now for slot in slots)
    if queue.backfill and first_start < since:
        return False  # backfilled tasks may run to their end
    widest = max(slot.task_class.request.nodes for slot in slots)
    size = _bought_for(_outlook(group, now).busy, widest, queue)
    successor = supply.queues.get(queue.name)
    if allocation.order.nodes <= _BEARABLE * size or successor is None:
        return False
    if supply.obstacle(successor, size, now, without=[allocation]):
        return False
    # They are assumed to hold it for as long again, unless they must end sooner.
    rest = min(max(slot.expected_end(now) or math.inf for slot in slots) - now, overtime)
    wait = max(supply.latest_waits(queue.name), default=0.0)
    price_of_moving = size * (now - first_start + wait + queue.idle_timeout)
    return (allocation.order.nodes - size) * rest > _BEARABLE * price_of_moving


def _bought_for(load: float, nodes: int, queue: Queue) -> int:
    """How many nodes pq would buy for so many nodes' worth of tasks that span `nodes`."""
    size = queue.size_for(nodes) or nodes
    return max(math.ceil(load / size - 1e-9), 1) * size


def _outlook(group: Group, now: float) -> Outlook:
    if group.outlook and now <= group.outlook.kept_until:
        return group.outlook
    slots = _slots(group)
    ends = (slot.expected_end(now) or (now if slot.is_guest else math.inf) for slot in slots)
    waiting = {
        entry.task_class: None
        for kind in group.kinds
        for entry in kind.guests[:_CLASSES_COUNTED]
        if entry.task_class.is_smaller_than(kind)
    }
    shares = {slot: _share(slot.task_class, slot.worker.kind.traits.offer) for slot in slots}
    group.outlook = Outlook(
        busy=sum(shares.values()),
        lasting=sum(share for slot, share in shares.items() if not _is_ending(slot, now)),
        waiting=sum(max(each.headroom, 0) * _nodes(each, group) for each in waiting),
        busy_until=max(ends, default=now),
        kept_until=now + min(len(slots) * _KEPT_PER_SLOT, 1.0),
    )
    return group.outlook


def _is_ending(slot: Slot, now: float) -> bool:
    end, started = slot.expected_end(now), slot.runs[0].started or now
    return end is not None and end - now < _LAST_PART * (end - started)


def _slots(group: Group) -> list[Slot]:
    return [slot for worker in group.workers.values() for slot in worker.slots.values()]


def _nodes(task_class: TaskClass, group: Group) -> float:
    """How much of the group one such task takes."""
    return task_class.request.nodes * _share(task_class, next(iter(group.kinds)).traits.offer)


def _share(task_class: TaskClass, offer: Offer) -> float:
    request, job, offered = task_class.request, task_class.limited, dict(offer.resources)
    if request.all_cpus or request.all_gpus or not offer.cpus:
        return 1.0
    return max(
        request.cpus / offer.cpus,
        request.gpus / (offer.gpus * PARTS) if offer.gpus else 0.0,
        request.mem / offer.mem if offer.mem else 0.0,
        1 / ((job.template.value.max_per_node if job else None) or math.inf),
        *(amount / offered[name] for name, amount in request.resources if offered.get(name)),
    )
