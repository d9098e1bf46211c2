"""Events for what will not mend by itself: a budget that has run out, and work that cannot run.

Each cause is told once for as long as it lasts, also across restarts.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from autoalloc.allocation import Route
from autoalloc.allocator import Allocator
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Group
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.faults import Faults
from pilot.server.jobs.lookup import JobLookup
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.chore import FEW_CLASSES, LONGEST_REST
from pilot.server.queueing.routing import Router, first_label
from pilot.server.store.event_log import BudgetSpent, EventLog, WorkStuck
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

_SETTLING = 5.0  # seconds; workers that are started together do not join at once
_MOST_NAMED = 3


class _Stuck(NamedTuple):
    """Waiting work, with two marks for its cause. It has been told if either has."""

    event: WorkStuck
    request: str  # stays while the workers in the reason come and go
    wording: str  # is equal for other requests that lack the same thing


class Alerts:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        allocator: Allocator,
        router: Router,
        backlog: Backlog,
        registry: WorkerRegistry,
        lookup: JobLookup,
        faults: Faults,
        events: EventLog,
    ) -> None:
        self._writer = writer
        self._allocator = allocator
        self._router = router
        self._backlog = backlog
        self._registry = registry
        self._lookup = lookup
        self._faults = faults
        self._events = events
        self._spent: dict[str, float] = reader.meta("told_budgets", {})  # by queue
        self._told: set[str] = set(reader.meta("told_stuck", ()))
        self._since: dict[str, float] = {}  # by the request's mark
        self._unseen: list[TaskClass] = []  # in this round
        self._found: list[_Stuck] = []

    def tick(self, now: float) -> None:
        """Very many classes are looked at in rounds of several ticks."""
        self._check_budgets(now)
        classes = self._backlog.classes
        self._unseen = self._unseen or list(classes.values())
        share = max(FEW_CLASSES, len(classes) // LONGEST_REST + 1)
        for _ in range(min(share, len(self._unseen))):
            task_class = self._unseen.pop()
            if task_class.waiting and (reason := self._why_stuck(task_class, now)):
                event = WorkStuck(task_class.first_job, task_class.waiting, reason)
                self._found.append(_marked(event, task_class.request._replace(mem=0, time=None)))
        if not self._unseen:
            found, self._found = self._found, []
            self._tell([*found, *self._set_aside()], now)

    def why_no_worker_fits(self, task_class: TaskClass, now: float) -> str | None:
        """For a class that no queue buys for: why none of the live workers can ever start it."""
        kinds = self._registry.kinds
        if not kinds or any(way.routes or _has_workers(way, now) for way in task_class.ways):
            return None
        reasons = (
            f"{first_label(kind)}: {self._router.why_not_kind(task_class.request, kind, now)}"
            for kind in islice(kinds.values(), _MOST_NAMED)
        )
        return f"it fits none of the live workers ({'; '.join(reasons)})."

    def _why_stuck(self, task_class: TaskClass, now: float) -> str | None:
        if reason := self._router.class_stuck(task_class, now):
            return reason
        if routes := {route for way in task_class.ways for route in way.routes}:
            has_workers = any(way.standing for way in task_class.ways)
            return None if has_workers else self._why_hopeless(routes)
        if self._router.has_seen_hand_worker and not self._registry.workers:
            return "no worker is left. Start one with `pq worker start`."
        return self.why_no_worker_fits(task_class, now)

    def _why_hopeless(self, routes: set[Route]) -> str | None:
        live = self._allocator.supply.live.values()
        own = [a for a in live if a.released is None and a.route in routes]
        if {a.route for a in own} != routes or not all(a.hopeless for a in own):
            return None
        return (
            f"{own[0].order.id} may never start: {own[0].reason}. "
            "Change its queue, then `pq alloc load`."
        )

    def _set_aside(self) -> Iterator[_Stuck]:
        for number in self._faults.set_aside:
            if (each := self._lookup.unended.get(number)) and each.waiting:
                reason = self._faults.of_job(number) or ""
                yield _marked(WorkStuck(number, each.waiting, reason), number)

    def _tell(self, found: list[_Stuck], now: float) -> None:
        self._since = {each.request: self._since.get(each.request, now) for each in found}
        old = {e.wording for e in found if e.request in self._told or e.wording in self._told}
        ripe = {e.wording for e in found if now - self._since[e.request] >= _SETTLING} - old
        causes: dict[str, list[WorkStuck]] = {}
        told: set[str] = set()
        for each in found:
            if each.wording in ripe:
                causes.setdefault(each.wording, []).append(each.event)
            if each.wording in ripe or each.wording in old:
                told.update((each.request, each.wording))
        for events in sorted(causes.values(), key=min):
            self._events.notify(now, min(events)._replace(tasks=sum(e.tasks for e in events)))
        if told != self._told:
            self._told = told
            self._writer.put_meta("told_stuck", list(told))

    def _check_budgets(self, now: float) -> None:
        """Only what has been paid counts, since a live allocation may yet be released early."""
        supply, spent = self._allocator.supply, {}
        for name, queue in supply.queues.items():
            if queue.budget is None:
                continue
            if self._spent.get(name) != queue.budget:
                wanted = [size for each, size in self._allocator.plan.hindered if each == name]
                size = max(wanted, default=queue.nodes[0])
                if not (reason := supply.over_budget(queue, size, now, supply.live_in(name))):
                    continue
                self._events.notify(now, BudgetSpent(name, queue.budget, reason))
            spent[name] = queue.budget
        if spent != self._spent:
            self._spent = spent
            self._writer.put_meta("told_budgets", spent)


def _has_workers(way: TaskClass, now: float) -> bool:
    """True if one group has enough workers that fit it and have the time."""
    sizes: Counter[Group] = Counter()
    for worker in (each for kind in way.standing for each in kind.workers.values()):
        sizes[worker.group] += worker.has_time(way.request, now)
        if sizes[worker.group] >= way.request.nodes:
            return True
    return False


def _marked(event: WorkStuck, request: object) -> _Stuck:
    without_amounts = re.sub(r"(?<![\w.-])\d[\w.,]*", "", event.reason)
    return _Stuck(event, _digest(request), _digest(without_amounts))


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
