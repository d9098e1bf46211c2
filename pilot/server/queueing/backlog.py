"""Runnable tasks, in classes of equal requests. Scheduling looks at classes, never at tasks."""

import math
from collections.abc import Container
from itertools import count

from pilot.model.matching import Request
from pilot.protocol import features
from pilot.server.entities.job import Job, Task
from pilot.server.entities.pace import Pace
from pilot.server.entities.run import Run
from pilot.server.entities.task_class import ClassKey, TaskClass
from pilot.server.entities.worker import Kind, Traits
from pilot.server.queueing.chore import FEW_CLASSES, LONGEST_REST
from pilot.server.queueing.paces import Paces
from pilot.server.queueing.routing import Router

_LONG = 2.0  # seconds; a task that takes less fits whatever walltime is left
_MOVED_AT_ONCE = 16
_MOST_EXACT = FEW_CLASSES // 4


class Backlog:
    def __init__(
        self, router: Router, kinds: dict[Traits, Kind], set_aside: Container[int]
    ) -> None:
        """The tasks of the jobs in `set_aside` are kept out."""
        self._set_aside = set_aside
        self.classes: dict[ClassKey, TaskClass] = {}
        self.woken: dict[TaskClass, None] = {}  # those of which more tasks may now start
        self.emptied: list[TaskClass] = []  # those that may hold needless reservations
        self.has_grown = False  # tasks were added since the last plan
        self.revision = 0  # rises when tasks are added, removed or routed anew
        self._unswept: list[ClassKey] = []
        self._sweep_size = 0
        self._router = router
        self._kinds = kinds
        self._serials = count()
        self._paces = Paces()
        self._last: tuple[object, TaskClass] | None = None  # a template and its class

    def add_job(self, job: Job) -> None:
        if (fresh := job.fresh) and job.id not in self._set_aside:
            task_class = job.task_class = self.class_of(job)
            self._grow(task_class, fresh)
            task_class.push(job.id, math.inf, next(self._serials), job)

    def add_task(self, task: Task) -> None:
        if task.job.id in self._set_aside:
            return
        task_class = task.task_class = self.class_of(task.job, task)
        self._grow(task_class, 1)
        task_class.push(
            task.job.id, math.inf if task.goes_last else task.position, next(self._serials), task
        )

    def remove(self, item: Job | Task) -> None:
        """Takes out a job's fresh tasks, or one task. It does nothing if they do not wait here."""
        if task_class := item.task_class:
            task_class.waiting -= item.fresh if isinstance(item, Job) else 1
            item.task_class = None
            task_class.relist()
            self.revision += 1
            if task_class.reserved:
                self.emptied.append(task_class)

    def class_of(
        self, job: Job, task: Task | None = None, request: Request | None = None
    ) -> TaskClass:
        """The class of a job's fresh tasks, of one task, or of an attempt with this `request`."""
        is_plain = request is None and (task is None or not (task.avoid or task.min_time))
        pace = self._paces.of(job)
        if pace and not job.started and len(self.classes) > _MOST_EXACT:
            # A class for each of very many commands would slow everything down.
            pace = self._paces.rounded(pace) if pace.mean >= _LONG else None
        is_plain = is_plain and not job.throttle and not pace
        if is_plain and self._last and self._last[0] is job.template:
            return self._last[1]
        template = job.template.value
        if request is None:
            request = template.request
            if task and task.min_time:
                request = self._router.with_min_time(request, task.min_time)
        needs = job.template.needs
        # The server alone enforces a learned `min_time`, so any worker can take such a task.
        if request._replace(min_time=template.request.min_time) != template.request:
            needs |= {features.OWN_REQUEST, *features.options_in(request)}
        limited = job if template.max_parallel or template.max_per_node or job.throttle else None
        # A prefetched task may start before a failure or a loss is known.
        may_prefetch = not limited and template.max_restarts > 0 and template.max_fails is None
        key = ClassKey(
            request=request,
            priority=template.priority,
            avoid=task.avoid if task else None,
            limited=limited,
            may_prefetch=may_prefetch and request.nodes == 1,
            needs=needs,
            pace=pace,
        )
        task_class = self.classes.get(key)
        if task_class is None:
            task_class = self.classes[key] = TaskClass(key, next(self._serials))
            self._route(task_class)
        if is_plain and not limited:
            self._last = job.template, task_class
        return task_class

    def note_success(self, run: Run, seconds: float, now: float) -> None:
        """Learns from it, and moves the waiting tasks that it tells of to a class of that pace."""
        job, task_class = run.task.job, run.slots[0].task_class
        self._paces.note(job, seconds, now)
        if job.task_class and not job.task_class.pace:
            self._move(job)
        if task_class.pace:
            return
        if job.finished == 0:  # so that each job counts once
            task_class.turnover.note(seconds, now)
        # Equal jobs are moved as they come up, since there may be very many.
        for _ in range(_MOVED_AT_ONCE if seconds >= _LONG else 0):
            following = task_class.next_up
            if not (isinstance(following, Job) and self._paces.of(following)):
                break
            self._move(following)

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
        self.revision += 1

    def sweep(self, now: float) -> None:
        """Forgets unused classes. It runs each second, and takes many classes a part at a time."""
        if not self._unswept:
            self._unswept = list(self.classes)
            self._sweep_size = max(FEW_CLASSES, len(self.classes) // LONGEST_REST + 1)
        for _ in range(min(self._sweep_size, len(self._unswept))):
            task_class = self.classes[key := self._unswept.pop()]
            if not task_class.waiting:
                task_class.since = 0.0
            elif not task_class.since:
                task_class.since = now
            unused = not (task_class.waiting or task_class.slots or task_class.reserved)
            if task_class.is_stale(now) or (unused and (key.limited or key.avoid or key.pace)):
                del self.classes[key]
                self._last = None

    def _move(self, job: Job) -> None:
        self.remove(job)
        self.add_job(job)

    def _grow(self, task_class: TaskClass, tasks: int) -> None:
        if not task_class.waiting:
            self.woken[task_class] = None
            task_class.turnover = task_class.pace or Pace()
        task_class.waiting += tasks
        self.revision += 1
        self.has_grown = True

    def _route(self, task_class: TaskClass) -> None:
        task_class.routes = self._router.routes(task_class.request)
        for kind in self._kinds.values():
            self._admit(task_class, kind)

    def _admit(self, task_class: TaskClass, kind: Kind) -> None:
        if standing := self._router.standing(task_class.request, task_class.routes, kind.traits):
            task_class.join(kind, standing)
