"""Holds back a job or a worker that is short of something, and lets it go on when that passes.

After trouble it may have only as many runs as it still has. Then it may try one more, after a pause
that grows with the trouble's age. While all goes well the limit doubles, until it is lifted.
"""

from autoalloc.allocator import Allocator
from pilot.protocol import messages as m
from pilot.server.entities.job import Job
from pilot.server.entities.run import Run
from pilot.server.entities.throttle import Throttle
from pilot.server.entities.worker import Worker
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle

OUT_OF_STEPS = "its batch job has used all the steps that Slurm's MaxStepCount allows"

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0
_LONGEST_DELAY = 900.0  # of buying
_PAUSE_PER_AGE = 0.25
_TRIAL = 4.0  # seconds, by when a worker has said that a run is stalled
_RAISES_OF_A_JOB = 2


class Throttles:
    def __init__(
        self, lifecycle: Lifecycle, registry: WorkerRegistry, allocator: Allocator
    ) -> None:
        self.jobs: dict[Job, None] = {}
        self.workers: dict[Worker, None] = {}
        self._short_queues: dict[str, tuple[float, float]] = {}  # first and last new short worker
        self._lifecycle = lifecycle
        self._registry = registry
        self._allocator = allocator

    def note_shortage(self, run: Run, ended: m.Ended, now: float) -> None:
        """After the run has left its slots, and before its task waits again."""
        reporters = (slot.worker for slot in run.slots)
        worker = next(
            (each for each in reporters if (r := run.reports.get(each.id)) and r.shortage),
            run.slots[0].worker,
        )
        reason = ended.message or "A shortage."
        if ended.shortage == m.SHORT_OF_STEPS:
            self._retire_batch_job(worker, now)
        elif ended.shortage == m.SHORT_OF_FILES:
            self._slow_job(run.task.job, worker, reason, ended.full_folder, now)
        else:
            if worker.group.allocation and not worker.throttle:
                self._delay_buying(worker.group.allocation.queue.name, reason, now)
            self.slow_worker(worker, reason, now, is_gradual=ended.has_begun)

    def slow_worker(
        self, worker: Worker, reason: str, now: float, is_gradual: bool = False
    ) -> None:
        if not worker.is_gone:
            most = len(worker.slots) * 3 // 4 if is_gradual else len(worker.slots)
            worker.throttle = _tightened(worker.throttle, reason, most, now)
            worker.throttle.is_gradual |= is_gradual
            self.workers[worker] = None

    def free_worker(self, worker: Worker) -> None:
        worker.throttle = None
        self.workers.pop(worker, None)
        if not worker.is_gone:
            self._registry.freed[worker] = None

    def tick(self, now: float) -> None:
        for job in list(self.jobs):
            self._review_job(job, now)
        for worker in list(self.workers):
            self._review_worker(worker, now)
        for group in self._registry.groups.values():
            if group.allocation and not group.slots:
                first = next(iter(group.workers.values()))
                if first.set_aside == OUT_OF_STEPS:
                    self._allocator.release(group.allocation, "it had used all its steps", now)

    def _slow_job(
        self, job: Job, worker: Worker, reason: str, full_folder: str | None, now: float
    ) -> None:
        throttle = _tightened(job.throttle, reason, job.running - 1, now)
        throttle.full_folder = full_folder or throttle.full_folder
        throttle.troubled.add(worker.id)
        if job.throttle is None:
            self._set(job, throttle)

    def _review_job(self, job: Job, now: float) -> None:
        throttle = job.throttle
        assert throttle
        if job.ended is not None:
            del self.jobs[job]
            return
        if now < throttle.next_raise:
            return
        runs = [task.run for task in job.tasks.values() if task.run]
        # Without a trial, pq would buy nodes for all of a job that may still be unable to run.
        has_tried = throttle.has_run or any(now - run.assigned >= _TRIAL for run in runs)
        if throttle.raises and (not has_tried or any(run.stall for run in runs)):
            return
        if throttle.raises >= _RAISES_OF_A_JOB:
            self._set(job, None)
        else:
            _raise(throttle, now)

    def _review_worker(self, worker: Worker, now: float) -> None:
        throttle = worker.throttle
        assert throttle
        if now >= throttle.next_raise:
            _raise(throttle, now)
            self._registry.freed[worker] = None
        if worker.is_gone or throttle.most > worker.profile.cpus:
            self.free_worker(worker)

    def _set(self, job: Job, throttle: Throttle | None) -> None:
        """A job with a throttle has classes of its own."""
        self._lifecycle.dequeue(job)
        job.throttle = throttle
        if throttle:
            self.jobs[job] = None
        else:
            del self.jobs[job]
        self._lifecycle.enqueue(job)

    def _delay_buying(self, queue: str, reason: str, now: float) -> None:
        """If one new node after another is short, the next one will be too."""
        first, last = self._short_queues.get(queue, (now, now))
        first = first if now - last < 2 * _LONGEST_DELAY else now
        self._short_queues[queue] = first, now
        account = self._allocator.supply.account(queue)
        if (until := now + min(now - first, _LONGEST_DELAY)) > max(account.retry_at, now):
            account.trouble, account.retry_at = reason, until

    def _retire_batch_job(self, worker: Worker, now: float) -> None:
        for other in worker.group.workers.values():
            is_same = worker.group.allocation or other.profile.batch_id == worker.profile.batch_id
            if is_same and other.set_aside != OUT_OF_STEPS:
                self._registry.set_aside(other, OUT_OF_STEPS, now)


def _tightened(throttle: Throttle | None, reason: str, most: int, now: float) -> Throttle:
    if throttle is None:
        throttle = Throttle(reason, now, most)
    pause = min(max((now - throttle.since) * _PAUSE_PER_AGE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
    throttle.reason, throttle.most = reason, min(throttle.most, most)
    throttle.next_raise, throttle.raises = now + pause, 0
    return throttle


def _raise(throttle: Throttle, now: float) -> None:
    step = throttle.most // 8 if throttle.is_gradual else throttle.most
    throttle.most += max(step, 1) if throttle.raises else 1
    throttle.next_raise, throttle.raises = now + _TRIAL, throttle.raises + 1
    throttle.has_run = False
