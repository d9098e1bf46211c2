"""Sets aside a node that fails task after task of jobs that succeed elsewhere.

Bad inputs can also fail in a row, so a streak counts only if the jobs' failure rates elsewhere
make it very unlikely.
"""

from collections import Counter
from dataclasses import dataclass, field

from autoalloc.allocator import Allocator
from pilot.server.entities.job import Job
from pilot.server.entities.run import Run
from pilot.server.entities.worker import Worker
from pilot.server.execution.worker_registry import WorkerRegistry

_SHORTEST_STREAK = 5
_BY_CHANCE = 0.005
_MOST_JOBS = 100  # of one streak


@dataclass
class _Streak:
    failures: Counter[Job] = field(default_factory=Counter)
    succeed_elsewhere: set[Job] = field(default_factory=set)


class NodeHealth:
    def __init__(self, registry: WorkerRegistry, allocator: Allocator) -> None:
        self._registry = registry
        self._allocator = allocator
        self._streaks: dict[Worker, _Streak] = {}
        self._now = 0.0

    def note_failure(self, run: Run, now: float) -> None:
        worker, job = run.slots[0].worker, run.task.job
        if len(run.slots) > 1 or job.template.value.interpreter:
            return  # on several nodes any may be to blame, and a call's exception is a result
        self._now = now
        streak = self._streaks.setdefault(worker, _Streak())
        if len(streak.failures) < _MOST_JOBS or job in streak.failures:
            streak.failures[job] += 1
        # Earlier successes say nothing of a task that has failed before, as after `pq retry`.
        is_suspicious = job.finished and run.attempt == 1 and not worker.has_succeeded
        if is_suspicious and job not in streak.succeed_elsewhere and self._has_sound_worker():
            streak.succeed_elsewhere.add(job)
        self._judge(worker, streak)

    def note_success(self, run: Run) -> None:
        worker, job = run.slots[0].worker, run.task.job
        worker.has_succeeded = True
        if not self._streaks:
            return
        self._streaks.pop(worker, None)
        for other, streak in list(self._streaks.items()):
            if other.is_gone:
                del self._streaks[other]
            elif job in streak.failures:
                streak.succeed_elsewhere.add(job)
                self._judge(other, streak, job)

    def _has_sound_worker(self) -> bool:
        """True if some worker is succeeding. If none is, the cause may be a full disk, say."""
        workers = self._registry.workers.values()
        return any(each.has_succeeded and each not in self._streaks for each in workers)

    def _judge(self, worker: Worker, streak: _Streak, just_finished: Job | None = None) -> None:
        length, chance = 0, 1.0
        for job in streak.succeed_elsewhere:
            here, finished = streak.failures[job], job.finished + (job is just_finished)
            elsewhere = max(job.failed - here, 0)
            chance *= ((elsewhere + 1) / (elsewhere + finished + 2)) ** here
            length += here
        if length < _SHORTEST_STREAK or chance > _BY_CHANCE or worker.is_gone:
            return
        del self._streaks[worker]
        if worker.set_aside and worker.set_aside_until is None:
            return
        reason = f"it failed {length} tasks in a row of jobs that succeed elsewhere"
        self._registry.set_aside(worker, reason, self._now)
        if worker.group.allocation:
            self._allocator.exclude(worker.group.allocation, worker.profile.host)
