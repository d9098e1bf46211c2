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

# Takes a task's id, one of its attempts, and whether that is how the task has ended.
Visitor = Callable[[int, Outcome, bool], None]


class Attempts:
    def __init__(self, reader: StoreReader, lookup: JobLookup) -> None:
        self.has_met_old_ones = False  # which an older release has stored
        self._reader = reader
        self._lookup = lookup
        self._sizes: dict[str, tuple[int, int]] | None = None  # CPUs and GPUs, by host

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
            for (task, _), (outcome, is_final) in found.items():
                if outcome.cpus is None and outcome.started is not None:
                    outcome = yield from self._completed(job, outcome)
                visitor(task, outcome, is_final)
            first = None if last is None else last + 1
            yield 2 + len(found) // _ROWS_PER_UNIT

    def _completed(self, job: Job, outcome: Outcome) -> Steps[Outcome]:
        """An older release did not store what it had reserved."""
        self.has_met_old_ones = True
        request = outcome.request or job.template.value.request
        cpus, gpus = request.cpus * request.nodes, from_parts(request.gpus * request.nodes)
        if request.all_cpus:
            known = yield from self._node_sizes()
            sizes = [known[host] for host in outcome.nodes if host in known]
            cpus = max(cpus, sum(size[0] for size in sizes))
            gpus = sum(size[1] for size in sizes) if request.all_gpus else gpus
        return outcome._replace(request=request, cpus=cpus, gpus=gpus)

    def _node_sizes(self) -> Steps[dict[str, tuple[int, int]]]:
        if self._sizes is None:
            sizes, after = {}, 0
            while rows := self._reader.workers_after(after, _PAGE):
                for profile in (record.profile for _, record in rows):
                    sizes[profile.host] = profile.cpus, len(profile.gpus)
                after = rows[-1][0]
                yield len(rows)
            self._sizes = sizes
        return self._sizes


def _unstored(task: Task | None) -> Outcome | None:
    if task and task.run and task.run.started is not None:
        return placed(Outcome(RUNNING, attempt=task.run.attempt), task.run)
    return task.doubt.outcome if task and task.doubt else None
