"""Sets a bad node aside and runs its victims again. If they fail elsewhere too, it is taken back.

Bad inputs can come in a row, and only another node's try tells them from a bad node. So without a
victim that may run again, a worker is set aside only for a while.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from autoalloc.allocator import Allocator
from pilot.server.entities.job import Task
from pilot.server.entities.worker import Worker
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.store.event_log import EventLog, TaskRequeued

_CHARGE = "tasks in a row of jobs that succeed elsewhere"
_FAILED_VICTIMS = 3
_TOO_MANY_HOSTS = 3  # a task that fails on so many is likelier to be bad than they all are
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 4 * 3600.0


@dataclass
class _Verdict:
    witnesses: set[int]
    victims: int = 0
    failed_victims: int = 0


class Verdicts:
    def __init__(
        self, lifecycle: Lifecycle, registry: WorkerRegistry, allocator: Allocator, events: EventLog
    ) -> None:
        self._lifecycle = lifecycle
        self._registry = registry
        self._allocator = allocator
        self._events = events
        self._open: dict[int, _Verdict] = {}  # by worker, until its victims have decided it
        self._pauses: Counter[int] = Counter()

    @staticmethod
    def stands_against(worker: Worker) -> bool:
        return _CHARGE in (worker.set_aside or "")

    def restore(self, victim: Task) -> None:
        for worker, _ in victim.victim_of:
            others = self._registry.workers.keys() - {worker}
            self._open.setdefault(worker, _Verdict(others)).victims += 1

    def set_aside(
        self,
        worker: Worker,
        failures: int,
        witnesses: Iterable[Worker],
        tasks: list[Task],
        now: float,
    ) -> None:
        """`tasks` have failed on it, and are in doubt or are being retried."""
        verdict = self._open[worker.id] = _Verdict({each.id for each in witnesses})
        self.rerun(worker, tasks, now)
        reason, until = f"it failed {failures} {_CHARGE}", None
        if not verdict.victims:
            self._pauses[worker.id] += 1
            until = now + min(_FIRST_PAUSE * 4 ** (self._pauses[worker.id] - 1), _LONGEST_PAUSE)
        elif worker.group.allocation:
            self._allocator.exclude(worker.group.allocation, worker.profile.host)
        if not worker.is_gone and not (worker.set_aside and worker.set_aside_until is None):
            self._registry.set_aside(worker, reason, now, until)

    def rerun(self, worker: Worker, tasks: list[Task], now: float) -> None:
        host = worker.profile.host
        for task in (task for task in tasks if task.job.tasks.get(task.id) is task):
            doubt, most = task.doubt, task.job.template.value.max_restarts
            if doubt and doubt.worker != worker.id:
                continue  # it was retried, and has failed again
            costs = doubt is None or doubt.has_begun
            if doubt and costs and task.restarts >= most:
                message = f"{host} was then set aside, but --max-restarts {most} allows no rerun"
                self._lifecycle.finish(task, doubt.outcome._replace(message=message), now)
                continue
            task.victim_of += ((worker.id, host),)
            if verdict := self._open.get(worker.id):
                verdict.victims += 1
            self._lifecycle.touch(task)
            if doubt:
                task.restarts += costs
                task.note = f"attempt {task.attempt} failed on {host}, which was then set aside"
                self._events.add(now, TaskRequeued(task.job.id, task.id, task.attempt, "node"))
                self._lifecycle.free_from_doubt(task)
            elif task.failures and task.restarts < most:
                task.failures, task.restarts = task.failures - 1, task.restarts + 1

    def victim_succeeded(self, task: Task) -> None:
        for worker, _ in task.victim_of:
            self._open.pop(worker, None)

    def victim_failed(self, task: Task, worker: Worker, is_sound: bool) -> list[int] | None:
        """The workers that this clears; None if the one that it failed on may be bad as well."""
        verdicts = {n: self._open[n] for n, _ in task.victim_of if n in self._open}
        hosts = {worker.profile.host, *(host for _, host in task.victim_of)}
        is_sound |= any(worker.id in verdict.witnesses for verdict in verdicts.values())
        if not is_sound and len(hosts) < _TOO_MANY_HOSTS:
            return None
        cleared = []
        for accused, host in dict(task.victim_of).items():
            if verdict := verdicts.get(accused):
                verdict.failed_victims += 1
                if verdict.failed_victims >= min(_FAILED_VICTIMS, verdict.victims):
                    cleared.append(accused)
                    self._take_back(accused, host)
        task.victim_of = ()
        return cleared

    def _take_back(self, accused: int, host: str) -> None:
        del self._open[accused]
        self._allocator.include(host)
        if (worker := self._registry.workers.get(accused)) and self.stands_against(worker):
            self._registry.take_back(worker)
