"""Which allocations to release: those that are of no use, and idle ones that are in the way."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from autoalloc.allocation import Allocation
from autoalloc.planner import Plan
from autoalloc.supply import Supply

MOMENT = 2.0  # seconds for which even one that is in the way may idle, as between a script's tasks

_TEST_PATIENCE = 30.0
_LEAST_PATIENCE = 0.1  # of `idle_timeout`, so that a short lull does not flood the batch system


class Release(NamedTuple):
    why: str
    at_fault: bool = False
    was_early: bool = False


def why_useless(
    allocation: Allocation, supply: Supply, plan: Plan, worker_timeout: float, now: float
) -> Release | None:
    queue = supply.queues.get(allocation.queue.name, allocation.queue)
    patience = max(queue.idle_timeout, _TEST_PATIENCE if allocation.is_test else 0.0)
    grace = supply.settings.startup_grace
    is_needed, is_coming = allocation.last_needed >= now, allocation.is_coming(now, grace)
    idle = allocation.idle_since is not None and now - allocation.idle_since >= patience
    left = None if allocation.queue.walltime else supply.budget_left(queue, now)
    if left is not None and left <= 0:
        return Release("its queue's budget is spent")
    if not allocation.workers and allocation.awaits_workers(now, worker_timeout):
        return None
    if not allocation.workers and allocation.joined and (allocation.last_loss or not is_coming):
        return Release("its workers were lost", allocation.at_fault)
    if is_coming:
        unneeded = not is_needed and now - allocation.last_needed >= patience
        is_useless = unneeded and (idle or not allocation.joined)
        return Release("no waiting work needed it") if is_useless else None
    if not allocation.joined:
        return Release(f"no worker joined within {grace:.0f}s", at_fault=True)
    if is_needed or allocation.idle_since is None:
        return None
    is_ahead = not allocation.worked and allocation.needed_at is not None
    is_excused = allocation.is_suspended or (is_ahead and _is_too_short(allocation, plan, now))
    if not allocation.worked and plan.has_work_for(allocation) and not is_excused:
        return Release("the waiting work did not fit its workers", at_fault=True) if idle else None
    if is_ahead:
        return Release("it started too long before the work that was expected", was_early=True)
    if not idle:
        if not allocation.is_test and _is_quickly_replaced(allocation, supply, patience, now):
            return Release("it was idle beside another, and its queue starts new ones quickly")
        return None
    if allocation.is_suspended:
        return Release("it was suspended while idle")
    if allocation.workers < allocation.joined:
        return Release("it had lost a node's worker, and the rest were idle")
    return Release("it was idle")


def in_the_way(
    supply: Supply, plan: Plan, on_hold: Collection[str], now: float
) -> Iterator[tuple[Allocation, str]]:
    """Unused allocations that keep needed ones from starting. Release each before the next."""
    live = list(supply.live.values())
    spare = [a for a in live if a.queue.name not in on_hold and _is_spare(a, supply, plan, now)]
    if not spare:
        return
    for pending in live:
        if pending.held_up_by and pending.last_awaited >= now and pending.released is None:
            for each in spare:
                if each.order.token in pending.held_up_by:
                    pending.has_displaced = True
                    yield each, f"it was idle, and kept {pending.order.id} from starting"
    for name, nodes in plan.hindered:
        queue = supply.queues[name]
        why = f"it was unused, and kept {name} from buying what waiting work needs"
        gone = [each for each in live if each.released is not None]
        others = [each for each in spare if each.released is None]
        if supply.account(name).at_cap:
            if not any(each.queue.site == queue.site for each in gone):
                yield from [(each, why) for each in others if each.queue.site == queue.site][:1]
        elif not supply.obstacle(queue, nodes, now, without=gone + others):
            for each in list(others):  # keep those that are not in the way, the latest first
                rest = [other for other in others if other is not each]
                if not supply.obstacle(queue, nodes, now, without=gone + rest):
                    others = rest
            yield from ((each, why) for each in others)


def _is_quickly_replaced(
    allocation: Allocation, supply: Supply, patience: float, now: float
) -> bool:
    """True if it has idled for longer than a new one takes to start, and is not the last.

    Idling only saves the wait for the next allocation. Where that is short, one will do.
    """
    since = allocation.idle_since
    if since is None or now - since < _LEAST_PATIENCE * patience:
        return False
    if allocation.workers < allocation.joined:
        return False
    wait = supply.longest_wait(allocation.queue, allocation.order.nodes, now)
    return now - since >= wait and any(
        other is not allocation
        and other.route == allocation.route
        and other.workers >= other.order.nodes
        and other.released is None
        and not other.is_suspended
        and (other.idle_since is None or other.idle_since >= since)
        and other.time_left(now) >= patience
        for other in supply.live.values()
    )


def _is_spare(allocation: Allocation, supply: Supply, plan: Plan, now: float) -> bool:
    if allocation.is_test or allocation.released is not None:
        return False
    if allocation.is_coming(now, supply.settings.startup_grace):
        return not allocation.joined and now - allocation.last_awaited >= MOMENT
    if allocation.idle_since is None or now - allocation.idle_since < MOMENT:
        return False
    if allocation.workers < allocation.joined:
        return False  # lost workers may yet be back with their tasks
    if not plan.has_work_for(allocation):
        return True
    # Whatever else keeps that work off it would keep it off the next, and pq would buy for ever.
    return allocation.worked and _is_too_short(allocation, plan, now)


def _is_too_short(allocation: Allocation, plan: Plan, now: float) -> bool:
    return allocation.time_left(now) < plan.wanted.get(allocation.route, 0.0)
