"""Workers that are kept free for one blocked task."""

import math
from dataclasses import dataclass

from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Worker


@dataclass
class Reservation:
    task_class: TaskClass
    workers: dict[Worker, None]  # fewer than its nodes while the allocation is starting
    start: float  # when running tasks' time limits will have freed them; may be infinite
    is_overtaking: bool

    def yields_to(self, other: TaskClass) -> bool:
        return other is self.task_class or _claim(other) < _claim(self.task_class)

    def shuts_out(self, other: TaskClass, worker: Worker) -> bool:
        """True if neither `other` nor any class behind it may start ahead of the reservation."""
        reserved = self.task_class
        return (
            worker in self.workers
            and not worker.free.pools
            and (reserved.request.all_cpus or worker.free.cpus <= reserved.request.cpus)
            and self.start == math.inf
            and (-other.priority, other.first_job) > (-reserved.priority, reserved.first_job)
        )

    def admits(self, other: TaskClass, worker: Worker, now: float) -> bool:
        """True if `other`, which fits the worker now, may start there despite the reservation."""
        if worker not in self.workers or self.yields_to(other):
            return True
        if worker.free.pools:
            return True  # `queueing.pool_room` keeps only devices there, not the whole worker
        if other.first is self.task_class.first:  # another way for the same tasks
            return True
        if self.lets_slip_in(other, now):
            return True
        reserved = self.task_class.request
        return not reserved.all_cpus and worker.free.leaves_room(other.request, reserved)

    def lets_slip_in(self, other: TaskClass, now: float) -> bool:
        """True if the `--time` of `other` ends before the reserved task can start."""
        limit = other.request.time
        return limit is not None and now + limit <= self.start < math.inf


def _claim(task_class: TaskClass) -> tuple[int, bool, int]:
    return -task_class.priority, not task_class.is_wide, task_class.first_job
