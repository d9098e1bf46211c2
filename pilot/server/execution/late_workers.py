"""Gives a lost worker that comes back its runs again, unless other attempts have replaced them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pilot.model.matching import Request
from pilot.protocol import messages as m
from pilot.server.entities.capacity import Share
from pilot.server.entities.job import Task
from pilot.server.entities.worker import Worker
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle

_PATIENCE = 30.0  # for the rest of a run's nodes, once one is back


@dataclass
class _Return:
    since: float
    reports: dict[Worker, m.Ended | None] = field(default_factory=dict)  # None while it runs there


class LateWorkers:
    def __init__(
        self, lifecycle: Lifecycle, registry: WorkerRegistry, dispatcher: RunDispatcher
    ) -> None:
        self._lifecycle = lifecycle
        self._registry = registry
        self._dispatcher = dispatcher
        self._lost = dispatcher.lost
        self._returns: dict[int, _Return] = {}  # by run

    def is_awaited(self, run: int) -> bool:
        """Whether the run is to be spared for now, as its other nodes may yet come back."""
        return run in self._returns

    def came_back(
        self, worker: Worker, held: Iterable[int], ended: Iterable[m.Ended], now: float
    ) -> None:
        """Takes on again those of its runs that were lost with it, as far as that is possible."""
        if not self._lost:
            return
        reports: dict[int, m.Ended | None] = {each.run: each for each in ended}
        for run, report in sorted((dict.fromkeys(held) | reports).items()):
            task = self._waiting_task(run)
            if task and task.lost_run and not (report and _is_cut_short(report)):
                found = self._returns.setdefault(run, _Return(now))
                found.reports[worker] = report
                if {each.id for each in found.reports} >= {
                    s.worker for s in task.lost_run.run.slots
                }:
                    del self._returns[run]
                    self._resume(task, found.reports, now)

    def tick(self, now: float) -> None:
        for run, found in list(self._returns.items()):
            if now - found.since > _PATIENCE or not self._waiting_task(run):
                del self._returns[run]
                self._kill(run, found.reports)
        for run in [run for run in self._lost if not self._waiting_task(run)]:
            del self._lost[run]

    def _waiting_task(self, run: int) -> Task | None:
        task = self._lost.get(run)
        if task and task.lost_run and task.lost_run.run.id == run:
            return task if task.job.tasks.get(task.id) is task else None
        return None

    def _resume(self, task: Task, reports: Mapping[Worker, m.Ended | None], now: float) -> None:
        assert task.lost_run
        lost, workers = task.lost_run, {worker.id: worker for worker in reports}
        is_over = all(reports.values())
        for slot in lost.run.slots:
            worker = workers[slot.worker]
            is_free = (
                is_over
                or slot.id in worker.slots
                or worker.free.has(lost.run.request, Share.of(slot))
            )
            if worker.is_gone or not is_free or self._is_limited(task, lost.run.request, worker):
                self._kill(lost.run.id, reports)
                return
        self._lifecycle.take_from_backlog(task)
        task.restarts, task.note, task.lost_run = lost.restarts, None, None
        self._dispatcher.resume(task, lost.run, workers.__getitem__)
        self._lifecycle.touch(task)
        for worker, report in reports.items():
            worker.strays.discard(lost.run.id)
            if report:
                self._dispatcher.report(worker, report, now)
            self._registry.review(worker)

    def _is_limited(self, task: Task, request: Request, worker: Worker) -> bool:
        """Whether other tasks have taken its place under a limit that spans workers."""
        job, template = task.job, task.job.template.value
        on_host = job.on_hosts[worker.node] if job.on_hosts else 0
        return (
            job.parallel >= (template.max_parallel or math.inf)
            or on_host >= (template.max_per_node or math.inf)
            or not self._dispatcher.has_counters_for(request)
        )

    def _kill(self, run: int, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if run in worker.strays:
                self._registry.send(worker, m.Kill(run))


def _is_cut_short(ended: m.Ended) -> bool:
    return ended.reason in (m.RETURNED, m.WORKER_LOST, m.WALLTIME)
