"""Dependencies on whole jobs: `--after` and `--after-any`. `Lifecycle` acts on what this finds."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from pilot.model.job import FINISHED
from pilot.server.entities.job import Job
from pilot.server.jobs.ending_runs import EndingRuns
from pilot.server.jobs.lookup import JobLookup
from pilot.server.store.reader import StoreReader

_NEXT_STEPS = 8  # more dependents than this are no chain


class JobParents:
    def __init__(self, reader: StoreReader, lookup: JobLookup, ending_runs: EndingRuns) -> None:
        self._reader = reader
        self._lookup = lookup
        self._ending_runs = ending_runs
        self._dependents: dict[int, list[tuple[Job, bool]]] = {}  # True for --after
        self._after_processes: dict[int, list[tuple[Job, bool]]] = {}  # of jobs with ending runs
        # Ended jobs, whether they finished, and the dependents that have yet to learn of it.
        self.releases: deque[tuple[int, bool, Iterator[tuple[Job, bool]]]] = deque()
        self._releasing: Counter[int] = Counter()  # the jobs in `releases`

    def dependents(self, job: int) -> Sequence[tuple[Job, bool]]:
        """The jobs that wait for this one, each with whether it must finish."""
        return self._dependents.get(job, ())

    def awaited(self, job: Job, must_finish: bool) -> list[int]:
        """Its `--after` or `--after-any` parents that it has yet to see end."""
        unended = self._lookup.unended
        if must_finish:
            return list(filter(unended.__contains__, job.record.after))
        parents = filter(None, map(unended.get, job.record.after_any))
        return [parent.id for parent in parents if not _has_seen_end(job, parent)]

    def is_releasing(self, job: int) -> bool:
        return job in self._releasing

    def block(self, job: Job) -> None:
        """Counts the job's `blockers`."""
        job.blockers, record, unended = 0, job.record, self._lookup.unended
        ended = [parent for parent in record.after if parent not in unended]
        if failed := next(self._reader.unfinished_among(ended, forgotten_too=False), None):
            job.blockers = 1
            self._release(failed, False, [(job, True)])
            return
        for must_finish in True, False:
            dependent = (job, must_finish)
            for parent in (awaited := self.awaited(job, must_finish)):
                job.blockers += 1
                self._dependents.setdefault(parent, []).append(dependent)
        for parent in set(record.after_any).difference(awaited) if self._ending_runs.runs else ():
            if parent in self._ending_runs:
                job.blockers += 1
                self._after_processes.setdefault(parent, []).append((job, False))

    def job_ended(self, job: Job) -> bool:
        """Returns whether any job waited for it."""
        dependents = self._dependents.pop(job.id, None)
        if dependents is None:
            return False
        for step, _ in dependents[:_NEXT_STEPS]:
            if step.template.value.request == job.template.value.request:
                step.step_before = job.pace
        if job.id in self._ending_runs:
            later = self._after_processes.setdefault(job.id, [])
            later += [each for each in dependents if not each[1]]
            dependents = [each for each in dependents if each[1]]
        self._release(job.id, job.state == FINISHED, dependents)
        return True

    def processes_are_gone(self, job: int) -> None:
        if job in self._after_processes:
            self._release(job, False, self._after_processes.pop(job))

    def next_to_tell(self) -> tuple[Job | None, bool]:
        """One step through `releases`: a job whose parent has ended, and whether that dooms it."""
        parent, has_finished, dependents = self.releases[0]
        job, must_finish = next(dependents, (None, False))
        if job is None:
            self.releases.popleft()
            self._releasing[parent] -= 1
            if not self._releasing[parent]:
                del self._releasing[parent]
        return job, must_finish and not has_finished

    def _release(self, parent: int, has_finished: bool, dependents: list[tuple[Job, bool]]) -> None:
        self.releases.append((parent, has_finished, iter(dependents)))
        self._releasing[parent] += 1


def _has_seen_end(job: Job, parent: Job) -> bool:
    """True if the parent was an ended job at some time while this one waited."""
    if parent.reopened is None:
        return False
    is_later = job.reopened is None or job.reopened.number < parent.reopened.number
    return is_later and job.id <= parent.reopened.last_job
