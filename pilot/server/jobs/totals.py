"""How many jobs and tasks the whole store has in each state."""

from collections import Counter
from collections.abc import Sized

from pilot.model.job import ENDED_STATES, RUNNING, WAITING
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter


class Totals:
    def __init__(self, writer: StoreWriter, reader: StoreReader, unended: Sized) -> None:
        self.running_jobs = self.running_tasks = 0
        self._writer = writer
        self._unended = unended
        # Ended jobs and ended tasks by state, and all tasks as "all".
        self._jobs: Counter[str] = Counter(reader.meta("job_totals", {}))
        self._tasks: Counter[str] = Counter(reader.meta("task_totals", {}))
        self._has_changed = False

    def jobs(self) -> dict[str, int]:
        waiting = len(self._unended) - self.running_jobs
        ended = {state: self._jobs[state] for state in ENDED_STATES}
        return {WAITING: waiting, RUNNING: self.running_jobs, **ended}

    def tasks(self) -> dict[str, int]:
        ended = {state: self._tasks[state] for state in ENDED_STATES}
        waiting = self._tasks["all"] - self.running_tasks - sum(ended.values())
        return {WAITING: waiting, RUNNING: self.running_tasks, **ended}

    def count_tasks(self, state: str, change: int) -> None:
        self._tasks[state] += change
        self._has_changed = True

    def count_job(self, state: str, change: int) -> None:
        self._jobs[state] += change
        self._has_changed = True

    def save(self) -> None:
        if self._has_changed:
            self._has_changed = False
            self._writer.put_meta("job_totals", dict(self._jobs))
            self._writer.put_meta("task_totals", dict(self._tasks))
