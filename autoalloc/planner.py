"""Decides what to buy, over all queues at once. A second plan for the same demand buys nothing.

Waiting work is first counted against the allocations that are on their way, and only the rest is
bought for. An allocation that has pended past `hedge_after` still keeps its own queue from buying
for that work, but no longer the other queues that the work could use.

Work that is only expected comes last. An idle allocation may be kept for it; see `ahead`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from autoalloc import ahead
from autoalloc.allocation import Allocation, Route
from autoalloc.queue import Queue
from autoalloc.supply import Supply

_HEADROOM = 1.2  # on a learned length
_SEEN_TO_PEND = 60.0  # seconds, after which a much shorter allocation may well start sooner


@dataclass(eq=False)
class Want:
    """A group of equal tasks that live workers will not take soon."""

    count: int
    routes: Sequence[Route]  # in order of preference
    since: float  # when they began to wait
    length: float = 0.0  # the walltime that each needs, as far as is known
    needed_at: float | None = None  # if they cannot run yet, when they are expected to
    is_estimate: bool = False  # the length was learned, and so will change


class Absorbed(NamedTuple):
    counts: Sequence[int]
    utilization: float


class Demand(Protocol):
    def wants(self, now: float) -> Sequence[Want]:
        """The waiting work, the most constrained first, and then expected work by its time."""

    def absorb(self, queue: Queue, nodes: int, work: Sequence[tuple[Want, int]]) -> Absorbed:
        """How many tasks of each want a new allocation would soon take, and how full it gets."""


@dataclass
class Plan:
    bought: list[Allocation] = field(default_factory=list)
    # The routes that waiting work could use, each with the least walltime that some of it needs.
    wanted: dict[Route, float] = field(default_factory=dict)
    underused: dict[Route, float] = field(default_factory=dict)  # held back by `min_utilization`
    hindered: list[Route] = field(default_factory=list)  # they would buy, but for an obstacle

    def has_work_for(self, allocation: Allocation) -> bool:
        """True if waiting work should fit it. It may be too short, if it was allowed to be."""
        length, shortest = self.wanted.get(allocation.route), allocation.order.min_walltime
        if length is None or shortest is None:
            return length is not None
        return allocation.queue.shortest_for(length) <= shortest


def plan(supply: Supply, demand: Demand, now: float, on_hold: Collection[str] = ()) -> Plan:
    """Adds the purchases to `supply`, and notes which allocations are needed."""
    return _Planner(supply, demand, now).run(on_hold)


class _Planner:
    def __init__(self, supply: Supply, demand: Demand, now: float) -> None:
        self._supply, self._demand, self._now = supply, demand, now
        self._wants = demand.wants(now)
        self._left = {want: want.count for want in self._wants}
        self._covered: dict[Route, Counter[Want]] = defaultdict(Counter)
        self._by_route: dict[Route, list[Want]] = defaultdict(list)
        self._stalled: set[Route] = set()  # with a long allocation that does not start
        self._plan = Plan()
        wanted = self._plan.wanted
        for want in self._wants:
            for route in want.routes:
                self._by_route[route].append(want)
                if want.needed_at is None:
                    wanted[route] = min(want.length, wanted.get(route, want.length))

    def run(self, on_hold: Collection[str]) -> Plan:
        grace, live = self._supply.settings.startup_grace, self._supply.live.values()
        coming = [each for each in live if each.is_coming(self._now, grace)]
        is_ahead = bool(self._wants) and self._wants[-1].needed_at is not None
        for allocation in live if is_ahead else ():
            if allocation not in coming:
                self._keep_if_idle(allocation)
        unserved = dict(self._left)
        spare = self._cover(coming, on_hold, choice=0)
        for want in self._wants:
            if want.needed_at is None and self._left[want] > 0:
                self._note_hindered(want, on_hold)
        spare = [each for each in spare if each.needed_at is not None and each.started is None]
        if spare or is_ahead:  # once more, for the second of two that are bought ahead
            self._left = unserved
            self._covered.clear()
            self._cover(spare, on_hold, choice=1)
        return self._plan

    def _cover(
        self, coming: Sequence[Allocation], on_hold: Collection[str], choice: int
    ) -> list[Allocation]:
        """Counts on these allocations and buys for the rest. Returns those that got no work.

        `choice` says which of `ahead.leads` applies. Waiting work is bought for with the first.
        """
        in_order = sorted(coming, key=lambda each: not self._is_doubtful(each))
        spare = [allocation for allocation in in_order if not self._count_on(allocation)]
        closed: set[Route] = set()
        for want in self._wants:
            for queue, route in self._open_routes(want, on_hold):
                if not self._is_due(want, queue, choice):
                    break
                while route not in closed and self._uncovered(want, route) > 0:
                    if not self._buy(want, queue, route):
                        closed.add(route)
        return spare

    def _open_routes(self, want: Want, on_hold: Collection[str]) -> list[tuple[Queue, Route]]:
        queues = self._supply.queues
        return [(queues[r[0]], r) for r in want.routes if r[0] in queues and r[0] not in on_hold]

    def _is_doubtful(self, allocation: Allocation) -> bool:
        """True if it may be long in coming, or never run a task."""
        if allocation.is_suspended or allocation.is_probe:
            return True
        if allocation.started is not None or allocation.is_test:
            return False
        queue = self._supply.queues.get(allocation.queue.name, allocation.queue)
        since = max(allocation.submitted, allocation.needed_at or 0.0)
        overdue = self._now - since >= queue.hedge_after
        return overdue or allocation.hopeless or self._supply.queue_has_changed(allocation)

    def _count_on(self, allocation: Allocation) -> bool:
        """Counts the work that an allocation on its way will take, so none is bought twice."""
        queue, route = allocation.queue, allocation.route
        least, most = 0.0, allocation.order.min_walltime or queue.walltime or 0.0
        has_pended = (allocation.last_pending or 0.0) - allocation.submitted >= _SEEN_TO_PEND
        if queue.min_walltime and has_pended and allocation.started is None:
            least = most / 2
            self._stalled.add(route)

        def suits(want: Want) -> bool:
            shortest = queue.shortest_for(want.length)
            could_start_sooner = want.needed_at is None and shortest < least
            return not could_start_sooner and (shortest <= most or want.is_estimate)

        taken, _ = self._fill(queue, route, suits)
        # It is not given up for a shorter one that may start no sooner.
        useful = taken or (self._fill(queue, route, lambda w: w.length <= most)[0] if least else {})
        if useful:
            allocation.last_needed = self._now
        if any(want.needed_at is None for want in useful):
            allocation.last_awaited = self._now
        if not self._is_doubtful(allocation):
            self._deduct(taken)
        elif not self._supply.queue_has_changed(allocation):
            self._covered[route].update(taken)
        return bool(taken)

    def _keep_if_idle(self, allocation: Allocation) -> None:
        """Counts the expected work that an idle allocation can wait for."""
        queue, since = allocation.queue, allocation.idle_since
        is_whole = allocation.workers >= allocation.order.nodes and not allocation.is_suspended
        if since is None or allocation.released is not None or not is_whole:
            return

        def comes_in_time(want: Want) -> bool:
            idle = ahead.longest_idle(queue, want.length, allocation.time_left(since))
            return want.needed_at is not None and want.needed_at <= since + idle

        if taken := self._fill(queue, allocation.route, comes_in_time)[0]:
            allocation.last_needed = self._now
            self._deduct(taken)

    def _is_due(self, want: Want, queue: Queue, choice: int) -> bool:
        if want.needed_at is None:
            return choice == 0
        if self._is_crowded(queue):
            return False
        was_early = self._now < self._supply.account(queue.name).was_early_until
        if was_early and want.needed_at <= self._now:
            return False  # the work is overdue, and may go on being so
        leads = ahead.leads(queue, want.length, self._supply.latest_waits(queue.name), was_early)
        return choice < len(leads) and want.needed_at - self._now <= leads[choice]

    def _is_crowded(self, queue: Queue) -> bool:
        """True if an allocation for expected work would only be in the way, or be refused."""
        supply = self._supply
        nearby = (supply.account(n) for n, each in supply.queues.items() if each.site == queue.site)
        if any(each.at_cap and self._now < each.retry_at for each in nearby):
            return True
        if supply.account(queue.name).paused:
            return True
        return any(each.has_displaced and each.started is None for each in supply.live.values())

    def _buy(self, want: Want, queue: Queue, route: Route) -> bool:
        if self._supply.obstacle(queue, route[1], self._now):
            return False
        if not (taken := self._worth_buying(want, queue, route)):
            return False
        length = max(each.length * (_HEADROOM if each.is_estimate else 1) for each in taken)
        if want.needed_at is not None:
            length += ahead.longest_idle(queue, length)
        shortest = queue.shortest_for(length)
        allocation = self._supply.add(queue, route[1], self._now, shortest)
        allocation.needed_at = want.needed_at
        self._plan.bought.append(allocation)
        if allocation.is_probe:
            self._covered[route].update(taken)
        else:
            self._deduct(taken)
        return True

    def _worth_buying(self, want: Want, queue: Queue, route: Route) -> dict[Want, int]:
        """What a new allocation would take; nothing if that is below `min_utilization`."""
        most = 2 * queue.shortest_for(want.length)
        taken, utilization = self._fill(
            queue,
            route,
            lambda each: route not in self._stalled or queue.shortest_for(each.length) <= most,
            first=want,
        )
        patient = all(self._now - each.since < queue.hedge_after for each in taken)
        if taken and patient and utilization < queue.min_utilization - 1e-9:
            self._plan.underused[route] = utilization
            return {}
        return taken

    def _note_hindered(self, want: Want, on_hold: Collection[str]) -> None:
        plan = self._plan
        for queue, route in self._open_routes(want, on_hold):
            is_new = route not in plan.hindered and route not in plan.underused
            if not is_new or self._uncovered(want, route) <= 0:
                continue
            if not queue.min_utilization or self._worth_buying(want, queue, route):
                plan.hindered.append(route)

    def _fill(
        self, queue: Queue, route: Route, suits: Callable[[Want], bool], first: Want | None = None
    ) -> tuple[dict[Want, int], float]:
        wants = sorted(self._by_route.get(route, ()), key=lambda want: want is not first)
        work = [(want, n) for want in wants if (n := self._uncovered(want, route)) > 0]
        if not (work := [each for each in work if suits(each[0])]):
            return {}, 0.0
        if queue.walltime and queue.task_time:  # what comes much later is for another allocation
            ends = (work[0][0].needed_at or self._now) + queue.walltime
            work = [
                (want, count)
                for want, count in work
                if (want.needed_at or 0.0) + min(want.length, queue.task_time) <= ends
            ]
        counts, utilization = self._demand.absorb(queue, route[1], work)
        return {want: n for (want, _), n in zip(work, counts, strict=True) if n}, utilization

    def _uncovered(self, want: Want, route: Route) -> int:
        """How many of these tasks this route may still buy for."""
        return self._left[want] - self._covered[route][want]

    def _deduct(self, taken: dict[Want, int]) -> None:
        for want, count in taken.items():
            self._left[want] -= count
