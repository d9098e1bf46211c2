"""Runnable tasks, in classes of equal requests. Scheduling looks at classes, never at tasks."""

import math
from bisect import bisect_left, insort
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from pilot.model.matching import Request
from pilot.server.entities.job import Job, Task
from pilot.server.entities.worker import Kind, Lane, Pool, Traits
from pilot.server.queueing.routing import Router, Standing

if TYPE_CHECKING:
    from pilot.server.entities.run import Slot

_KEPT_EMPTY = 300.0  # seconds, for the sake of what is known of a class's pace


class ClassKey(NamedTuple):
    request: Request
    priority: int
    avoid: tuple[int, str] | None
    limited: Job | None  # the one job of a class with --max-parallel or --max-per-node
    may_prefetch: bool
    is_calls: bool


class TaskClass:
    def __init__(self, key: ClassKey, serial: int) -> None:
        self.request, self.priority, self.avoid, self.limited, self.may_prefetch, _ = key
        self.is_wide = self.request.nodes > 1 or self.request.all_cpus
        self.waiting = 0
        self.since = 0.0  # when it last began to wait, as seen by `Backlog.sweep`
        self.pace: float | None = None  # a moving mean of durations
        self.routes: list[tuple[str, int]] = []
        self.standing: dict[Kind, Standing] = {}
        self.slots: dict[Slot, None] = {}  # of first nodes
        self.chains: dict[Slot, None] = {}  # slots with prefetched runs
        self.reserved: set[Pool] = set()
        self.first_job = 0
        self._serial = serial
        self._lanes: list[Lane] = []
        self._listed: tuple[int, int, int, TaskClass] | None = None
        # By job id and position. An entry whose item has left the class is dropped when it is met.
        self._heap: list[tuple[int, float, int, Job | Task]] = []
        self._last_used: float | None = None

    @property
    def headroom(self) -> int:
        """How many more may start, as far as --max-parallel goes."""
        job = self.limited
        if job is None or job.template.value.max_parallel is None:
            return self.waiting
        return min(self.waiting, job.template.value.max_parallel - job.active)

    def note_duration(self, seconds: float) -> None:
        self.pace = seconds if self.pace is None else 0.8 * self.pace + 0.2 * seconds

    def relist(self) -> None:
        """Keep its place in each lane in step with its first job."""
        heap = self._heap
        if not self.waiting:
            heap.clear()
        while heap and heap[0][3].task_class is not self:
            heappop(heap)
        first_job = heap[0][0] if heap else 0
        if first_job != self.first_job:
            self.unlist()
            self.first_job = first_job
            if first_job:
                self._listed = (-self.priority, first_job, self._serial, self)
                for lane in self._lanes:
                    insort(lane, self._listed)

    def unlist(self) -> None:
        if self._listed:
            for lane in self._lanes:
                del lane[bisect_left(lane, self._listed)]
        self._listed, self.first_job = None, 0

    def join(self, kind: Kind, standing: Standing) -> None:
        self.standing[kind] = standing
        lanes = [kind.own] if standing is Standing.OWN else [kind.guests]
        if standing is Standing.OWN and self.is_wide:
            lanes.append(kind.wide)
        self._lanes += lanes
        if self._listed:
            for lane in lanes:
                insort(lane, self._listed)

    def leave(self, kind: Kind) -> None:
        if self.standing.pop(kind, None):
            gone = (id(kind.own), id(kind.wide), id(kind.guests))
            self._lanes = [lane for lane in self._lanes if id(lane) not in gone]

    def leave_all(self) -> None:
        self.unlist()
        self.standing, self._lanes = {}, []
        self.relist()

    def push(self, job: int, position: float, serial: int, item: Job | Task) -> None:
        heappush(self._heap, (job, position, serial, item))
        if not self.first_job or job < self.first_job:
            self.relist()

    def take(self) -> Task:
        item = self._heap[0][3]
        self.waiting -= 1
        if isinstance(item, Job):
            task = item.issue()
            if item.fresh:
                return task
        else:
            task = item
        item.task_class = None
        self.relist()
        return task

    def cut_short(self) -> list[Task]:
        """Its tasks with a learned `min_time`, whose class depends on the queues."""
        items = (entry[3] for entry in self._heap if entry[3].task_class is self)
        return [item for item in items if isinstance(item, Task) and item.min_time]

    def is_stale(self, now: float) -> bool:
        if self.waiting or self.slots or self.reserved or self._last_used is None:
            self._last_used = now
        return now - self._last_used > _KEPT_EMPTY


