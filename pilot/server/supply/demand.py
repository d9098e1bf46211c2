"""The waiting work as the planner sees it: what live workers will not take soon."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from autoalloc.allocation import Route
from autoalloc.planner import Absorbed, Want
from autoalloc.queue import Queue
from autoalloc.supply import Supply
from pilot.model.matching import Offer, mismatches
from pilot.model.units import PARTS
from pilot.server.entities.capacity import Capacity
from pilot.server.entities.counters import place_in_line
from pilot.server.entities.job import Job, SharedRuns
from pilot.server.entities.task_class import ClassKey, TaskClass
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.routing import Router
from pilot.server.supply.chains import Need
from pilot.server.supply.openings import Openings
from pilot.server.supply.packing import pack

_SHORTEST = 0.001


class BacklogDemand:
    """The backlog as the planner's `Demand`. Each plan makes a new one."""

    def __init__(
        self, backlog: Backlog, router: Router, supply: Supply, expected: Sequence[Need]
    ) -> None:
        self.holds_until = math.inf  # when it may differ, though nothing has happened
        self._backlog = backlog
        self._router = router
        self._supply = supply
        self._expected = expected
        self._classes: dict[Want, Sequence[TaskClass]] = {}  # the ways that may buy
        self._allowed: dict[TaskClass, int] = {}  # how many tasks, for those that need counters
        self._running: dict[ClassKey, list[TaskClass]] = {}  # by line
        self._openings: dict[ClassKey, Openings] = {}
        self._horizons: dict[Route, float] = {}
        self._wanted_by: Counter[SharedRuns] = Counter()

    def wants(self, now: float) -> Sequence[Want]:
        """Tasks with several ways make one want, whose routes are in the order of those."""
        self._horizons = {
            (queue.name, nodes): self._supply.horizon(queue, nodes, now)
            for queue in self._supply.queues.values()
            for nodes in queue.nodes
        }
        for each in self._backlog.every_way():
            if each.slots:
                self._running.setdefault(each.line, []).append(each)
        waiting = (each for each in self._backlog.classes.values() if each.waiting)
        ways = [found for each in waiting if (found := self._buying_ways(each, now))]
        self._share_out_counters(ways, now)
        for own in sorted(ways, key=lambda each: _urgency(each[0])):
            task_class = own[0].first
            task_class.since = task_class.since or now
            if (count := self._within_shared_limit(task_class, self._untaken(own[0], now))) > 0:
                own = [way for way in own if self._headroom(way) > 0]
                routes = list(dict.fromkeys(route for way in own for route in way.routes))
                self._add(own, Want(count, routes, task_class.since))
        self._want_ahead(now)
        return list(self._classes)

    def absorb(self, queue: Queue, nodes: int, work: Sequence[tuple[Want, int]]) -> Absorbed:
        offer = self._router.offer_of(queue)._replace(nodes=nodes)
        # While the size of a queue's nodes is unknown, one allocation is assumed to take it all.
        empty = None if offer.cpus is None else [(Capacity(offer), nodes)]
        counts = []
        for want, wanted in work:
            taken, ways = 0, self._classes[want]
            for way in ways:
                is_own = len(ways) == 1 or (queue.name, nodes) in way.routes
                count = wanted - taken
                if way is not ways[0]:  # the first way's headroom has already capped `wanted`
                    count = min(count, self._headroom(way))
                if not count or not is_own or mismatches(way.request, offer):
                    continue
                if empty:
                    most = way.limited.template.value.max_per_node if way.limited else None
                    at_once = pack(empty, way.request, count, most or count)
                    count = min(count, at_once * self._rounds(way, queue, nodes))
                taken += count
            counts.append(taken)
        if not empty:
            return Absorbed(counts, 1.0)
        return Absorbed(counts, sum(_fullness(free, offer) * n for free, n in empty) / nodes)

    def _buying_ways(self, task_class: TaskClass, now: float) -> list[TaskClass]:
        ways = task_class.ways
        if (job := task_class.limited) and job.on_hosts and _shares_hosts(job, ways, now):
            return []
        return [way for way in ways if way.routes and not self._router.way_stuck(way, now)]

    def _share_out_counters(self, ways: Sequence[Sequence[TaskClass]], now: float) -> None:
        """Each free unit counts for one waiting task, in the order in which they would start.

        Tasks claim no more than their queues could give them nodes for.
        """
        counters = self._backlog.counters
        counters.unprovided.clear()
        if not counters.classes:
            return
        left = Counter({name: counters.free(name) for name in counters.totals})
        needy = (own for own in ways if any(way.counters for way in own))
        for own in sorted(needy, key=lambda each: place_in_line(each[0])):
            claimed: Counter[str] = Counter()
            room = sum(self._room_to_come(way, now) for way in own)
            for way in (way for way in own if way.counters):
                needs = way.request.counters
                most = min(way.headroom, *(left[name] // amount for name, amount in needs))
                self._allowed[way] = most = max(most, 0)
                claimed |= Counter({name: min(most, room) * amount for name, amount in needs})
                counters.unprovided.update([] if most else [way])
            left.subtract(claimed)

    def _room_to_come(self, way: TaskClass, now: float) -> int:
        """How many of its tasks fit all the allocations that are coming, or may be bought."""
        supply, room = self._supply, 0
        for name, size in (route for route in way.routes if route[0] in supply.queues):
            queue, live = supply.queues[name], supply.live_in(name)
            count = sum(each.is_coming(now, supply.settings.startup_grace) for each in live)
            if not (supply.account(name).paused or supply.over_budget(queue, size, now)):
                count += max(queue.max_allocations - len(live), 0)
            offer = self._router.offers[name]
            if count and offer.cpus is None:
                return way.waiting
            if count:
                room += count * pack(
                    [(Capacity(offer), size)], way.request, way.waiting, way.waiting
                )
        return room

    def _within_shared_limit(self, task_class: TaskClass, count: int) -> int:
        """The jobs of one executor together want no more than its `max_parallel` lets start."""
        job = task_class.limited
        if job and job.shared_runs and (most := job.template.value.max_parallel) and count > 0:
            count = min(count, most - job.parallel - self._wanted_by[job.shared_runs])
            self._wanted_by[job.shared_runs] += max(count, 0)
        return count

    def _headroom(self, task_class: TaskClass) -> int:
        return self._allowed.get(task_class, task_class.own_headroom)

    def _want_ahead(self, now: float) -> None:
        queues = self._router.config.queues
        for need in _merged(self._expected):
            task_class = need.task_class
            routes = list(
                takewhile(lambda r: r[0] in queues and queues[r[0]].buy_ahead, task_class.routes)
            )
            if routes and need.when - now <= queues[routes[0][0]].buy_ahead:
                length = math.inf if need.may_take_all else 0.0
                totals, tasks = self._backlog.counters.totals, round(need.tasks)
                for name, amount in task_class.request.counters:
                    tasks = min(tasks, totals.get(name, 0) // amount)
                self._add([task_class], Want(tasks, routes, now, length, need.when))

    def _add(self, ways: Sequence[TaskClass], want: Want) -> None:
        """Adds the want, with the walltime that its tasks need."""
        task_class = ways[0]
        request, pace, queues = task_class.request, task_class.pace, self._router.config.queues
        want.length = max(want.length, *(way.request.time_needed for way in ways))
        if request.time is None and request.min_time is None and not request.signal_lead:
            if pace:
                want.length, want.is_estimate = max(want.length, pace.time_needed(request)), True
            elif not task_class.next_may_restart and any(
                queues[name].min_walltime for name, _ in want.routes if name in queues
            ):
                want.length = math.inf  # a short allocation would fail it
        self._classes[want] = ways

    def _untaken(self, task_class: TaskClass, now: float) -> int:
        """How many of its tasks no live worker will start within `Supply.horizon`."""
        queue = self._router.config.queues.get(task_class.routes[0][0])
        patience = queue.idle_timeout if queue else 0.0
        horizon = self._horizons.get(task_class.routes[0], patience)
        taken = 0.0
        for way in task_class.ways:
            if any(kind.is_partly_filled for kind in way.standing):
                return 0  # live workers may have room for all
            reservations = (group.reservation for group in way.reserved)
            taken += sum(bool(each and each.start <= now + horizon) for each in reservations)
            if running := self._running.get(way.line):
                if way.line not in self._openings:
                    self._openings[way.line] = Openings(running, horizon, patience, now)
                openings = self._openings[way.line]
                if (until := openings.too_early_until(way)) > now:
                    self.holds_until = min(until, self.holds_until)
                    return 0
                taken += openings.take(way)
        return min(self._headroom(task_class), task_class.waiting - int(taken + 1e-6))

    def _rounds(self, task_class: TaskClass, queue: Queue, nodes: int) -> int:
        """How many tasks in a row one slot takes, before a second allocation is worth having."""
        openings = self._openings.get(task_class.line)
        length = openings.length(task_class) if openings else task_class.expected_length
        if length is None:
            return 1
        horizon = self._horizons.get((queue.name, nodes), queue.idle_timeout)
        # The next ones may not start as quickly as the last, so a short horizon at most doubles.
        slots = sum(len(each.slots) for each in self._running.get(task_class.line, ()))
        length = max(length, _SHORTEST)
        horizon = max(
            horizon, length * math.ceil(task_class.waiting / slots) if slots else math.inf
        )
        horizon = min(horizon, queue.idle_timeout, queue.task_time or math.inf)
        return max(int(horizon / length), 1)


def _shares_hosts(job: Job, ways: Sequence[TaskClass], now: float) -> bool:
    """True for `hedge_after` once `--max-per-node` has kept the job off one of its allocations.

    The batch system has then put two on one node, and would likely put the next there too.
    """
    most, on_hosts = job.template.value.max_per_node or 0, job.on_hosts or Counter()
    for worker in (w for way in ways for kind in way.standing for w in kind.workers.values()):
        allocation = worker.group.allocation
        if allocation and not worker.slots and on_hosts[worker.node] >= most:
            job.buys_again = now + allocation.queue.hedge_after
    return now < job.buys_again


def _merged(needs: Sequence[Need]) -> list[Need]:
    """One for all those of a class that fall into the same minute."""
    found: dict[object, Need] = {}
    for need in needs:
        first = found.get(key := (need.task_class, need.when // 60, need.may_take_all))
        found[key] = first._replace(tasks=first.tasks + need.tasks) if first else need
    return list(found.values())


def _urgency(task_class: TaskClass) -> tuple[int, ...]:
    request = task_class.request
    return (
        *(-task_class.priority, len(task_class.routes), -request.nodes, -request.all_cpus),
        *(-request.gpus, -request.cpus, task_class.first_job),
    )


def _fullness(free: Capacity, offer: Offer) -> float:
    return 1 - min(
        free.cpus / free.total_cpus,
        sum(free.gpus) / (offer.gpus * PARTS) if offer.gpus else 1,
        free.mem / offer.mem if offer.mem else 1,
    )
