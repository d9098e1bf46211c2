"""Runs, and the slots on which they execute. `pilot.protocol.messages` defines both words."""

from collections import deque
from typing import TYPE_CHECKING, Any

from pilot.model.units import PARTS
from pilot.protocol.messages import Ended
from pilot.server.entities.capacity import Share, parts_of_each_gpu
from pilot.server.entities.job import Task
from pilot.server.entities.worker import Worker

if TYPE_CHECKING:
    from pilot.server.entities.task_class import TaskClass


class Slot:
    __slots__ = (
        *("gpu_ids", "gpus", "id", "is_guest", "node_share", "runs", "share", "task_class"),
        "worker",
    )

    def __init__(
        self, slot: int, worker: Worker, task_class: "TaskClass", share: Share, is_guest: bool
    ) -> None:
        self.id = slot
        self.worker = worker
        self.task_class = task_class
        self.share = share
        self.is_guest = is_guest
        self.runs: deque[Run] = deque()  # the first is running
        profile = worker.profile
        self.node_share = share[0] / profile.cpus
        self.gpus = 0.0
        self.gpu_ids: tuple[str, ...] = ()
        if share[1]:
            self.gpu_ids = tuple(profile.gpus[place] for place in share[1])
            self.gpus = len(share[1]) * parts_of_each_gpu(task_class.request) / PARTS
            self.node_share = max(self.node_share, self.gpus / len(profile.gpus))


class Run:
    __slots__ = (
        *("assigned", "attempt", "id", "is_revoked", "is_void", "reports", "slots", "started"),
        "task",
    )

    def __init__(self, run: int, task: Task, slots: tuple[Slot, ...], now: float) -> None:
        self.id = run
        self.task = task
        self.attempt = task.attempt
        self.slots = slots  # one per node
        self.assigned = now
        self.started: float | None = None  # None while prefetched
        self.is_void = False  # its task has ended without it; it holds room until it is dead
        self.is_revoked = False
        self.reports: dict[int, Ended] = {}  # of a multi-node run, by worker, in order of arrival

    @property
    def is_being_killed(self) -> bool:
        return self.is_void or any(map(self.ends_all, self.reports.items()))

    def ends_all(self, report: tuple[int, Ended]) -> bool:
        """Only a later node that has done its part well leaves the others running."""
        worker, ended = report
        return worker == self.slots[0].worker.id or not succeeded(ended)

    def record(self) -> tuple[Any, ...]:
        """The fields of a `RunRecord`."""
        slots = [(slot.id, slot.worker.id, *slot.share, slot.is_guest) for slot in self.slots]
        return self.id, self.assigned, slots, tuple(self.reports.items())


def succeeded(ended: Ended) -> bool:
    return ended.exit_code == 0 and ended.reason == "exit"
