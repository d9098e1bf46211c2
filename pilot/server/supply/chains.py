"""When the jobs that come after others will be free to start, and whether they will find room."""

import math
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from autoalloc.allocation import Route
from autoalloc.supply import Supply
from pilot.server.entities.capacity import Capacity
from pilot.server.entities.job import Job
from pilot.server.entities.run import Slot
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Group
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.eligibility import can_serve
from pilot.server.supply.packing import Nodes, pack

SAMPLED = 256  # slots of a class, or tasks of a job

_MOST_DEPENDENTS = 1000
_OVERDUE = 1.05


class Need(NamedTuple):
    task_class: TaskClass
    tasks: float
    when: float
    may_take_all: bool = False  # nothing tells its length, except that it is long


class _Future(NamedTuple):
    """An allocation that has yet to start."""

    route: Route
    tasks: float  # how many it is bought for
    starts: float
    ends: float


class _End(NamedTuple):
    when: float
    job: int
    is_guess: bool  # it is only the end of an allocation
    groups: tuple[Group, ...]  # where its last tasks run
    future: _Future | None = None  # or where they will


class Chains:
    def __init__(self, backlog: Backlog, lifecycle: Lifecycle, supply: Supply, now: float) -> None:
        self._backlog, self._lifecycle, self._supply, self._now = backlog, lifecycle, supply, now
        self._ends: list[_End] = []  # a heap
        self._begun: set[Job] = set()
        grace = supply.settings.startup_grace
        self._coming = [each for each in supply.live.values() if each.is_coming(now, grace)]
        self._waits: dict[str, float] = {}

    def begin_with_running(self, job: Job) -> None:
        if job not in self._begun and self._lifecycle.job_parents.dependents(job.id):
            self._begun.add(job)
            if end := _end_of(job, self._now):
                heappush(self._ends, end)

    def begin_with_waiting(self, task_class: TaskClass) -> None:
        """Where a step is shorter than the wait, the next must be queued before it has started."""
        job, length = task_class.next_up, task_class.expected_length
        if not isinstance(job, Job) or job.count > 1 or job.is_open or length is None:
            return
        is_bought_for = any(each.route in task_class.routes[:1] for each in self._coming)
        if is_bought_for and self._lifecycle.job_parents.dependents(job.id):
            future = self._future_for(Need(task_class, 1, self._now))
            if future:
                heappush(self._ends, _End(future.starts + length, job.id, False, (), future))

    def needs(self, until: float) -> Iterator[Need]:
        """Follows each chain for as long as the lengths of its steps are known."""
        blockers: dict[Job, int] = {}
        while self._ends and self._ends[0].when <= until and len(blockers) < _MOST_DEPENDENTS:
            end = heappop(self._ends)
            room: dict[Group, Nodes] = {}
            for job, _ in islice(self._lifecycle.job_parents.dependents(end.job), _MOST_DEPENDENTS):
                blockers[job] = blockers.get(job, job.blockers) - 1
                is_free = not (job.on_hold or job.is_early or job.awaited or job.unready)
                if not blockers[job] and job.ended is None and is_free:
                    yield from self._follow(job, end, room)

    def _follow(self, job: Job, end: _End, room: dict[Group, Nodes]) -> Iterator[Need]:
        task_class = self._backlog.class_of(job)
        length = task_class.expected_length
        at_once = tasks = min(job.waiting, job.template.value.max_parallel or job.waiting)
        for group in end.groups:
            tasks -= _fit(task_class, tasks, group, end.when, room)
        is_by_hand = any(kind.traits.route is None for kind in task_class.standing)
        if tasks and not is_by_hand and not _fits_future(task_class, tasks, end):
            need = Need(task_class, tasks, end.when, end.is_guess and length is None)
            yield need
            future = self._future_for(need)
            end = _End(future.starts if future else math.inf, job.id, end.is_guess, (), future)
        if length is not None and at_once == job.waiting:
            heappush(self._ends, end._replace(when=end.when + length, job=job.id))

    def _future_for(self, need: Need) -> _Future | None:
        """The oldest allocation on its way that no earlier need has taken, or else a new one."""
        routes = need.task_class.routes
        queue = self._supply.queues.get(routes[0][0]) if routes else None
        if queue is None:
            return None
        if queue.name not in self._waits:
            waits = self._supply.latest_waits(queue.name)
            self._waits[queue.name] = fmean(waits) if waits else queue.buy_ahead
        submitted = self._now
        if coming := next((each for each in self._coming if each.route == routes[0]), None):
            self._coming.remove(coming)
            submitted = coming.submitted
        starts = max(need.when, submitted + self._waits[queue.name])
        return _Future(routes[0], need.tasks, starts, starts + (queue.task_time or math.inf))


def _fits_future(task_class: TaskClass, tasks: int, end: _End) -> bool:
    """True if what is bought for an earlier step will have room and time for this one too."""
    future = end.future
    if future is None or tasks > future.tasks or task_class.routes[:1] != [future.route]:
        return False
    needed = max(task_class.request.time_needed, task_class.expected_length or 0.0)
    return end.when + needed <= future.ends


def _end_of(job: Job, now: float) -> _End | None:
    """None while tasks of it have yet to come or to start, or may have to start again."""
    if job.is_open or job.waiting or job.template.value.signal is not None:
        return None
    latest = islice(reversed(job.tasks.values()), SAMPLED)
    slots = [task.run.slots[0] for task in latest if task.run]
    if not slots or any(slot.may_be_restarted(now) for slot in slots):
        return None
    known = [_end_of_step(slot, now) for slot in slots]
    limits = [slot.worker.deadline or math.inf for slot in slots]
    when = max(min(end or math.inf, limit) for end, limit in zip(known, limits, strict=True))
    groups = tuple(dict.fromkeys(slot.worker.group for slot in slots))
    return _End(max(when, now), job.id, None in known, groups)


def _end_of_step(slot: Slot, now: float) -> float | None:
    """Time limits are generous, so a chain's step is expected to take as long as the one before."""
    run, end = slot.runs[0], slot.expected_end(now)
    job, started = run.task.job, run.started or now
    if end is None or job.pace or not job.step_before:
        return end
    is_overdue = now - started > _OVERDUE * job.step_before.mean
    return end if is_overdue else min(started + job.step_before.mean, end)


def _fit(
    task_class: TaskClass, tasks: int, group: Group, when: float, room: dict[Group, Nodes]
) -> int:
    """How many of these tasks the group will take, once it is empty."""
    worker = next(iter(group.workers.values()), None)
    if worker is None or not can_serve(task_class, worker, when):
        return 0
    soon = group.allocation.queue.idle_timeout if group.allocation else math.inf
    length, standing = task_class.expected_length, task_class.standing.get(worker.kind)
    if not (standing is Standing.OWN or (standing is Standing.SMALLER and (length or 0) <= soon)):
        return 0
    if group not in room:
        room[group] = [(Capacity(worker.kind.traits.offer), len(group.workers))]
    at_once = pack(room[group], task_class.request, tasks, tasks)
    return min(tasks, at_once * max(int(min(soon / length, tasks)), 1)) if length else at_once
