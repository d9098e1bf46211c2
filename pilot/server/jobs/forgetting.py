"""Drops ended jobs, on request or by age, and then gives their room back.

A job is gone with its row. Its other rows follow in later turns, also after a restart.
"""

from collections.abc import Iterator, Sequence

from pilot.model.errors import Refused
from pilot.model.job import CANCELED, FAILED, FINISHED
from pilot.server.entities.job import Job
from pilot.server.jobs.attempts import Attempts
from pilot.server.jobs.calls import Calls
from pilot.server.jobs.costs import ForgottenCosts
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.slices import REST, Slicer, Steps
from pilot.server.jobs.submission import Submissions
from pilot.server.jobs.task_parents import TaskParents
from pilot.server.store.event_log import EventLog, JobForgotten
from pilot.server.store.purge import purge
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

_LONGEST_INTERVAL = 600.0  # between two looks for old jobs
_KEY_UNITS = 12  # each key lies on another page


class Forgetting:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        submissions: Submissions,
        task_parents: TaskParents,
        calls: Calls,
        events: EventLog,
        slicer: Slicer,
    ) -> None:
        self.costs = ForgottenCosts(writer, reader, Attempts(reader, lookup))
        self.leases: set[str] = set()  # of the jobs that were dropped in this turn
        self._writer = writer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._submissions = submissions
        self._task_parents = task_parents
        self._calls = calls
        self._events = events
        self._slicer = slicer
        self._keep: float | None = None
        self._next_look = 0.0
        self._expiry: Steps[None] | None = None
        self._purge: Iterator[None] | None = None
        self._has_dropped: bool = reader.meta("purging", False)  # since the last purge began

    @property
    def is_busy(self) -> bool:
        return bool(self._has_dropped or self._purge or self._expiry)

    def set_keep(self, keep: float | None) -> None:
        self._keep, self._next_look, self._expiry = keep, 0.0, None

    def forget(self, selectors: Sequence[str], is_repeat: bool) -> Steps[int]:
        count = yield from self._drop_all(selectors, is_repeat)
        while self._has_dropped or self._purge:
            yield REST
            self._step_purge()
        return count

    def forget_at_once(self, selectors: Sequence[str], is_repeat: bool) -> Steps[int]:
        """Pauses only where it must, so that the answer leaves with the commit of the change."""
        steps = self._drop_all(selectors, is_repeat)
        try:
            while True:
                if next(steps) == REST:
                    yield REST
        except StopIteration as end:
            return int(end.value)

    def _drop_all(self, selectors: Sequence[str], is_repeat: bool) -> Steps[int]:
        """A range skips unended jobs, but naming one by its id is refused."""
        gone, idle = set(), []
        for selector in selectors:
            if is_repeat and self._lookup.is_gone(selector):
                gone.add(selector)
            elif "-" not in selector and selector.strip().lower() != "all":
                job = self._lookup.one(selector)
                if self._is_idle(job):
                    idle.append(job)
                elif job.ended is None:
                    raise Refused(f"Job {job.id} has not ended. First `pq cancel {job.id}`.")
                if reader := self._calls.reader_of(job):
                    raise Refused(
                        f"The calls of job {reader.id} take results of job {job.id}. "
                        f"First `pq wait {reader.id}`."
                    )
            yield 1
        for job in filter(self._is_idle, idle):
            self._lifecycle.close(job, None, self._slicer.now)
        count, left = len(gone), [each for each in selectors if each not in gone]
        for job in self._lookup.within((yield from self._lookup.resolve(left))):
            count += yield from self._drop(job)
        return count

    def _is_idle(self, job: Job) -> bool:
        """Whether only its executor keeps it unended. That then goes on in a new job."""
        is_awaited = self._lifecycle.job_parents.dependents(job.id)
        return job.is_open and not (job.tasks or job.waiting_rest or is_awaited)

    def tick(self, now: float) -> None:
        if self._keep is not None and now >= self._next_look and not self._expiry:
            self._next_look = now + min(self._keep / 10, _LONGEST_INTERVAL)
            if self._reader.ended_before(now - self._keep) is not None:
                self._expiry = self._expire(now - self._keep)

    def advance(self, now: float) -> None:
        """One slice of the work that no client waits for."""
        if not self._expiry:
            self._step_purge()
        elif self._slicer.run(self._expiry, now)[0]:
            self._expiry = None

    def _expire(self, before: float) -> Steps[None]:
        spared = 0
        while (oldest := self._reader.ended_before(before, spared)) is not None:
            job = self._lookup.find(oldest)
            assert job is not None
            if not (yield from self._drop(job)) and self._calls.reader_of(job):
                spared += 1

    def _drop(self, job: Job) -> Steps[bool]:
        ended, slices = job.ended, self._slicer.slices
        costs = [] if ended is None else (yield from self.costs.of_job(job))
        if self._slicer.slices != slices:
            if (found := self._lookup.find(job.id)) is None:
                return False
            job = found
        # Jobs that come after it have to learn first whether it has failed.
        while (
            self._submissions.is_busy
            or self._lifecycle.is_releasing(job.id)
            or self._task_parents.is_busy
        ):
            yield REST
            yield from self._task_parents.settled()
            if (found := self._lookup.find(job.id)) is None:
                return False
            job = found
        if job.ended is None or self._calls.reader_of(job):
            yield 1
            return False
        if job.ended != ended:  # it has run again meanwhile, so its costs have changed
            return (yield from self._drop(job))
        self.costs.keep(costs)
        self._lifecycle.totals.count_job(job.state, -1)
        counts = {FINISHED: job.finished, FAILED: job.failed, CANCELED: job.canceled}
        for state, count in (counts | {"all": job.count}).items():
            self._lifecycle.totals.count_tasks(state, -count)
        self._lifecycle.drop_recent(job.id)
        self._events.add(self._slicer.now, JobForgotten(job.id))
        self._writer.drop_job(job.id, job.record.key)
        if job.lease:
            self._writer.drop_job_lease(job.id)
            self.leases.add(job.lease)
        if job.state != FINISHED:
            self._writer.put_never_finished(job.id, job.state)
        if not self._has_dropped:
            self._has_dropped = True
            self._writer.put_meta("purging", True)
        yield job.units + len(costs) + (0 if job.record.key is None else _KEY_UNITS)
        return True

    def _step_purge(self) -> None:
        if self._submissions.is_busy:  # its templates have no jobs yet
            return
        if self._has_dropped and not self._purge:
            self._has_dropped = False
            self._purge = purge(self._writer, self._slicer.units, self._lookup.templates.dropped)
        if self._purge and next(self._purge, True):
            self._purge = None
            self._writer.put_meta("purging", self._has_dropped)
