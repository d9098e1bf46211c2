"""The rows of jobs and of campaigns. Of very many, the costliest are listed and the rest summed."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from pilot.model.job import STATES
from pilot.model.units import counted
from pilot.protocol.report import MORE, JobFacts, WorkRow
from pilot.server.api.report.queue_rows import cost_row
from pilot.server.jobs.costs import Cost
from pilot.server.jobs.slices import Steps

GPU_WEIGHT = 16  # where costs are ranked, a GPU counts as so many cores


@dataclass(eq=False)
class Work:
    """A job, or the sum of several."""

    name: str | None = None
    cost: Cost = field(default_factory=Cost)
    jobs: Counter[str] = field(default_factory=Counter)
    tasks: Counter[str] = field(default_factory=Counter)
    job: JobFacts | None = None

    def add(self, other: "Work") -> None:
        self.cost.add(other.cost)
        self.jobs.update(other.jobs)
        self.tasks.update(other.tasks)

    def row(self, kind: str) -> WorkRow:
        return {
            **cost_row(kind, self.name, self.cost),
            "jobs": by_state(self.jobs),
            "tasks": by_state(self.tasks),
            "job": self.job,
        }


def by_state(counts: Counter[str]) -> dict[str, int]:
    return {state: counts[state] for state in STATES}


class Ranking:
    def __init__(self, kind: str, most: int) -> None:
        self._kind, self._most = kind, most
        self._heap: list[tuple[float, int, Work]] = []
        self._rest = Work()
        self._count = 0

    def add(self, work: Work) -> None:
        self._count += 1
        entry = work.cost.cores + GPU_WEIGHT * work.cost.gpus, -self._count, work
        if len(self._heap) < self._most:
            heapq.heappush(self._heap, entry)
        else:
            self._rest.add(heapq.heappushpop(self._heap, entry)[2])

    def add_all(self, works: Iterable[Work]) -> Steps[None]:
        for work in works:
            self.add(work)
            yield 1

    def rows(self) -> Steps[list[WorkRow]]:
        """The costliest first."""
        rows = []
        for *_, work in sorted(self._heap, reverse=True):
            rows.append(work.row(self._kind))
            yield 1
        if left_out := self._count - len(rows):
            self._rest.name = counted(left_out, f"more {self._kind}")
            rows.append(self._rest.row(MORE))
        return rows
