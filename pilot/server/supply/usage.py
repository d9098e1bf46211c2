"""What allocations cost, and how much of that tasks used."""

from itertools import pairwise

from autoalloc.allocation import Allocation
from pilot.protocol.views import Hours
from pilot.server.entities.worker import Group

_SAME_SHARE = 0.02


def used_by_now(allocation: Allocation, group: Group | None, now: float) -> tuple[float, float]:
    """Node-seconds and GPU-seconds, those of running tasks included."""
    nodes, gpus = allocation.usage.node_seconds, allocation.usage.gpu_seconds
    for worker in group.workers.values() if group and group.slots else ():
        for slot in worker.slots.values():
            age = max(now - (slot.runs[0].started or now), 0.0)
            nodes += age * slot.node_share
            gpus += age * slot.gpus
    return nodes, gpus


def hours(paid_seconds: float, used_seconds: float) -> Hours:
    """Paid, used and idle hours. Use is capped, since batch systems round to whole seconds."""
    paid, used = paid_seconds / 3600, min(used_seconds, paid_seconds) / 3600
    return {"paid": paid, "used": used, "idle": paid - used}


def timeline(allocation: Allocation, used: float, now: float) -> list[tuple[float, float, float]]:
    """The allocation's life as spans: start, end, and the share of it that tasks used."""
    assert allocation.started is not None
    start, end = allocation.started, allocation.started + allocation.seconds_paid(now)
    inner = [sample for sample in allocation.usage.samples if start < sample[0] < end]
    spans: list[tuple[float, float, float]] = []
    for (begin, before), (finish, after) in pairwise([(start, 0.0), *inner, (end, used)]):
        if finish <= begin:
            continue
        share = round(
            min(max((after - before) / (finish - begin) / allocation.order.nodes, 0), 1), 3
        )
        if spans and abs(spans[-1][2] - share) < _SAME_SHARE:
            begin, _, share = spans.pop()
        spans.append((begin, finish, share))
    return spans
