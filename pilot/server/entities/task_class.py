"""A class: waiting tasks with equal requests, which scheduling treats as one.

Tasks with `--or` have a class for each request, their *ways*. They wait in the first, and the
others share its line.
"""

from enum import Enum
from heapq import heappop, heappush
from typing import TYPE_CHECKING, NamedTuple

from pilot.model.matching import Request
from pilot.server.entities.counters import Counters
from pilot.server.entities.job import Job, Task
from pilot.server.entities.lane import Lane, LaneEntry
from pilot.server.entities.pace import Pace
from pilot.server.entities.worker import Group, Kind

if TYPE_CHECKING:
    from pilot.server.entities.run import Slot

_KEPT_EMPTY = 300.0  # seconds


class Standing(Enum):
    OWN = "own"
    GUEST = "guest"  # backfill: it may use only what the worker's own tasks leave idle
    SMALLER = "smaller"  # a guest from the allocation's own queue, which has a smaller size for it


class ClassKey(NamedTuple):
    request: Request
    priority: int
    avoid: tuple[int, str] | None
    limited: Job | None  # the one job of a class with --max-parallel, --max-per-node or a throttle
    may_prefetch: bool
    needs: frozenset[str]  # the features that a worker must have
    pace: Pace | None = None  # of all its jobs
    alternatives: tuple[Request, ...] = ()


class TaskClass:
    def __init__(self, key: ClassKey, serial: int, first: "TaskClass | None" = None) -> None:
        self.request, self.priority, self.avoid = key.request, key.priority, key.avoid
        self.limited, self.may_prefetch, self.needs = key.limited, key.may_prefetch, key.needs
        self.is_wide = self.request.nodes > 1 or self.request.all_cpus
        self.waiting = 0
        self.since = 0.0  # when it last began to wait, as seen by a plan or `Backlog.sweep`
        self.pace = key.pace
        self.turnover = key.pace or Pace()  # of whatever has left its line since that was empty
        # Equal for the classes whose tasks follow each other on a slot.
        self.line = key._replace(pace=None, alternatives=())
        self.first = first or self
        self.others: tuple[TaskClass, ...] = ()  # only the first way lists them
        self.counters: Counters | None = None  # if it needs any
        self.routes: list[tuple[str, int]] = []
        self.standing: dict[Kind, Standing] = {}
        self.slots: dict[Slot, None] = {}  # those that run its tasks; one per multi-node run
        self.chains: dict[Slot, None] = {}  # slots that hold prefetched runs
        self.reserved: set[Group] = set()
        self.first_job = 0
        self._serial = serial
        self._lanes: list[Lane] = []
        self._listed: LaneEntry | None = None
        # By job id and position. An entry whose item has left the class is dropped when it is met.
        self._heap: list[tuple[int, float, int, Job | Task]] = first._heap if first else []
        self._last_used: float | None = None

    @property
    def ways(self) -> tuple["TaskClass", ...]:
        return self.first, *self.first.others

    @property
    def headroom(self) -> int:
        """How many more may start, if there is room on workers."""
        room = self.own_headroom
        return min(room, self.counters.room(self)) if self.counters else room

    @property
    def own_headroom(self) -> int:
        """How many more may start, as far as --max-parallel and the job's throttle go."""
        job, room = self.limited, self.waiting
        if job and job.template.value.max_parallel is not None:
            room = min(room, job.template.value.max_parallel - job.parallel)
        return min(room, job.throttle.most - job.active) if job and job.throttle else room

    @property
    def expected_length(self) -> float | None:
        return self.pace.mean if self.pace else self.request.time

    @property
    def next_up(self) -> Job | Task | None:
        return self._heap[0][3] if self._heap else None

    @property
    def next_may_restart(self) -> bool:
        item = self.next_up
        if isinstance(item, Task):
            return item.restarts < item.job.template.value.max_restarts
        return item is None or item.template.value.max_restarts > 0

    @property
    def next_may_be_moved(self) -> bool:
        item = self.next_up
        return item.may_be_moved if isinstance(item, Task) else self.next_may_restart

    def is_smaller_than(self, kind: Kind) -> bool:
        return self.standing.get(kind) is Standing.SMALLER

    def relist(self) -> None:
        """Moves the class within its lanes, which are sorted by each class's first waiting job."""
        heap = self._heap
        if not self.waiting:
            heap.clear()
        while heap and heap[0][3].task_class is not self.first:
            heappop(heap)
        first_job = heap[0][0] if heap else 0
        if first_job != self.first_job:
            self.unlist()
            self.first_job = first_job
            if first_job:
                self._listed = LaneEntry(-self.priority, first_job, self._serial, self)
                for lane in self._lanes:
                    lane.enter(self._listed)
        if self.counters:
            self.counters.reorder()
        for other in self.others:
            other.relist()

    def count(self, change: int) -> None:
        """Of the first way: so many more tasks wait."""
        self.waiting += change
        for other in self.others:
            other.waiting = self.waiting

    def unlist(self) -> None:
        if self._listed:
            for lane in self._lanes:
                lane.leave(self._listed)
        self._listed, self.first_job = None, 0

    def join(self, kind: Kind, standing: Standing) -> None:
        self.standing[kind] = standing
        lanes = [kind.own] if standing is Standing.OWN else [kind.guests]
        if standing is Standing.OWN and self.is_wide:
            lanes.append(kind.wide)
        elif standing is Standing.OWN and self.request.gpus:
            lanes.append(kind.for_gpus)
        self._lanes += lanes
        if self._listed:
            for lane in lanes:
                lane.enter(self._listed)

    def leave(self, kind: Kind) -> None:
        if self.standing.pop(kind, None):
            gone = (id(kind.own), id(kind.wide), id(kind.for_gpus), id(kind.guests))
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
        self.first.count(-1)
        if isinstance(item, Job):
            task = item.issue()
            if item.fresh:
                return task
        else:
            task = item
        item.task_class = None
        self.first.relist()
        return task

    def waiting_jobs(self) -> list[int]:
        return sorted({job for job, _, _, item in self._heap if item.task_class is self.first})

    def cut_short(self) -> list[Task]:
        """Its tasks with a learned `min_time`, whose class depends on the queues."""
        items = (entry[3] for entry in self._heap if entry[3].task_class is self)
        return [item for item in items if isinstance(item, Task) and item.min_time]

    @property
    def is_used(self) -> bool:
        return bool(self.waiting) or any(way.slots or way.reserved for way in self.ways)

    def is_stale(self, now: float) -> bool:
        if self.is_used or self._last_used is None:
            self._last_used = now
        return now - self._last_used > _KEPT_EMPTY
