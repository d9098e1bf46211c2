"""What allocations cost, and how much of that tasks used."""

from collections.abc import Iterator
from itertools import pairwise

from autoalloc.allocation import Allocation
from pilot.protocol.views import Hours
from pilot.server.entities.worker import Group

_SAME_SHARE = 0.02

_Sample = tuple[float, float]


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


def lifetime(allocation: Allocation, now: float) -> tuple[float, float]:
    """From its start to the end of what was paid. Suspensions lie within."""
    assert allocation.started is not None
    length = allocation.seconds_paid(now) + allocation.seconds_suspended
    return allocation.started, allocation.started + length


def used_since(allocation: Allocation, used: float, since: float, now: float) -> float:
    """The part of `used` node-seconds after that time. Between two samples, use counts as even."""
    for (begin, before), (finish, after) in _steps(allocation, used, now):
        if since < finish:
            passed = max(since - begin, 0.0) / (finish - begin)
            return max(used - before - (after - before) * passed, 0.0)
    return 0.0


def _steps(allocation: Allocation, used: float, now: float) -> Iterator[tuple[_Sample, _Sample]]:
    start, end = lifetime(allocation, now)
    inner = [sample for sample in allocation.usage.samples if start < sample[0] < end]
    pairs = pairwise([(start, 0.0), *inner, (end, used)])
    return ((one, other) for one, other in pairs if other[0] > one[0])


def timeline(
    allocation: Allocation, used: float, since: float, now: float
) -> list[tuple[float, float, float]]:
    """The allocation's life as spans: start, end, and the share of it that tasks used."""
    spans: list[tuple[float, float, float]] = []
    for (begin, before), (finish, after) in _steps(allocation, used, now):
        if finish <= since:
            continue
        share = round(
            min(max((after - before) / (finish - begin) / allocation.order.nodes, 0), 1), 3
        )
        if spans and abs(spans[-1][2] - share) < _SAME_SHARE:
            begin, _, share = spans.pop()
        spans.append((max(begin, since), finish, share))
    return spans
