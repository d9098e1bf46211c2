"""Finds jobs, whether they are in memory or only on disk."""

from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

from pilot.model import selectors
from pilot.model.errors import Refused, did_you_mean
from pilot.model.job import CANCELED, FINISHED, WAITING
from pilot.model.slurm_ids import is_slurm_id
from pilot.protocol.edits import IDS, NO_JOBS
from pilot.protocol.views import CallResult
from pilot.server.entities.job import Job, SharedRuns, SharedTemplate
from pilot.server.jobs.slices import Slicer, Steps
from pilot.server.jobs.templates import Templates
from pilot.server.store.reader import StoredJob, StoreReader
from pilot.server.store.records import JobRecord
from pilot.server.store.retried import RetriedTasks
from pilot.server.store.writer import StoreWriter

_BATCH = 250

Spans = list[tuple[int, int]]
Targets = Sequence[tuple[str, int | None]]  # selectors, each with one of its job's tasks or None


class JobLookup:
    def __init__(self, writer: StoreWriter, reader: StoreReader, slicer: Slicer) -> None:
        self.unended: dict[int, Job] = {}
        self.last_job: int = reader.meta("last_job", 0)
        self.templates = Templates(writer, reader)
        self._writer = writer
        self._reader = reader
        self._slicer = slicer
        self._shared_runs: WeakValueDictionary[str, SharedRuns] = WeakValueDictionary()

    def new_job(self, job_id: int, template: SharedTemplate, record: JobRecord) -> Job:
        job, interpreter = Job(job_id, template, record), template.value.interpreter
        if interpreter and interpreter.shares_limits:
            job.shared_runs = self._shared_runs.setdefault(interpreter.executor, SharedRuns())
            job.on_hosts = job.shared_runs.on_hosts
        return job

    def load(self, stored: StoredJob) -> Job:
        job = self.new_job(stored.id, self.templates.load(stored.template), stored.record)
        if stored.progress:
            job.restore(stored.progress)
            self.find_retried(job)
        return job

    def find_retried(self, job: Job) -> None:
        if job.retried:
            job.retried_tasks = RetriedTasks(self._writer, self._reader, job.id, job.round)

    def find(self, job: int) -> Job | None:
        return self.unended.get(job) or next(self.between(job, job), None)

    def with_slurm_id(self, number: int) -> tuple[Job, int | None] | None:
        """The job, with a position if the id is that of one task of an array."""
        near = self._reader.job_near_slurm_id(number) if is_slurm_id(number) else None
        job = self.find(near) if near else None
        if not (job and (ids := job.slurm_ids)) or (position := ids.position(number)) is None:
            return None
        return job, None if number == ids.of_job else position

    def task_states(self, job_id: int, tasks: Sequence[int]) -> dict[int, str]:
        """How each has ended, or else `WAITING`. It is empty if the job has been forgotten."""
        if (job := self.find(job_id)) is None:
            return {}
        found = dict.fromkeys(tasks, CANCELED if job.rest_canceled else WAITING)
        for task, (state, in_round) in self._reader.task_states(job.id, tasks).items():
            if state == FINISHED or in_round == job.round:
                found[task] = state
        return found | {task: WAITING for task in tasks if task in job.tasks}

    def call_result(self, job: int, task: int) -> CallResult | None:
        """None if it has not ended, or its job has been forgotten."""
        outcome, value = self._reader.result(job, task) or (None, None)
        return outcome and CallResult(task, outcome.state, outcome.reason, outcome.message, value)

    def unready_without_objects(self, job: Job, tasks: Iterable[int]) -> list[int]:
        """Those of these tasks that have neither an object nor a row, and wait for parents."""
        if not job.unready or job.rest_canceled:
            return []
        without_objects = [task for task in tasks if task not in job.tasks]
        with_rows = self._reader.task_states(job.id, without_objects)
        return [task for task in without_objects if task not in with_rows]

    def is_gone(self, selector: str) -> bool:
        """Whether it is the id of a job that has been forgotten or lost."""
        found = IDS.fullmatch(selector.strip())
        job = int(found[1]) if found and found[2] is None else 0
        return 0 < job <= self.last_job and self.find(job) is None

    def between(self, first: int, last: int) -> Iterator[Job]:
        """Each job is as it is now, even if the caller has paused between two slices."""
        last = min(last, self.last_job)
        while first <= last:
            if job := self.unended.get(first):
                yield job
                first += 1
                continue
            rows = self._reader.jobs(first, last, _BATCH)
            jobs = [self.unended.get(row.id) or self.load(row) for row in rows]
            read_in = self._slicer.slices
            for job in jobs:
                yield job
                first = job.id + 1
                if self._slicer.slices != read_in:
                    break
            else:
                if len(rows) < _BATCH:
                    return

    def one(self, selector: str) -> Job:
        ((first, last),) = self.spans([selector]) or [(1, 0)]
        found = self.between(first, last)
        job = next(found, None)
        if job is None:
            raise Refused(f"There is no job in '{selector}'. See `pq jobs`.")
        if next(found, None):
            raise Refused(f"'{selector}' names several jobs, and this takes one.")
        return job

    def select(self, selectors: Sequence[str], start: int = 0) -> Iterator[Job]:
        """In order of id, from `start` on. Bad selectors are refused before any is yielded."""
        return self.within(self.spans(selectors), start)

    def within(self, spans: Spans, start: int = 0) -> Iterator[Job]:
        return (job for first, last in spans for job in self.between(max(first, start), last))

    def select_unended(self, selectors: Sequence[str], start: int = 0) -> Iterator[Job]:
        return filter(None, map(self.unended.get, self.unended_ids(self.spans(selectors), start)))

    def unended_ids(self, spans: Spans, start: int = 0) -> list[int]:
        unended, chosen = self.unended, []
        for first, last in spans:
            ids = range(max(first, start), last + 1)
            few = len(ids) < len(unended)
            chosen += [n for n in ids if n in unended] if few else [n for n in unended if n in ids]
        return sorted(chosen)

    def spans(self, selectors: Sequence[str]) -> Spans:
        """The selected ids as (first, last) pairs, in ascending order and without overlaps."""
        return _merged(list(map(self._span, selectors)))

    def resolve(self, selectors: Sequence[str]) -> Steps[Spans]:
        """`spans`, in slices. Jobs that are submitted later are left out."""
        spans = []
        for selector in selectors:
            first, last = self._span(selector)
            spans.append((first, min(last, self.last_job)))
            yield 1
        return _merged(spans)

    def single_tasks(self, targets: Targets) -> Steps[dict[int, list[int]]]:
        """The tasks that the `JOB.TASK` targets name, by job. It refuses any that do not exist."""
        found: dict[int, list[int]] = {}
        for selector, task in targets:
            if task is not None:
                position_or_refuse(job := self.one(selector), task)
                found.setdefault(job.id, []).append(task)
                yield 1
        return found

    def matching(self, pattern: str) -> Steps[list[tuple[int, str]]]:
        """The ids and states of the jobs that `@CAMPAIGN` or `name:PATTERN` names."""
        matches, found, first = selectors.matcher(pattern), [], 1
        campaigns: set[str | None] = set()
        while rows := self._reader.job_records(first, _BATCH):
            for job, state, record in rows:
                campaigns.add(record.campaign)
                if matches(record.name, record.campaign):
                    found.append((job, state or self.unended[job].state))
            first = rows[-1][0] + 1
            yield _BATCH // 5
        if not found:
            near = [f"@{name}" for name in campaigns if name and pattern.startswith("@")]
            hint = did_you_mean(pattern, near[:_BATCH])
            raise Refused(f"No job matches '{pattern}'.{hint} See `pq jobs`.")
        return found

    def entry(self, job: Job, position: int) -> str | bytes | None:
        if job.record.entries is None:
            return None
        first, entries = job.chunk
        if not 0 <= position - first < len(entries):
            first, entries = job.chunk = self._reader.entries(job.id, position)
        return entries[position - first]

    def _span(self, selector: str) -> tuple[int, int]:
        word = selector.strip().lower()
        if word == "all":
            return 1, self.last_job
        if word == "last":
            if (last := self._reader.last_job()) is None:
                raise Refused(NO_JOBS)
            return last, last
        found = IDS.fullmatch(word)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise Refused(
                f"'{selector}' is not a job. Give an id, a range such as 3-7, last or all."
            )
        first = int(found[1])
        if is_slurm_id(first) and first > self.last_job:
            return self._span_of_slurm_id(first, is_range=found[2] is not None)
        if found[2] is None and self.find(first) is None:
            fate = "has been forgotten or lost" if 0 < first <= self.last_job else "does not exist"
            raise Refused(f"Job {first} {fate}. See `pq jobs`.")
        return first, int(found[2] or first)

    def _span_of_slurm_id(self, number: int, is_range: bool) -> tuple[int, int]:
        if is_range:
            raise Refused(selectors.NO_SLURM_RANGE)
        job, position = self.with_slurm_id(number) or (None, None)
        if job is None:
            raise Refused(f"Job {number} does not exist, or has been forgotten. See `pq jobs`.")
        if position is not None:
            task = f"{job.id}.{job.id_at(position)}"
            raise Refused(f"{number} is one task of an array. Name it as {task}.")
        return job.id, job.id


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        elif first <= last:
            merged.append((first, last))
    return merged


def position_or_refuse(job: Job, task: int) -> int:
    position = job.position_of(task)
    if position is None:
        raise Refused(f"Job {job.id} has no task {task}. See `pq tasks {job.id}`.")
    return position
