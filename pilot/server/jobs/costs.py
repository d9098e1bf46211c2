"""What attempts have reserved and kept busy. Of forgotten jobs, only sums by the hour remain."""

import math
from collections import defaultdict
from collections.abc import Sequence

from pilot.server.entities.job import Job
from pilot.server.jobs.attempts import Attempts, Source
from pilot.server.jobs.slices import Steps
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import FORGOTTEN_COSTS, ForgottenCost, Outcome
from pilot.server.store.writer import StoreWriter

_HOUR = 3600
_PAGE = 50


class Cost:
    """Core-seconds and GPU-seconds: reserved, measured among those, and busy among those."""

    __slots__ = ("busy_cores", "busy_gpus", "cores", "gpus", "measured_cores", "measured_gpus")

    def __init__(self, amounts: Sequence[float] = (0.0,) * 6) -> None:
        self.cores, self.measured_cores, self.busy_cores = amounts[:3]
        self.gpus, self.measured_gpus, self.busy_gpus = amounts[3:6]

    def amounts(self) -> tuple[float, ...]:
        cores = self.cores, self.measured_cores, self.busy_cores
        return *cores, self.gpus, self.measured_gpus, self.busy_gpus

    def add(self, other: "Cost", share: float = 1.0) -> None:
        self.cores += other.cores * share
        self.measured_cores += other.measured_cores * share
        self.busy_cores += other.busy_cores * share
        self.gpus += other.gpus * share
        self.measured_gpus += other.measured_gpus * share
        self.busy_gpus += other.busy_gpus * share

    def add_attempt(self, outcome: Outcome, seconds: float, share: float = 1.0) -> None:
        """`seconds` are this share of the attempt, whose work is taken to be spread evenly."""
        cores, measured = (outcome.cpus or 0) * seconds, outcome.measured
        self.cores += cores
        # No process takes no time at all: a bare zero means that nobody saw the attempt end.
        if outcome.cpu_time or (measured and outcome.cpu_time is not None):
            self.measured_cores += cores
            self.busy_cores += (outcome.cpu_time or 0.0) * share
        if outcome.gpus:
            self.gpus += outcome.gpus * seconds
            if measured and measured.gpu_time is not None:
                self.measured_gpus += outcome.gpus * seconds
                self.busy_gpus += measured.gpu_time * share


class ForgottenCosts:
    """Attempts are summed if they have one source, and start and end in the same hours."""

    def __init__(self, writer: StoreWriter, reader: StoreReader, attempts: Attempts) -> None:
        self.jobs: int = reader.meta("forgotten_jobs", 0)  # those whose costs are here
        self._writer = writer
        self._reader = reader
        self._attempts = attempts

    def of_job(self, job: Job) -> Steps[list[ForgottenCost]]:
        """For `keep`. It must have ended."""
        sums: dict[object, _Sum] = defaultdict(_Sum)

        def take(_task: int, outcome: Outcome, _is_final: bool) -> None:
            start, end = outcome.started, outcome.ended
            if start is not None and end is not None and end > start:
                source = self._attempts.source(outcome)
                sums[_key(source, start, end)].widen(source, start, end).add_attempt(
                    outcome, end - start
                )

        if job.started is not None:
            yield from self._attempts.read_workers()
            yield from self._attempts.visit(job, take)
        return [each.record() for each in sums.values()]

    def keep(self, costs: Sequence[ForgottenCost]) -> None:
        """Adds a job's, in the turn in which that is dropped."""
        by_row = defaultdict(list)
        for cost in costs:
            by_row[_row(cost.end)].append(cost)
        for row, added in by_row.items():
            sums: dict[object, _Sum] = defaultdict(_Sum)
            for cost in (*self._reader.forgotten_costs(row), *added):
                source, start, end = (cost.alloc, cost.is_by_hand), cost.start, cost.end
                sums[_key(source, start, end)].widen(source, start, end).add(Cost(cost.amounts))
            self._writer.put_meta(row, [each.record() for each in sums.values()])
        self.jobs += 1
        self._writer.put_meta("forgotten_jobs", self.jobs)

    def since(self, start: float) -> Steps[dict[Source, Cost]]:
        found: dict[Source, Cost] = defaultdict(Cost)
        after = _row(max(start, 0) - _HOUR)
        while rows := self._reader.forgotten_rows(after, _PAGE):
            for after in rows:
                costs = self._reader.forgotten_costs(after)
                for cost in (each for each in costs if each.end > start):
                    share = min((cost.end - start) / (cost.end - cost.start), 1.0)
                    found[cost.alloc, cost.is_by_hand].add(Cost(cost.amounts), share)
                yield 1 + len(costs) // 4
        return found


class _Sum:
    def __init__(self) -> None:
        self._source: Source = None, False
        self._start, self._end, self._cost = math.inf, -math.inf, Cost()

    def widen(self, source: Source, start: float, end: float) -> Cost:
        self._source, self._start, self._end = source, min(self._start, start), max(self._end, end)
        return self._cost

    def record(self) -> ForgottenCost:
        return ForgottenCost(*self._source, self._start, self._end, self._cost.amounts())


def _key(source: Source, start: float, end: float) -> object:
    return source, start // _HOUR, end // _HOUR


def _row(end: float) -> str:
    return f"{FORGOTTEN_COSTS}{int(end // _HOUR):09}"
