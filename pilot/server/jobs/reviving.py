"""Lets failed and canceled tasks wait again. `reruns.py` decides which."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pilot.model.changes import Requests
from pilot.model.job import CANCELED, FAILED
from pilot.server.entities.job import Job
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.task_parents import TaskParents
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Outcome
from pilot.server.store.writer import StoreWriter

# A task's outcome, or None if it is of the canceled rest; its requests; whether it is ready.
Revival = tuple[Outcome | None, Requests, bool]


class Reviver:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        task_parents: TaskParents,
    ) -> None:
        self._writer = writer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._task_parents = task_parents

    def all_at_once(self, job: Job) -> int:
        """By a new round. That suits only tasks with neither parents nor requests of their own."""
        again = job.failed + job.canceled
        with self._reviving(job, job.failed, job.canceled):
            job.rest_canceled = None
            job.round += 1
            job.retried = job.cursor + len(job.skipped) - job.finished - len(job.tasks)
            self._lookup.find_retried(job)
        self._hold_behind_their_processes(job)
        return again

    def the_rest(self, job: Job) -> None:
        """Those that were canceled together, without outcomes of their own."""
        with self._reviving(job, 0, job.rest):
            job.rest_canceled = None
        self._task_parents.sweep(job)
        self._hold_behind_their_processes(job)

    def some(self, job: Job, tasks: Mapping[int, Revival]) -> None:
        """Only those become objects that need one."""
        failed = sum(bool(outcome and outcome.state == FAILED) for outcome, *_ in tasks.values())
        ending = set(self._lifecycle.ending_runs.tasks_of(job.id))
        usual, ready, objects = job.template.value.requests, {}, []
        has_ended = self._reopen(job, failed, len(tasks) - failed)
        for task_id, (outcome, requests, is_ready) in tasks.items():
            is_plain = requests == usual and not job.rest_canceled and task_id not in ending
            if outcome and is_plain and is_ready:
                ready[task_id] = outcome
                continue
            if outcome:
                self._writer.overrule_outcome(job.id, task_id, outcome)
            if outcome and is_plain and not outcome.attempt:
                job.unready += 1
                continue
            task = (
                job.add_task(task_id, outcome.attempt) if outcome else job.issue_canceled(task_id)
            )
            task.requests, task.is_unready = requests, not is_ready
            objects.append(task)
        if has_ended:
            self._lifecycle.open(job)
        for task in objects:
            self._lifecycle.let_wait(task)
        self._lifecycle.add_retried(job, ready)

    def review_reasons(self, job: Job) -> None:
        """The tasks that gave the job its reasons may be among those that wait now."""
        if job.failed and (first := self._reader.first_in_state(job.id, job.round, FAILED)):
            job.fail_reason = first.reason
        if job.rest_canceled and job.rest:
            job.cancel_reason = job.rest_canceled[0]
        elif job.canceled and (first := self._reader.first_in_state(job.id, job.round, CANCELED)):
            job.cancel_reason = first.reason
        self._lifecycle.changed[job.id] = job

    @contextmanager
    def _reviving(self, job: Job, failed: int, canceled: int) -> Iterator[None]:
        """For a change to the job's `rest`, which must be out of the backlog meanwhile."""
        has_ended = self._reopen(job, failed, canceled)
        self._lifecycle.dequeue(job)
        yield
        if has_ended:
            self._lifecycle.open(job)
        else:
            self._lifecycle.enqueue(job)

    def _reopen(self, job: Job, failed: int, canceled: int) -> bool:
        """Counts so many tasks as waiting. Returns whether the job had ended."""
        has_ended = job.ended is not None
        if has_ended:
            self._lifecycle.reopen(job)
        self._lifecycle.changed[job.id] = job
        self._lifecycle.totals.count_tasks(FAILED, -failed)
        self._lifecycle.totals.count_tasks(CANCELED, -canceled)
        job.failed, job.canceled = job.failed - failed, job.canceled - canceled
        job.fail_reason = job.fail_reason if job.failed else None
        job.cancel_reason = job.cancel_reason if job.canceled else None
        return has_ended

    def _hold_behind_their_processes(self, job: Job) -> None:
        for task in self._lifecycle.ending_runs.tasks_of(job.id):  # only an object can be held
            self._lifecycle.issue_retried(job, task)
