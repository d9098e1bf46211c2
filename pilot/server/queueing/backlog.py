"""Runnable tasks, in classes of equal requests. Scheduling looks at classes, never at tasks."""

import math
from collections.abc import Container, Iterator
from itertools import count

from pilot.model.matching import Request
from pilot.protocol import features
from pilot.server.entities.counters import Counters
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
        self.classes: dict[ClassKey, TaskClass] = {}  # without their other ways
        self.counters = Counters(lambda task_class: router.could_run(task_class, self._swept))
        self._swept = 0.0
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

    def add_to_job(self, job: Job, tasks: int) -> None:
        """So many more of its tasks have become fresh."""
        if job.task_class:
            self._grow(job.task_class, tasks)
        else:
            self.add_job(job)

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
            task_class.count(-item.fresh if isinstance(item, Job) else -1)
            item.task_class = None
            task_class.relist()
            self.revision += 1
            self.emptied += (way for way in task_class.ways if way.reserved)

    def every_way(self) -> Iterator[TaskClass]:
        for task_class in self.classes.values():
            yield task_class
            yield from task_class.others

    def count_run(self, request: Request, sign: int) -> None:
        """A run with resources begins (1) or ends (-1)."""
        self.counters.adjust(request, sign)
        self.woken.update((each, None) for each in self.counters.classes if each.waiting)
        self.has_grown |= sign < 0 and bool(self.counters.classes)

    def class_of(
        self, job: Job, task: Task | None = None, request: Request | None = None
    ) -> TaskClass:
        """The class of a job's fresh tasks, of one task, or of an attempt with this `request`."""
        is_plain = request is None and (
            task is None or not (task.avoid or task.min_time or task.own)
        )
        pace = self._paces.of(job)
        if pace and not job.started and len(self.classes) > _MOST_EXACT:
            # A class for each of very many commands would slow everything down.
            pace = self._paces.rounded(pace) if pace.mean >= _LONG else None
        is_plain = is_plain and not job.throttle and not pace
        if is_plain and self._last and self._last[0] is job.template:
            return self._last[1]
        template = job.template.value
        requests = (request,) if request else self._requests(job, task)
        request, needs = requests[0], job.template.needs
        if _as_for_workers(request) != _as_for_workers(template.request):
            needs |= {features.OWN_REQUEST, *features.of_workers_in(request)}
        elif template.alternatives:
            needs |= {features.OWN_REQUEST}
        limited = job if template.max_parallel or template.max_per_node or job.throttle else None
        # A prefetched task may start before a failure or a loss is known.
        may_prefetch = not limited and template.max_restarts > 0 and template.max_fails is None
        may_prefetch = may_prefetch and not (template.alternatives or request.counters)
        key = ClassKey(
            request=request,
            priority=template.priority,
            avoid=task.avoid if task else None,
            limited=limited,
            may_prefetch=may_prefetch and request.nodes == 1,
            needs=needs,
            pace=None if request.alternative else pace,
            alternatives=requests[1:],
        )
        task_class = self.classes.get(key)
        if task_class is None:
            task_class = self.classes[key] = self._new_class(key)
            keys = (key._replace(request=each, pace=None) for each in key.alternatives)
            task_class.others = tuple(self._new_class(each, task_class) for each in keys)
            if job.shared_runs:
                job.shared_runs.classes[task_class] = None
        if is_plain and not limited:
            self._last = job.template, task_class
        return task_class

    def note_success(self, run: Run, seconds: float, now: float) -> None:
        """Learns from it, and moves the waiting tasks that it tells of to a class of that pace."""
        job, task_class = run.task.job, run.slots[0].task_class
        if run.request.alternative:  # which says nothing of how long the first way takes
            task_class.turnover.note(seconds, now)
            return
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
        for task_class in self.every_way():
            self._admit(task_class, kind)

    def remove_kind(self, kind: Kind) -> None:
        for task_class in self.every_way():
            task_class.leave(kind)

    def reroute(self) -> None:
        for task_class in self.every_way():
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
        self._swept = now
        self.counters.reorder()
        if not self._unswept:
            self._unswept = list(self.classes)
            self._sweep_size = max(FEW_CLASSES, len(self.classes) // LONGEST_REST + 1)
        for _ in range(min(self._sweep_size, len(self._unswept))):
            task_class = self.classes[key := self._unswept.pop()]
            if not task_class.waiting:
                task_class.since = 0.0
            elif not task_class.since:
                task_class.since = now
            is_passing = key.limited or key.avoid or key.pace
            if task_class.is_stale(now) or (is_passing and not task_class.is_used):
                del self.classes[key]
                if key.limited and key.limited.shared_runs:
                    key.limited.shared_runs.classes.pop(task_class, None)
                for way in task_class.ways:
                    self.counters.classes.pop(way, None)
                self._last = None

    def set_counters(self, totals: dict[str, int]) -> None:
        """If their names change, all waiting tasks must then be added anew."""
        self.counters.totals, self._last = totals, None
        self.counters.reorder()

    def _requests(self, job: Job, task: Task | None) -> tuple[Request, ...]:
        requests = task.requests if task else job.template.value.requests
        if task and (learned := task.min_time):
            requests = tuple(self._router.with_min_time(each, learned) for each in requests)
        return tuple(map(self._router.with_counters, requests))

    def _new_class(self, key: ClassKey, first: TaskClass | None = None) -> TaskClass:
        task_class = TaskClass(key, next(self._serials), first)
        if key.request.counters:
            task_class.counters = self.counters
            self.counters.classes[task_class] = None
        self._route(task_class)
        return task_class

    def _move(self, job: Job) -> None:
        self.remove(job)
        self.add_job(job)

    def _grow(self, task_class: TaskClass, tasks: int) -> None:
        if not task_class.waiting:
            self.woken.update(dict.fromkeys(task_class.ways))
            task_class.turnover = task_class.pace or Pace()
        task_class.count(tasks)
        self.revision += 1
        self.has_grown = True

    def _route(self, task_class: TaskClass) -> None:
        task_class.routes = self._router.routes(task_class.request)
        for kind in self._kinds.values():
            self._admit(task_class, kind)

    def _admit(self, task_class: TaskClass, kind: Kind) -> None:
        if standing := self._router.standing(task_class.request, task_class.routes, kind.traits):
            task_class.join(kind, standing)


def _as_for_workers(request: Request) -> Request:
    """Without what the server alone enforces."""
    return request._replace(min_time=None, resources=(), counters=(), more_mem=(), more_time=())
