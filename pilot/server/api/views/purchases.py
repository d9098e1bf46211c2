"""What each queue does for a waiting task, and what its user could do about that."""

import math
import shlex
from collections.abc import Iterator, Sequence

from autoalloc.allocation import FAILED, SUBMITTING, UNKNOWN, Allocation, Route
from autoalloc.queue import Queue
from pilot.model.matching import Request, mismatches
from pilot.model.units import counted, format_duration
from pilot.protocol.views import Explanation
from pilot.server.entities.job import Job
from pilot.server.entities.task_class import TaskClass
from pilot.server.state import State

_MOST_NAMED = 5


def without_allocation(state: State, routes: Sequence[Route], now: float) -> str:
    if any(_coming(state, route, now) for route in routes):
        return "is waiting for an allocation to start."
    supply = state.supply
    queues = [(supply.queues[name], size) for name, size in routes if name in supply.queues]
    if queues and all(supply.obstacle(queue, size, now) for queue, size in queues):
        who = "its queue cannot" if len(queues) == 1 else "none of its queues can"
        return f"needs an allocation, and {who} buy one now."
    return "needs an allocation."


def _coming(state: State, route: Route, now: float) -> list[Allocation]:
    grace = state.supply.settings.startup_grace
    return [a for a in state.supply.live.values() if a.route == route and a.is_coming(now, grace)]


def explain_queues(
    state: State, job: Job, task_class: TaskClass, answer: Explanation, now: float
) -> None:
    request, routes = task_class.request, task_class.routes
    router, queues, sizes = state.router, state.supply.queues, dict(routes)
    for name in dict.fromkeys([*sizes, *request.allocs, *queues]):
        if name in sizes:
            in_order = [route for way in task_class.ways for route in way.routes]
            reason = "\n".join(_purchase(state, (name, sizes[name]), in_order, now))
        elif name in queues:
            reason = router.why_not(request, name) or ""
        elif queues and not any(name in traits.names for traits in state.registry.kinds):
            reason = "no such queue: it was removed, or has not been loaded"
        else:
            continue
        answer["queues"].append({"name": name, "reason": reason})
    for route in routes:
        answer["hints"] += _ways_to_buy(state, route, now)
    others = [
        name
        for name, queue in queues.items()
        if name not in sizes and _would_serve(state, queue, request, now)
    ]
    is_served_soon = routes and not any(route in state.allocator.plan.wanted for route in routes)
    if others and not is_served_soon and not task_class.first.others:
        answer["hints"].append(
            f"It would also fit {', '.join(others[:_MOST_NAMED])}. To move it: "
            f"`pq modify {job.id} --alloc {shlex.quote(others[0])}`."
        )
    elif queues and not routes and router.stuck(request, now):
        answer["hints"].append(
            f"Add a queue that fits and run `pq alloc load`, or `pq cancel {job.id}`."
        )


def _ways_to_buy(state: State, route: Route, now: float) -> Iterator[str]:
    """Only those that would let the queue buy more of what is needed, and get it."""
    supply, queue = state.supply, state.supply.queues.get(route[0])
    if queue is None or supply.over_budget(queue, route[1], now):
        return  # its reason says what to do
    account, live = supply.account(queue.name), supply.live_in(queue.name)
    resume = f"`pq alloc resume {shlex.quote(queue.name)}`"
    if account.paused_by_user:
        yield f"{resume} lets {queue.name} buy again."
    elif account.paused:
        due = account.probe_at - now
        later = f" Otherwise it tries again in {format_duration(round(due))}."
        yield (
            f"If the fault is in {queue.name}'s keys, correct them and run `pq alloc load`. "
            f"If it lay elsewhere and is over, run {resume}.{later if 0 < due < math.inf else ''}"
        )
    elif route in state.allocator.plan.hindered and not _has_stalled(state, queue, now):
        caps = ["its max_allocations"] if len(live) >= queue.max_allocations else []
        if len(supply.live) >= (supply.settings.max_allocations or math.inf):
            caps.append("max_allocations under `server:`")
        if caps and sum(not each.joined for each in live) >= queue.max_pending:
            caps.append("its max_pending")
        hosts_left = len(queue.hosts) - sum(each.order.nodes for each in live)
        if caps and (not queue.hosts or hosts_left >= route[1]):
            yield (
                f"To let {queue.name} buy more, raise {' and '.join(caps)} and run `pq alloc load`."
            )


def _has_stalled(state: State, queue: Queue, now: float) -> bool:
    """True if the batch system holds back what the queue has asked for already."""
    account = state.supply.account(queue.name)
    pending = [each for each in state.supply.live_in(queue.name) if each.started is None]
    return bool(account.trouble or account.strikes) or any(
        each.hopeless or each.held_up_by or now - each.submitted >= queue.hedge_after
        for each in pending
    )


