"""Decides what to buy, over all queues at once. A second plan for the same demand buys nothing.

Waiting work is first counted against the allocations that are on their way, and only the rest is
bought for. An allocation that has pended past `hedge_after` still keeps its own queue from buying
for that work, but no longer the other queues that the work could use.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from autoalloc.allocation import Allocation, Route
from autoalloc.queue import Queue
from autoalloc.supply import Supply


@dataclass(eq=False)
class Want:
    """A group of equal runnable tasks that live workers will not take soon."""

    count: int
    routes: Sequence[Route]  # in order of preference
    since: float  # when they began to wait


class Absorbed(NamedTuple):
    counts: Sequence[int]
    utilization: float


class Demand(Protocol):
    def wants(self, now: float) -> Sequence[Want]:
        """The waiting work, the most constrained first."""

    def absorb(self, queue: Queue, nodes: int, work: Sequence[tuple[Want, int]]) -> Absorbed:
        """How many tasks of each want a new allocation would soon take, and how full it gets."""


@dataclass
class Plan:
    bought: list[Allocation] = field(default_factory=list)
    wanted: set[Route] = field(default_factory=set)  # those that waiting work could use
    underused: dict[Route, float] = field(default_factory=dict)  # held back by `min_utilization`


def plan(supply: Supply, demand: Demand, now: float, on_hold: Collection[str] = ()) -> Plan:
    """Adds the purchases to `supply`, and notes which allocations on their way are needed."""
    return _Planner(supply, demand, now).run(on_hold)


class _Planner:
    def __init__(self, supply: Supply, demand: Demand, now: float) -> None:
        self._supply, self._demand, self._now = supply, demand, now
        self._wants = demand.wants(now)
        self._left = {want: want.count for want in self._wants}
        self._covered: dict[Route, Counter[Want]] = defaultdict(Counter)
        self._by_route: dict[Route, list[Want]] = defaultdict(list)
        for want in self._wants:
            for route in want.routes:
                self._by_route[route].append(want)
        self._plan = Plan(wanted=set(self._by_route))

    def run(self, on_hold: Collection[str]) -> Plan:
        grace = self._supply.settings.startup_grace
        coming = [each for each in self._supply.live.values() if each.is_coming(self._now, grace)]
        for allocation in sorted(coming, key=lambda each: not self._is_doubtful(each)):
            self._count_on(allocation)
        closed: set[Route] = set()
        for want in self._wants:
            for route in want.routes:
                queue = self._supply.queues.get(route[0])
                if queue is None or queue.name in on_hold:
                    continue
                while route not in closed and self._uncovered(want, route) > 0:
                    if not self._buy(want, queue, route):
                        closed.add(route)
        return self._plan

    def _is_doubtful(self, allocation: Allocation) -> bool:
        """True if it is suspended, or pends and is overdue, hopeless or of a changed queue."""
        if allocation.is_suspended:
            return True
        if allocation.started is not None or allocation.is_test:
            return False
        queue = self._supply.queues.get(allocation.queue.name, allocation.queue)
        overdue = self._now - allocation.submitted >= queue.hedge_after
        return overdue or allocation.hopeless or self._supply.queue_has_changed(allocation)

    def _count_on(self, allocation: Allocation) -> None:
        """Counts the work that an allocation on its way will take, so none is bought twice."""
        taken, _ = self._fill(allocation.queue, allocation.route)
        if taken:
            allocation.last_needed = self._now
        if not self._is_doubtful(allocation):
            self._deduct(taken)
        elif not self._supply.queue_has_changed(allocation):
            self._covered[allocation.route].update(taken)

    def _buy(self, want: Want, queue: Queue, route: Route) -> bool:
        if self._supply.obstacle(queue, route[1], self._now):
            return False
        taken, utilization = self._fill(queue, route, first=want)
        if not taken:
            return False
        patient = all(self._now - each.since < queue.hedge_after for each in taken)
        if patient and utilization < queue.min_utilization - 1e-9:
            self._plan.underused[route] = utilization
            return False
        self._plan.bought.append(self._supply.add(queue, route[1], self._now))
        self._deduct(taken)
        return True

    def _fill(
        self, queue: Queue, route: Route, first: Want | None = None
    ) -> tuple[dict[Want, int], float]:
        wants = sorted(self._by_route.get(route, ()), key=lambda want: want is not first)
        work = [(want, count) for want in wants if (count := self._uncovered(want, route)) > 0]
        if not work:
            return {}, 0.0
        counts, utilization = self._demand.absorb(queue, route[1], work)
        return {want: n for (want, _), n in zip(work, counts, strict=True) if n}, utilization

    def _uncovered(self, want: Want, route: Route) -> int:
        """How many of these tasks this route may still buy for."""
        return self._left[want] - self._covered[route][want]

    def _deduct(self, taken: dict[Want, int]) -> None:
        for want, count in taken.items():
            self._left[want] -= count
