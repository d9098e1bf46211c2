"""Runs, and the slots on which they execute. `pilot.protocol.messages` defines both words."""

import math
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pilot.model.units import PARTS, total
from pilot.protocol.messages import Ended, Measured, Present, Sample
from pilot.server.entities.capacity import Share, parts_of_each_gpu
from pilot.server.entities.job import Task
from pilot.server.entities.worker import NEARLY_ALL, Worker
from pilot.server.store.records import NodeReport, Outcome, RunRecord, SlotRecord

if TYPE_CHECKING:
    from pilot.server.entities.task_class import TaskClass

_ALL = 0.99


class Slot:
    __slots__ = (
        *("gpu_ids", "gpus", "id", "is_guest", "node_share", "runs", "share", "task_class"),
        *("record", "worker"),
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
        self.record = SlotRecord(
            slot, worker.id, share.cpus, share.gpus, is_guest, share.pool, share.zones
        )
        profile = worker.profile
        self.node_share = share.cpus / profile.cpus
        self.gpus = 0.0
        self.gpu_ids: tuple[str, ...] = ()
        if share.gpus:
            self.gpu_ids = tuple(profile.gpus[place] for place in share.gpus)
            self.gpus = len(share.gpus) * parts_of_each_gpu(task_class.request) / PARTS
            self.node_share = max(self.node_share, self.gpus / len(profile.gpus))

    def expected_end(self, now: float) -> float | None:
        """When its running task should end: at its job's pace, or else by its time limit."""
        run = self.runs[0]
        started, pace, limit = run.started or now, run.task.job.pace, run.request.time
        if pace and pace.explains(now - started):
            return max(started + min(pace.mean, limit or math.inf), now)
        return None if limit is None else max(started + limit, now)

    def may_be_restarted(self, now: float) -> bool:
        """True if the walltime may cut its task short, which would then run again."""
        run, deadline = self.runs[0], self.worker.deadline
        if deadline is None or (self.expected_end(now) or math.inf) <= deadline:
            return False
        has_restarts = run.task.restarts < run.task.job.template.value.max_restarts
        return has_restarts and not self.has_it_all(deadline - (run.started or now))

    def has_it_all(self, seconds: float) -> bool:
        """True if a task that outlasts so much time here would outlast any such allocation."""
        worker, allocation = self.worker, self.worker.group.allocation
        whole = allocation.queue.task_time if allocation else None
        if not allocation or whole is None or worker.deadline is None or self.is_guest:
            return False
        if allocation.order.min_walltime is None:
            whole = min(whole, worker.deadline - worker.joined)
        # One that was bought ahead may have idled for a part of its time.
        return seconds >= (_ALL if allocation.queue.buy_ahead else NEARLY_ALL) * whole


class Run:
    __slots__ = (
        *("assigned", "attempt", "id", "is_revoked", "is_void", "losses", "reports", "request"),
        *("resends", "slots", "started", "task", "has_new_time"),
    )

    def __init__(self, run: int, task: Task, slots: tuple[Slot, ...], now: float) -> None:
        self.id = run
        self.task = task
        self.attempt = task.attempt
        self.request = slots[0].task_class.request  # this attempt's own
        self.has_new_time = False  # by `pq modify`, the one change that reaches a run
        self.slots = slots  # one per node
        self.assigned = now
        self.started: float | None = None  # None while prefetched
        self.is_void = False  # its task was canceled; it holds its slot until it is dead
        self.is_revoked = False
        self.losses = 0  # how many of its workers were lost while they held it
        self.resends = 0  # of a multi-node run, to nodes that had not received it
        self.reports: dict[int, Ended] = {}  # of a multi-node run, by worker, in order of arrival

    @property
    def cpus(self) -> int:
        """Those reserved for it, over all nodes."""
        return sum([slot.share.cpus for slot in self.slots])

    @property
    def gpus(self) -> float:
        return sum([slot.gpus for slot in self.slots]) or 0  # a whole number is stored shorter

    @property
    def is_being_killed(self) -> bool:
        return self.is_void or any(map(self.ends_all, self.reports.items()))

    @property
    def stall(self) -> str | None:
        """What it waits for, if one of its workers has said that it is stalled."""
        causes = (slot.worker.stalled.get(self.id) for slot in self.slots)
        return next(filter(None, causes), None)

    def samples(self) -> list[Sample] | None:
        """The latest from each of its nodes, if each has sent one."""
        found = [slot.worker.sample(self.id) for slot in self.slots]
        return list(filter(None, found)) if all(found) else None

    def use(self) -> Present:
        """Over all its nodes."""
        parts = [sample.present for sample in self.samples() or ()]
        return Present(*(total(column) for column in zip(*parts, strict=True)))

    def ends_all(self, report: tuple[int, Ended]) -> bool:
        """True if this node's report means that the run must be killed on its other nodes.

        That is so for any report from the first node, and for a failure on any other.
        """
        worker, ended = report
        return worker == self.slots[0].worker.id or not succeeded(ended)

    def record(self) -> RunRecord:
        return RunRecord(
            self.id,
            self.assigned,
            tuple([slot.record for slot in self.slots]),
            tuple(map(NodeReport._make, self.reports.items())) if self.reports else (),
            self.request,
            self.has_new_time,
        )


def succeeded(ended: Ended) -> bool:
    return ended.exit_code == 0 and ended.reason == "exit"


def over_nodes(each_node: Sequence[Measured | None]) -> Measured | None:
    """What one node does not know is unknown."""
    if not any(each_node):
        return None
    cpus, times, peaks, shares, excesses = zip(*(e or Measured() for e in each_node), strict=True)
    return Measured(
        peak_cpus=None if None in cpus else max(cpus),
        gpu_time=total(times),
        peak_gpu_mem=None if None in peaks else max(peaks),
        gpu_mem=None if None in shares else min(shares),
        is_over_share=any(excesses),
    )


def placed(outcome: Outcome, run: Run) -> Outcome:
    """The outcome, with where the run is, since when, what it asked for, and its use so far."""
    nodes = tuple(slot.worker.profile.host for slot in run.slots)
    if samples := run.samples():
        outcome = outcome._replace(
            cpu_time=sum(sample.cpu_time for sample in samples),
            peak_mem=max(sample.peak_mem for sample in samples),
            measured=over_nodes([sample.measured for sample in samples]),
        )
    return outcome._replace(
        alloc=queue_name(run),
        batch_id=batch_id(run),
        nodes=nodes,
        started=run.started,
        request=run.request,
        cpus=run.cpus,
        gpus=run.gpus,
    )


def queue_name(run: Run) -> str | None:
    worker = run.slots[0].worker
    if allocation := worker.group.allocation:
        return allocation.order.queue.name
    if worker.profile.pools:
        return run.slots[0].share.pool
    names = worker.profile.allocs
    if not names:
        return None
    return next((name for name in run.request.allocs if name in names), names[0])


def batch_id(run: Run) -> str | None:
    worker = run.slots[0].worker
    allocation = worker.group.allocation
    return worker.profile.batch_id or (allocation.batch_id if allocation else None)
