"""Goes through every attempt of a job, in slices. Each comes once, wherever it is kept."""

from collections.abc import Callable

from pilot.model.job import FINISHED, RUNNING
from pilot.model.units import from_parts
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import placed
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.slices import Steps
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Outcome

_PAGE = 250
_ROWS_PER_UNIT = 2

Source = tuple[str | None, bool]  # an attempt's `alloc`, and whether its worker was started by hand
# Takes a task's id, one of its attempts, and whether that is how the task has ended.
Visitor = Callable[[int, Outcome, bool], None]


class Attempts:
    def __init__(self, reader: StoreReader, lookup: JobLookup) -> None:
        self.has_met_old_ones = False  # which an older release has stored
        self.incomplete_tasks = 0  # of which release 0.1.0 has dropped the earlier attempts
        self._reader = reader
        self._lookup = lookup
        self._last_worker = 0
        self._sizes: dict[str, tuple[int, int]] = {}  # CPUs and GPUs, by host
        self._by_hand: set[tuple[str, str | None]] = set()  # `--alloc` names, with batch ids

    def read_workers(self) -> Steps[None]:
        """Catches up with those that have joined, as is needed before a `visit`."""
        while rows := self._reader.workers_after(self._last_worker, _PAGE):
            for profile in (record.profile for _, record in rows):
                self._sizes[profile.host] = profile.cpus, len(profile.gpus)
                if not profile.allocation:
                    self._by_hand.update((name, profile.batch_id) for name in profile.allocs)
            self._last_worker = rows[-1][0]
            yield 1 + len(rows) // _ROWS_PER_UNIT

    def source(self, outcome: Outcome) -> Source:
        """A hand-started worker may have a queue's name, but not its allocations' batch ids."""
        name = outcome.alloc
        return name, name is None or (name, outcome.batch_id) in self._by_hand

    def visit(self, job: Job, visitor: Visitor) -> Steps[None]:
        """An attempt that has started comes with its `request`, `cpus` and `gpus`.

        One that runs has no `ended`. A task that was canceled while it waited has no `started`.
        """
        held = sorted((n for n, task in job.tasks.items() if task.run or task.doubt), reverse=True)
        first: int | None = 0
        while first is not None:
            # A page is read at one moment, so no attempt can move from one place to another.
            last = self._reader.end_of_page(job.id, first, _PAGE) if job.count > _PAGE else None
            if len(held) > _PAGE and (last is None or held[-_PAGE] < last):
                last = held[-_PAGE]
            job = self._lookup.unended.get(job.id, job)
            found = {
                (task, outcome.attempt): (outcome, False)
                for task, outcome in self._reader.earlier_attempts(job.id, first, last)
            }
            # A later entry wins: a run that came back with its lost worker is also stored as lost.
            for task, in_round, outcome in self._reader.last_attempts(job.id, first, last):
                is_final = outcome.state == FINISHED or in_round == job.round
                number = -1 if outcome.started is None else outcome.attempt
                found[task, number] = outcome, is_final
            while held and (last is None or held[-1] <= last):
                task = held.pop()
                if unstored := _unstored(job.tasks.get(task)):
                    found[task, unstored.attempt] = unstored, False
            for (task, number), (outcome, is_final) in found.items():
                if outcome.cpus is None and outcome.started is not None:
                    self.incomplete_tasks += number > 1 and (task, number - 1) not in found
                    outcome = self._completed(job, outcome)
                visitor(task, outcome, is_final)
            first = None if last is None else last + 1
            yield 2 + len(found) // _ROWS_PER_UNIT

    def _completed(self, job: Job, outcome: Outcome) -> Outcome:
        """An older release did not store what it had reserved."""
        self.has_met_old_ones = True
        request = outcome.request or job.template.value.request
        cpus, gpus = request.cpus * request.nodes, from_parts(request.gpus * request.nodes)
        if request.all_cpus:
            sizes = [self._sizes[host] for host in outcome.nodes if host in self._sizes]
            cpus = max(cpus, sum(size[0] for size in sizes))
            gpus = sum(size[1] for size in sizes) if request.all_gpus else gpus
        return outcome._replace(request=request, cpus=cpus, gpus=gpus)


def _unstored(task: Task | None) -> Outcome | None:
    if task and task.run and task.run.started is not None:
        return placed(Outcome(RUNNING, attempt=task.run.attempt), task.run)
    return task.doubt.outcome if task and task.doubt else None