class Backlog:
    def __init__(self, router: Router, kinds: dict[Traits, Kind]) -> None:
        self.classes: dict[ClassKey, TaskClass] = {}
        self.woken: dict[TaskClass, None] = {}  # since the last placement: more may start
        self.emptied: list[TaskClass] = []  # and these lost tasks while they held reservations
        self.has_grown = False  # since the last plan
        self._router = router
        self._kinds = kinds
        self._serials = count()
        self._last: tuple[object, TaskClass] | None = None  # a template and its class

    def add_job(self, job: Job) -> None:
        if fresh := job.fresh:
            task_class = job.task_class = self.class_of(job)
            self._grow(task_class, fresh)
            task_class.push(job.id, math.inf, next(self._serials), job)

    def add_task(self, task: Task) -> None:
        task_class = task.task_class = self.class_of(task.job, task)
        self._grow(task_class, 1)
        task_class.push(task.job.id, task.position, next(self._serials), task)

    def remove(self, item: Job | Task) -> None:
        """A job's fresh tasks, or one task. Harmless if they do not wait here."""
        if task_class := item.task_class:
            task_class.waiting -= item.fresh if isinstance(item, Job) else 1
            item.task_class = None
            task_class.relist()
            if task_class.reserved:
                self.emptied.append(task_class)

    def class_of(self, job: Job, task: Task | None = None) -> TaskClass:
        is_plain = task is None or (task.avoid is None and task.min_time is None)
        if is_plain and self._last and self._last[0] is job.template:
            return self._last[1]
        template = job.template.value
        request = template.request
        if task and task.min_time:
            request = self._router.with_min_time(request, task.min_time)
        limited = job if template.max_parallel or template.max_per_node else None
        # A prefetched task may start before a failure or a loss is known.
        may_prefetch = not limited and template.max_restarts > 0 and template.max_fails is None
        key = ClassKey(
            *(request, template.priority, task.avoid if task else None, limited),
            *(may_prefetch and request.nodes == 1, template.interpreter is not None),
        )
        task_class = self.classes.get(key)
        if task_class is None:
            task_class = self.classes[key] = TaskClass(key, next(self._serials))
            self._route(task_class)
        if is_plain and not limited:
            self._last = job.template, task_class
        return task_class

    def add_kind(self, kind: Kind) -> None:
        for task_class in self.classes.values():
            self._admit(task_class, kind)

    def remove_kind(self, kind: Kind) -> None:
        for task_class in self.classes.values():
            task_class.leave(kind)

    def reroute(self) -> None:
        for task_class in self.classes.values():
            task_class.leave_all()
            self._route(task_class)
            self.woken[task_class] = None
        for task in [task for each in self.classes.values() for task in each.cut_short()]:
            self.remove(task)
            self.add_task(task)
        self.has_grown = True

    def sweep(self, now: float) -> None:
        for key, task_class in list(self.classes.items()):
            if not task_class.waiting:
                task_class.since = 0.0
            elif not task_class.since:
                task_class.since = now
            unused = not (task_class.waiting or task_class.slots or task_class.reserved)
            if task_class.is_stale(now) or (unused and (key.limited or key.avoid)):
                del self.classes[key]
                self._last = None

    def _grow(self, task_class: TaskClass, tasks: int) -> None:
        if not task_class.waiting:
            self.woken[task_class] = None
        task_class.waiting += tasks
        self.has_grown = True

    def _route(self, task_class: TaskClass) -> None:
        task_class.routes = self._router.routes(task_class.request)
        for kind in self._kinds.values():
            self._admit(task_class, kind)

    def _admit(self, task_class: TaskClass, kind: Kind) -> None:
        if standing := self._router.standing(task_class.request, task_class.routes, kind.traits):
            task_class.join(kind, standing)
