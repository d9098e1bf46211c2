"""Finds jobs, whether they are in memory or only on disk."""

import re
from collections.abc import Iterator, Sequence

from pilot.model.errors import Refused
from pilot.server.entities.job import Job
from pilot.server.jobs.templates import Templates
from pilot.server.store.reader import StoredJob, StoreReader
from pilot.server.store.writer import StoreWriter

_BATCH = 2000


class JobLookup:
    def __init__(self, writer: StoreWriter, reader: StoreReader) -> None:
        self.unended: dict[int, Job] = {}
        self.last_job: int = reader.meta("last_job", 0)
        self.templates = Templates(writer, reader)
        self._reader = reader

    def load(self, stored: StoredJob) -> Job:
        job = Job(stored.id, self.templates.load(stored.template), stored.record)
        if stored.progress:
            job.restore(stored.progress)
        return job

    def find(self, job: int) -> Job | None:
        return self.unended.get(job) or next(self.between(job, job), None)

    def between(self, first: int, last: int) -> Iterator[Job]:
        last = min(last, self.last_job)
        while first <= last:
            if job := self.unended.get(first):
                yield job
                first += 1
                continue
            rows = self._reader.jobs(first, last, _BATCH)
            jobs = [self.unended.get(row.id) or self.load(row) for row in rows]
            yield from jobs
            first = rows[-1].id + 1 if len(rows) == _BATCH else last + 1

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
        spans = self.spans(selectors)
        return (job for first, last in spans for job in self.between(max(first, start), last))

    def select_unended(self, selectors: Sequence[str], start: int = 0) -> Iterator[Job]:
        chosen: list[int] = []
        for first, last in self.spans(selectors):
            ids = range(max(first, start), last + 1)
            chosen += ids if len(ids) < len(self.unended) else [n for n in self.unended if n in ids]
        return filter(None, map(self.unended.get, sorted(chosen)))

    def spans(self, selectors: Sequence[str]) -> list[tuple[int, int]]:
        """The selected ids as (first, last) pairs, in ascending order and without overlaps."""
        merged: list[tuple[int, int]] = []
        for first, last in sorted(map(self._span, selectors)):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            elif first <= last:
                merged.append((first, last))
        return merged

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
                raise Refused("There are no jobs yet. Submit one with `pq submit`.")
            return last, last
        found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", word, re.ASCII)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise Refused(
                f"'{selector}' is not a job. Give an id, a range such as 3-7, last or all."
            )
        first = int(found[1])
        if found[2] is None and self.find(first) is None:
            fate = "has been forgotten" if 0 < first <= self.last_job else "does not exist"
            raise Refused(f"Job {first} {fate}. See `pq jobs`.")
        return first, int(found[2] or first)
