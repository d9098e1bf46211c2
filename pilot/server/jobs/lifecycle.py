"""The life of jobs and tasks: each task gets one outcome, and a job ends with its last task."""

from collections import Counter, deque
from collections.abc import Sequence

from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING
from pilot.protocol.views import CallResult
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import Run
from pilot.server.entities.task_states import TRANSITIONS
from pilot.server.jobs.lookup import JobLookup
from pilot.server.queueing.backlog import Backlog
from pilot.server.store.event_log import EventLog, JobEnded, TaskEnded
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Outcome
from pilot.server.store.writer import StoreWriter

RECENT_JOBS = 40


class Lifecycle:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        backlog: Backlog,
        events: EventLog,
    ) -> None:
        self.changed: dict[int, Job] = {}  # since the last `save`
        self.results: list[tuple[int, CallResult]] = []  # of function calls, by job
        self.recent: deque[Job] = deque(maxlen=RECENT_JOBS)
        self.running_jobs = self.running_tasks = 0
        self.voided: list[Run] = []  # runs of canceled tasks, which have yet to be killed
        # Over the whole store: ended jobs and ended tasks by state, and all tasks as "all".
        self._jobs: Counter[str] = Counter(reader.meta("job_totals", {}))
        self._tasks: Counter[str] = Counter(reader.meta("task_totals", {}))
        self._totals_changed = False
        self._writer = writer
        self._lookup = lookup
        self._backlog = backlog
        self._events = events
        self._changed_tasks: dict[Task, None] = {}
        self._dependents: dict[int, list[tuple[Job, bool]]] = {}  # True for --after
        self._just_ended: deque[Job] = deque()

    def job_totals(self) -> dict[str, int]:
        waiting = len(self._lookup.unended) - self.running_jobs
        ended = {state: self._jobs[state] for state in (FINISHED, FAILED, CANCELED)}
        return {WAITING: waiting, RUNNING: self.running_jobs, **ended}

    def task_totals(self) -> dict[str, int]:
        ended = {state: self._tasks[state] for state in (FINISHED, FAILED, CANCELED)}
        waiting = self._tasks["all"] - self.running_tasks - sum(ended.values())
        return {WAITING: waiting, RUNNING: self.running_tasks, **ended}

    def count_tasks(self, state: str, change: int) -> None:
        self._tasks[state] += change
        self._totals_changed = True

    def count_job(self, state: str, change: int) -> None:
        self._jobs[state] += change
        self._totals_changed = True

    def open(self, job: Job, now: float) -> None:
        """Take in an unended job, and let its tasks wait if nothing holds them."""
        self._lookup.unended[job.id] = job
        record = job.record
        if (record.after or record.after_any) and job.started is None:
            self._block(job, now)
        if not job.blockers and job.ended is None:
            self.enqueue(job)

    def reopen(self, job: Job) -> None:
        """Makes an ended job unended again, as it is about to get waiting tasks."""
        self.count_job(job.state, -1)
        job.ended = None
        self._lookup.unended[job.id] = self.changed[job.id] = job
        self._writer.put_job_end(job.id, None, None)
        self.drop_recent({job.id})

    def drop_recent(self, jobs: set[int]) -> None:
        self.recent = deque((job for job in self.recent if job.id not in jobs), RECENT_JOBS)

    def enqueue(self, job: Job) -> None:
        self._backlog.add_job(job)
        for task in job.tasks.values():
            if task.run is None and task.task_class is None:
                self._backlog.add_task(task)

    def dequeue(self, job: Job) -> None:
        self._backlog.remove(job)
        for task in job.tasks.values():
            self._backlog.remove(task)

    def touch(self, task: Task) -> None:
        self._changed_tasks[task] = None
        self.changed[task.job.id] = task.job

    def move(self, task: Task, state: str) -> None:
        """The one place where a task's state changes, and the counts of what runs with it."""
        assert (task.state, state) in TRANSITIONS, f"a {task.state} task cannot become {state}"
        job, change = task.job, (state == RUNNING) - (task.state == RUNNING)
        task.state = state
        if change:
            self.running_jobs += bool(job.running + change) - bool(job.running)
            self.running_tasks += change
            job.running += change

    def start(self, run: Run, now: float) -> None:
        """The run is now the first of its slot."""
        run.started = now
        if run.is_void:
            return
        job = run.task.job
        self.move(run.task, RUNNING)
        if job.started is None:
            job.started = now
        self.changed[job.id] = job

    def requeue(self, task: Task) -> None:
        """Its run has ended, and it is to run again."""
        task.run = None
        self.move(task, WAITING)
        self.touch(task)
        self._backlog.add_task(task)

    def finish(self, task: Task, outcome: Outcome, now: float, value: bytes | None = None) -> None:
        """Record the outcome of a task whose run has ended."""
        job = task.job
        self._end_task(task, outcome, now, value)
        most = job.template.value.max_fails
        if most is not None and job.failed >= most and outcome.state == FAILED:
            self.cancel_job(job, "max_fails", now)
        else:
            self._end_if_done(job, now)

    def cancel_tasks(self, job: Job, ids: Sequence[int], now: float, reason: str = "user") -> int:
        """Cancels those of these tasks that have not ended, and returns how many they are."""
        before, was_waiting = job.canceled, job.task_class is not None
        self._backlog.remove(job)
        for task_id in ids:
            position = job.position_of(task_id)
            if task := job.tasks.get(task_id):
                self._cancel(task, reason, now)
            elif position is not None and job.is_fresh(position):
                job.skip(position)
                self._record(job, task_id, Outcome(CANCELED, reason, ended=now), now)
        if was_waiting:
            self._backlog.add_job(job)
        self._end_if_done(job, now)
        return job.canceled - before

    def cancel_job(self, job: Job, reason: str, now: float) -> int:
        before = job.canceled
        self._backlog.remove(job)
        if job.template.value.interpreter:  # each has a future that waits for its result
            while job.fresh:
                job.issue()
        elif fresh := job.fresh:
            job.rest_canceled = (reason, now)
            job.canceled += fresh
            job.cancel_reason = job.cancel_reason or reason
            self.count_tasks(CANCELED, fresh)
            self.changed[job.id] = job
        for task in list(job.tasks.values()):
            self._cancel(task, reason, now)
        self._end_if_done(job, now)
        return job.canceled - before

    def save(self) -> None:
        writer = self._writer
        for task in self._changed_tasks:
            writer.put_task(task.job.id, task.id, task.record())
        self._changed_tasks.clear()
        for job in self.changed.values():
            if job.ended is None:
                writer.put_progress(job.id, job.progress())
        self.changed.clear()
        if self._totals_changed:
            self._totals_changed = False
            writer.put_meta("job_totals", dict(self._jobs))
            writer.put_meta("task_totals", dict(self._tasks))

    def _block(self, job: Job, now: float) -> None:
        job.blockers = 0
        for ids, must_finish in ((job.record.after, True), (job.record.after_any, False)):
            for parent in filter(None, map(self._lookup.find, ids)):
                if parent.ended is None:
                    job.blockers += 1
                    self._dependents.setdefault(parent.id, []).append((job, must_finish))
                elif must_finish and parent.state != FINISHED:
                    self.cancel_job(job, "dependency", now)
                    return

    def _cancel(self, task: Task, reason: str, now: float) -> None:
        outcome = Outcome(CANCELED, reason, attempt=task.attempt, ended=now)
        self._backlog.remove(task)
        if run := task.run:
            if run.started is not None:
                outcome = placed(outcome, run)
            run.is_void = True
            self.voided.append(run)
        self._end_task(task, outcome, now)

    def _end_task(
        self, task: Task, outcome: Outcome, now: float, value: bytes | None = None
    ) -> None:
        task.run = None
        self.move(task, outcome.state)
        del task.job.tasks[task.id]
        self._changed_tasks.pop(task, None)
        self._record(task.job, task.id, outcome, now, value)

    def _record(
        self, job: Job, task: int, outcome: Outcome, now: float, value: bytes | None = None
    ) -> None:
        state, reason = outcome.state, outcome.reason
        if state == FINISHED:
            job.finished += 1
        elif state == FAILED:
            job.failed += 1
            job.fail_reason = job.fail_reason or reason
        else:
            job.canceled += 1
            job.cancel_reason = job.cancel_reason or reason
        self.count_tasks(state, 1)
        self.changed[job.id] = job
        self._writer.put_outcome(job.id, task, outcome, value, job.round)
        self._events.add(
            now,
            TaskEnded(
                job=job.id, task=task, state=state, reason=reason, exit_code=outcome.exit_code
            ),
        )
        if job.template.value.interpreter:
            result = CallResult(
                task=task, state=state, reason=reason, message=outcome.message, value=value
            )
            self.results.append((job.id, result))

    def _end_if_done(self, job: Job, now: float) -> None:
        if job.tasks or job.fresh or job.ended is not None:
            return
        job.ended = now
        job.chunk = (0, ())
        del self._lookup.unended[job.id]
        self.count_job(job.state, 1)
        self.recent.append(job)
        # Written at once, because from now on the job is read from the store.
        self._writer.put_progress(job.id, job.progress())
        self._writer.put_job_end(job.id, job.state, now)
        self._events.add(now, JobEnded(job=job.id, state=job.state))
        if job.id in self._dependents:
            self._just_ended.append(job)
            if len(self._just_ended) == 1:  # a loop, as recursion would overflow on long chains
                while self._just_ended:
                    self._release_dependents(self._just_ended[0], now)
                    self._just_ended.popleft()

    def _release_dependents(self, parent: Job, now: float) -> None:
        for job, must_finish in self._dependents.pop(parent.id):
            if job.ended is not None:
                continue
            if must_finish and parent.state != FINISHED:
                self.cancel_job(job, "dependency", now)
                continue
            job.blockers -= 1
            if not job.blockers:
                self.enqueue(job)


def placed(outcome: Outcome, run: Run) -> Outcome:
    """The outcome, with where the run is, since when, and what it asked for."""
    nodes = tuple(slot.worker.profile.host for slot in run.slots)
    return outcome._replace(
        alloc=queue_name(run),
        batch_id=batch_id(run),
        nodes=nodes,
        started=run.started,
        request=run.request,
    )


def queue_name(run: Run) -> str | None:
    worker = run.slots[0].worker
    if allocation := worker.group.allocation:
        return allocation.order.queue.name
    names = worker.profile.allocs
    if not names:
        return None
    return next((name for name in run.request.allocs if name in names), names[0])


def batch_id(run: Run) -> str | None:
    worker = run.slots[0].worker
    allocation = worker.group.allocation
    return worker.profile.batch_id or (allocation.batch_id if allocation else None)