def _would_serve(state: State, queue: Queue, request: Request, now: float) -> bool:
    """True if the request fits the queue, and that has an idle allocation for it or may buy one."""
    size = queue.size_for(request.nodes)
    if size is None or mismatches(request, state.router.offers[queue.name]):
        return False
    for allocation in state.supply.live_in(queue.name):
        if allocation.is_idle and allocation.order.nodes == size:
            workers = state.registry.in_allocation(allocation)
            if all(worker.is_usable and worker.has_time(request, now) for worker in workers):
                return True
    return not (state.supply.obstacle(queue, size, now) or _has_stalled(state, queue, now))


def idle_elsewhere(state: State, task_class: TaskClass) -> Iterator[str]:
    """Paid and idle allocations whose workers the task may not use, each with the reason."""
    request = task_class.request
    idle = [each for each in state.supply.live.values() if each.is_idle and not each.is_test]
    groups = state.registry.groups
    # The others are among its workers' hindrances.
    idle = [each for each in idle if task_class.standing.keys().isdisjoint(groups[each].kinds)]
    for allocation in idle[:_MOST_NAMED]:
        name, kinds = allocation.queue.name, groups[allocation].kinds
        reason = "; ".join(mismatches(request, next(iter(kinds)).traits.offer))
        if not reason and name in state.supply.queues:
            reason = f"belongs to queue {name} ({state.router.why_not(request, name)})"
        yield (
            f"Allocation {allocation.order.id} is idle, but "
            f"{reason or 'belongs to a queue that was removed'}."
        )


def _purchase(state: State, route: Route, routes: Sequence[Route], now: float) -> Iterator[str]:
    supply, queue = state.supply, state.supply.queues.get(route[0])
    coming = _coming(state, route, now)
    yield from (_arrival(state, allocation, now) for allocation in coming[:_MOST_NAMED])
    if queue is None:
        return
    account = supply.account(queue.name)
    if trouble := state.allocator.site_trouble.get(queue.site):
        yield f"the last listing failed: {trouble}"
    if account.strikes and not account.paused:
        failed = [a for a in supply.past if a.queue.name == queue.name and a.state == FAILED]
        for last in failed[-1:]:
            words = f". Its log said: {last.last_words}" if last.last_words else ""
            yield f"{last.order.id} ran no task; see `pq alloc logs {last.order.id}`{words}"
    if account.trouble and now >= account.retry_at:  # until then, the obstacle tells it
        yield f"its last try failed: {account.trouble}"
    if limit := supply.obstacle(queue, route[1], now):
        yield limit
    elif (share := state.allocator.plan.underused.get(route)) is not None:
        yield (
            f"the waiting work fills {share:.0%} of an allocation, below its min_utilization of "
            f"{queue.min_utilization:.0%}; that lapses after {format_duration(queue.hedge_after)}"
        )
    elif coming:
        return
    elif route not in state.allocator.plan.wanted and state.registry.workers:
        yield "buys nothing for now, as the live workers should soon take the task"
    elif route != routes[0]:
        yield "buys if the queues before it cannot, or have pended past their hedge_after"
    else:
        yield f"is about to buy {counted(route[1], 'node')}"


def _arrival(state: State, allocation: Allocation, now: float) -> str:
    name = allocation.order.id
    if allocation.batch_id:
        name += f" (batch id {allocation.batch_id})"
    if allocation.state == SUBMITTING:
        return f"{name} is being submitted"
    if allocation.state == UNKNOWN:
        return (
            f"{name} may or may not have been queued, which pq is finding out: {allocation.reason}"
        )
    if allocation.started is not None:
        workers = counted(allocation.order.nodes, "worker")
        words = f"; its log ends with: {allocation.last_words}" if allocation.last_words else ""
        return f"{name} is starting: {allocation.joined} of {workers} have joined{words}"
    text = f"{name} has been pending for {format_duration(round(now - allocation.submitted))}"
    if allocation.reason:
        text += f": {allocation.reason}"
    live = state.supply.live
    if ahead := [live[token].order.id for token in allocation.held_up_by if token in live]:
        text += f"; it is held up by pq's own {', '.join(ahead[:_MOST_NAMED])}"
    if allocation.hopeless:
        text += "; waiting will not help, so change the queue and run `pq alloc load`"
    elif allocation.estimated_start and allocation.estimated_start > now:
        text += f"; estimated to start in {format_duration(allocation.estimated_start - now)}"
    return text
