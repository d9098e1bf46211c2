"""Makes one job whole from its remains. What may have run already never runs again by itself."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from pilot.model.job import CANCELED, FAILED, FINISHED
from pilot.protocol.calls import Packed
from pilot.protocol.schema import Malformed, read, trusted
from pilot.server.entities.job import Job
from pilot.server.salvage.remains import Remains
from pilot.server.store.records import Outcome, ProgressRecord, RunRecord, TaskRecord
from pilot.server.store.writer import StoreWriter

SALVAGE = "salvage"  # the reason of a task that fails here

_UNKNOWN = "What became of it was lost when the store was damaged"
_NO_ENVIRONMENT = "Its environment was lost when the store was damaged"
_NO_DETAILS = "Its details were lost when the store was damaged"


class JobRepair:
    def __init__(self, job: Job, remains: Remains, writer: StoreWriter, now: float) -> None:
        self.unknown_tasks = 0  # that it has failed
        self._job, self._remains, self._writer, self._now = job, remains, writer, now
        self._is_calls = job.template.value.interpreter is not None
        stored = remains.one("progress", job.id)
        self._progress: ProgressRecord | None = stored and trusted(ProgressRecord, stored)
        # Canceled before their turn. A retry runs them ahead of the cursor, which stays behind.
        self._skipped = frozenset(self._progress.skipped if self._progress else ())
        self._settled: set[int] = set()  # positions
        self._waiting: dict[int, TaskRecord] = {}  # or running; by position
        self._objects: set[int] = set()  # those of them that had a row in `tasks`

    def has_its_entries(self) -> bool:
        """It also finds how many function calls there are."""
        job, count = self._job, 0
        if job.record.entries is None:
            return True
        for first, entries in self._remains.parts("entries", job.id):
            if first != count:
                return False
            count += len(entries)
        if self._is_calls:
            job.count = max(job.count, count, self._progress.count if self._progress else 0)
        return count == job.count

    def write(
        self,
        ended_as: str | None,
        has_environment: bool,
        is_orphan: bool,
        can_go_on: Callable[[RunRecord], bool],
    ) -> None:
        """`is_orphan`: a job that must finish before it is lost, or will not finish."""
        job, progress = self._job, self._progress
        self._writer.put_job(job.id, job.template.id, job.record)
        for first, entries in self._remains.parts("entries", job.id):
            self._writer.put_entries(job.id, first, entries)
            for task, call in _packed_calls(job, first, entries):
                job.reads |= {parent for parent, _ in call.parents if parent != job.id}
                if call.identity:
                    self._writer.put_call_identity(call.identity, job.id, task, call.parents)
        if job.lease:
            self._writer.put_job_lease(job.id, job.lease)
        if ids := job.slurm_ids:
            self._writer.put_slurm_id(job.id, ids.of_job)
        if progress:
            job.cursor = min(max(progress.cursor, 0), job.count)
            job.rest_canceled, job.started = progress.rest_canceled, progress.started
            job.fail_reason, job.cancel_reason = progress.fail_reason, progress.cancel_reason
            job.on_hold, job.reopened = progress.on_hold, progress.reopened
            job.passed, job.ran, job.stretch = progress.passed, progress.ran, progress.stretch
        for _, (task, fields) in self._remains.parts("attempt", job.id):
            self._writer.put_attempt(job.id, task, trusted(Outcome, fields))
        self._take_outcomes()
        self._take_tasks(can_go_on)
        has_ended = bool(ended_as or (progress and progress.ended is not None))
        if job.lease:  # its program, if that lives, goes on in a new job
            is_whole = ended_as == FINISHED or (progress and not progress.is_open)
            job.is_open = False
            job.cut_short = (progress and progress.cut_short) or (None if is_whole else SALVAGE)
        if progress and progress.canceling:
            job.rest_canceled = job.rest_canceled or (progress.canceling, self._now)
        if is_orphan and not has_ended and (job.started is None or job.record.after_each):
            job.rest_canceled = job.rest_canceled or ("dependency", self._now)
        if job.rest_canceled:
            reason, when = job.rest_canceled
            # Tasks may live beside a canceled rest, if they were retried singly or were spared.
            is_whole = has_ended or is_orphan or self._is_calls
            for position, record in list(self._waiting.items()):
                if is_whole or position not in self._objects:
                    self._end(
                        position, Outcome(CANCELED, reason, attempt=record.attempt, ended=when)
                    )
            if self._is_calls:
                self._cancel_each_call(reason, when)
        self._settle_the_rest(has_ended, ended_as, has_environment)
        self._save()

    def _take_outcomes(self) -> None:
        job = self._job
        for task, (fields, value, in_round) in self._remains.parts("outcome", job.id):
            outcome, position = trusted(Outcome, fields), job.position_of(task)
            if position is None:
                continue
            if outcome.started is not None:
                job.started = job.started or self._now
                self._note_given_out(position)
            if self._is_calls and value is None:
                value = self._remains.one("value", job.id, task)
            if outcome.state != FINISHED and in_round < (
                self._progress.round if self._progress else 0
            ):
                self._note_given_out(position)
                self._waiting[position] = TaskRecord(outcome.attempt, 0, 0, None, None, None, None)
            else:
                self._end(position, outcome, value)

    def _take_tasks(self, can_go_on: Callable[[RunRecord], bool]) -> None:
        job = self._job
        for task, fields in self._remains.parts("task", job.id):
            position = job.position_of(task)
            if position is None or position in self._settled:
                continue
            self._note_given_out(position)
            record = self._task_record(fields)
            if record and (record.run is None or can_go_on(record.run)):
                self._waiting[position] = record
                self._objects.add(position)
            else:
                self._waiting.pop(position, None)

    def _note_given_out(self, position: int) -> None:
        """The stored cursor may be older than a task's record."""
        if position not in self._skipped:
            self._job.cursor = max(self._job.cursor, position + 1)

    def _cancel_each_call(self, reason: str, when: float) -> None:
        """Each has a future that awaits an outcome of its own."""
        job = self._job
        for position in range(job.cursor, job.count):
            if position not in self._settled:
                self._end(position, Outcome(CANCELED, reason, ended=when))
        job.cursor, job.rest_canceled = job.count, None

    def _task_record(self, fields: Any) -> TaskRecord | None:
        try:
            if fields[6] and len(fields[6]) == 4:  # version 1 knew only the job's request
                request = self._job.template.value.request
                fields = (*fields[:6], (*fields[6], tuple(request)))
            return read(TaskRecord, fields)
        except (Malformed, TypeError, LookupError):
            return None

    def _settle_the_rest(self, has_ended: bool, ended_as: str | None, can_run: bool) -> None:
        job, progress = self._job, self._progress
        if progress and not progress.round:  # after a retry they may have run
            for position in self._unsettled_ahead():
                self._end(position, Outcome(CANCELED, "user", ended=self._now))
        if has_ended:
            self._waiting.clear()
        if (has_ended or not can_run) and not job.rest_canceled:
            job.cursor = job.count
        lost = [n for n in self._unsettled() if n not in self._waiting] + self._unsettled_ahead()
        if job.record.after_each:
            is_known = progress and progress.unready == len(lost)
            may_wait = job.rest_canceled or (can_run and not has_ended)
            job.unready, lost = (len(lost), []) if is_known and may_wait else (0, lost)
        have_finished = not self._is_calls and (
            progress.finished == job.finished + len(lost)
            and progress.failed + progress.canceled <= job.failed + job.canceled
            if progress and progress.ended is not None
            else ended_as == FINISHED
        )
        for position in lost:
            if have_finished:
                self._end(position, Outcome(FINISHED, None, 0, attempt=1, message=_NO_DETAILS))
            else:
                self._fail(position, _UNKNOWN if can_run or has_ended else _NO_ENVIRONMENT)
        for position, record in list(self._waiting.items()):
            if not can_run:
                self._fail(position, _NO_ENVIRONMENT, record.attempt)

    def _unsettled(self) -> Iterator[int]:
        return (position for position in range(self._job.cursor) if position not in self._settled)

    def _unsettled_ahead(self) -> list[int]:
        """Skipped positions past the cursor, of which nothing was found."""
        job, unknown = self._job, self._skipped.difference(self._settled, self._waiting)
        return sorted(position for position in unknown if job.cursor <= position < job.count)

    def _fail(self, position: int, message: str, attempt: int = 1) -> None:
        self.unknown_tasks += 1
        attempt = 0 if self._job.record.after_each else attempt  # so that a retry asks its parents
        outcome = Outcome(FAILED, SALVAGE, attempt=attempt, ended=self._now, message=message)
        self._end(position, outcome)

    def _end(self, position: int, outcome: Outcome, value: bytes | None = None) -> None:
        job = self._job
        self._settled.add(position)
        self._waiting.pop(position, None)
        job.finished += outcome.state == FINISHED
        job.has_own_requests |= outcome.own is not None
        if outcome.state == FAILED:
            job.failed, job.fail_reason = job.failed + 1, job.fail_reason or outcome.reason
        if outcome.state == CANCELED:
            job.canceled, job.cancel_reason = job.canceled + 1, job.cancel_reason or outcome.reason
        self._writer.put_outcome(job.id, job.id_at(position), outcome, value, 0)
        if len(self._settled) % 10_000 == 0:
            self._writer.commit()

    def _save(self) -> None:
        job = self._job
        for position in [each for each in (*self._settled, *self._waiting) if each >= job.cursor]:
            job.skip(position)
        if job.rest_canceled:
            job.canceled += job.rest
            job.cancel_reason = job.cancel_reason or job.rest_canceled[0]
        for position, record in self._waiting.items():
            self._writer.put_task(job.id, job.id_at(position), record)
        if not self._waiting and not job.waiting_rest:
            job.ended = (self._progress and self._progress.ended) or self._now
            self._writer.put_job_end(job.id, job.state, job.ended)
        self._writer.put_progress(job.id, job.progress())


def _packed_calls(job: Job, first: int, entries: Any) -> Iterator[tuple[int, Packed]]:
    for task, entry in enumerate(entries if job.lease else (), first):
        with contextlib.suppress(Malformed):
            yield task, Packed.read(entry)


def task_totals(job: Job) -> Counter[str]:
    ended = {FINISHED: job.finished, FAILED: job.failed, CANCELED: job.canceled}
    return Counter(ended | {"all": job.count})
