"""The jobs of executors, which take function calls for as long as they are open.

An open job does not end, even if all of its calls have. It is closed by the end of its lease, or by
a cancel. Jobs of older clients are never open: each batch of calls makes them unended again.
"""

from collections.abc import Iterable, Iterator, Sequence

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import FINISHED, HANGUP, Template
from pilot.model.matching import Request
from pilot.protocol.calls import Batch, EarlierCall, Packed
from pilot.protocol.schema import Malformed
from pilot.server.entities.job import Job
from pilot.server.jobs.call_parents import CallParents
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.range_checks import check_entries
from pilot.server.jobs.slices import Steps
from pilot.server.queueing.backlog import Backlog
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter


class Calls:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        backlog: Backlog,
        parents: CallParents,
    ) -> None:
        self._writer = writer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._backlog = backlog
        self._parents = parents
        self._jobs: dict[int, Job] = {}  # those with a lease, until `unended` finds them ended

    def unended(self) -> Iterator[Job]:
        """The jobs that have a lease."""
        for job in list(self._jobs.values()):
            if job.ended is None:
                yield job
            else:
                del self._jobs[job.id]

    def reader_of(self, job: Job) -> Job | None:
        """An unended job that may still need this one's results as arguments."""
        readers = (each for each in self.unended() if job.id in each.reads) if job.lease else ()
        return next(iter(readers), None)

    def check_first(self, template: Template, entries: Sequence[str | bytes] | None) -> None:
        """Refuses a new job whose first calls are unsound."""
        if template.interpreter and template.interpreter.lease:
            self._checked(entries or (), {}, None)

    def open(self, job: Job, entries: Sequence[str | bytes]) -> None:
        """Takes in a new job, before `Lifecycle` does."""
        self._jobs[job.id] = job
        self._writer.put_job_lease(job.id, job.lease)
        self._take(job, 0, self._checked(entries, {}, None))

    def restore(self, job: Job) -> None:
        self._jobs[job.id] = job
        for task in job.tasks.values():
            if task.is_unready:
                self._parents.follow(task)

    def add(self, batches: Sequence[Batch]) -> list[int]:
        """All or nothing. If some of the jobs are closed, it returns their ids."""
        counts: dict[int, int] = {}
        new, closed, is_repeat = [], [], False
        for job_id, first, entries in batches:
            if (job := self._lookup.find(job_id)) is None:
                closed.append(job_id)
                continue
            count = counts.get(job_id, job.count)
            is_repeat |= first < job.count
            if not job.lease or not 0 <= first <= count:
                raise Refused(f"Job {job_id} cannot take function calls from number {first} on.")
            if entries := entries[count - first :]:
                check_entries(entries, job.template.value)
                closed += [] if job.is_open else [job_id]
                new.append((job, entries, count))
                counts[job_id] = count + len(entries)
        if closed:  # a repeat was taken whole, though a job may have been forgotten since
            return closed if new or not is_repeat else []
        checked = [self._checked(entries, counts, (job.id, n)) for job, entries, n in new]
        for (job, entries, _), calls in zip(new, checked, strict=True):
            self._append(job, entries, calls)
        return []

    def extend(self, job_id: int, first: int, entries: Sequence[bytes]) -> None:
        """For an older client."""
        job = self._lookup.one(str(job_id))
        if job.template.value.interpreter is None or job.lease or not 0 <= first <= job.count:
            raise Refused(f"Job {job_id} cannot take function calls from number {first} on.")
        if entries := entries[job.count - first :]:
            check_entries(entries, job.template.value)
            if job.ended is not None:
                self._lifecycle.reopen(job)
            self._append(job, entries, ())

    def close(self, leases: Iterable[str], is_complete: bool, now: float) -> None:
        """Closes their jobs. Unless the program has sent all of its calls, those cannot finish."""
        leases = set(leases)
        for job in self.unended():
            if job.is_open and job.lease in leases:
                self._lifecycle.close(job, None if is_complete else HANGUP, now)

    def find(
        self, identities: Sequence[bytes], requests: Sequence[Request]
    ) -> Steps[list[EarlierCall | None]]:
        """For each, the latest such call, if that has finished or has yet to end."""
        found: list[EarlierCall | None] = []
        for identity in identities:
            found.append(self._earlier(identity, tuple(requests)))
            yield 1
        return found

    def _earlier(self, identity: bytes, requests: tuple[Request, ...]) -> EarlierCall | None:
        if (known := self._reader.call_with(identity)) is None:
            return None
        job_id, task, state, parents = known
        if state is not None:
            return EarlierCall(job_id, task, parents, False) if state == FINISHED else None
        job = self._lookup.unended.get(job_id)
        if job is None or job.canceling:
            return None
        return EarlierCall(job_id, task, parents, job.template.value.requests != requests)

    def _checked(
        self, entries: Sequence[str | bytes], counts: dict[int, int], first: tuple[int, int] | None
    ) -> list[Packed]:
        """`counts` has the sizes that jobs are about to have, and `first` names the first call."""
        try:
            calls = [Packed.read(entry) for entry in entries if isinstance(entry, bytes)]
        except Malformed as error:
            raise Refused(f"A function call is malformed: {error}.") from None
        for number, call in enumerate(calls):
            for job_id, task in call.parents:
                if job_id not in counts:
                    counts[job_id] = self._count_of_calls(job_id)
                is_later = first and job_id == first[0] and task >= first[1] + number
                if is_later or not 0 <= task < counts[job_id]:
                    raise Refused(f"A call takes the result of {job_id}.{task}, which is no call.")
        return calls

    def _count_of_calls(self, job_id: int) -> int:
        """A forgotten job may have had any number. Calls that take its results end one by one."""
        if job := self._lookup.find(job_id):
            return job.count if job.lease else 0
        return limits.TASK_ID if 0 < job_id <= self._lookup.last_job else 0

    def _append(self, job: Job, entries: Sequence[bytes], calls: Sequence[Packed]) -> None:
        self._backlog.remove(job)
        first = job.count
        self._writer.put_entries(job.id, first, entries)
        if not job.fresh:
            job.chunk = (first, entries)
        job.count += len(entries)
        self._take(job, first, calls)
        self._lifecycle.totals.count_tasks("all", len(entries))
        self._lifecycle.changed[job.id] = job
        if not job.is_held and job.fresh:
            self._backlog.add_job(job)

    def _take(self, job: Job, first: int, calls: Sequence[Packed]) -> None:
        for task_id, call in enumerate(calls, first):
            if call.identity:
                self._writer.put_call_identity(call.identity, job.id, task_id, call.parents)
            if call.parents and not job.canceling:
                job.reads |= {parent for parent, _ in call.parents if parent != job.id}
                task = job.add_task(task_id, 0)
                task.is_unready = True
                job.skip(task_id)
                self._lifecycle.touch(task)
                self._parents.follow(task)
