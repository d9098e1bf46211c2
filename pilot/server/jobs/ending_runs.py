"""The runs of canceled tasks, for as long as their processes may live."""

from collections import Counter
from collections.abc import Container, Iterable

from pilot.server.entities.job import Task
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import EndingRun
from pilot.server.store.writer import StoreWriter


class EndingRuns:
    """They are stored, since a later server knows such a run only as a worker's stray."""

    def __init__(self, writer: StoreWriter, reader: StoreReader) -> None:
        self.runs: dict[int, EndingRun] = {}
        self._writer = writer
        self._tasks: dict[int, Counter[int]] = {}  # by job
        for run, record in reader.ending_runs():
            self._note(run, record)

    def __contains__(self, job: int) -> bool:
        return job in self._tasks

    def tasks_of(self, job: int) -> Iterable[int]:
        return self._tasks.get(job, ())

    def has(self, task: Task) -> bool:
        return task.id in self._tasks.get(task.job.id, ())

    def add(self, run: int, record: EndingRun) -> None:
        self._note(run, record)
        self._writer.put_ending_run(run, record)

    def on(self, worker: int, except_for: Container[int]) -> list[int]:
        return [n for n, run in self.runs.items() if worker in run.workers and n not in except_for]

    def gone_from(self, worker: int, run: int) -> EndingRun | None:
        """Returns the run if nothing of it is left on any worker now."""
        if (record := self.runs.get(run)) is None:
            return None
        if others := tuple(each for each in record.workers if each != worker):
            self.runs[run] = record._replace(workers=others)
            self._writer.put_ending_run(run, self.runs[run])
            return None
        del self.runs[run]
        self._writer.drop_ending_run(run)
        tasks = self._tasks[record.job]
        tasks[record.task] -= 1
        if not tasks[record.task]:
            del tasks[record.task]
        if not tasks:
            del self._tasks[record.job]
        return record

    def _note(self, run: int, record: EndingRun) -> None:
        self.runs[run] = record
        self._tasks.setdefault(record.job, Counter())[record.task] += 1
