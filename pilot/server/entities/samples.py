"""What a worker has last said of its runs' use. None of it is stored."""

from pilot.protocol import wire
from pilot.protocol.messages import Present, Sample, Use
from pilot.protocol.schema import Malformed, reader

_REPORTS_A_SECOND = 25  # from all workers, unless their heartbeats alone are more
_SHORTEST, _LONGEST = 1.0, 15.0
_SLACK = 1.5


def report_interval(workers: int, so_far: float) -> float:
    """How often each worker is to report. It changes seldom, since all must be told."""
    wanted = min(max(workers / _REPORTS_A_SECOND, _SHORTEST), _LONGEST)
    return so_far if wanted / _SLACK < so_far < wanted * _SLACK and wanted < _LONGEST else wanted


class Samples:
    """One report. Its runs stay packed until somebody asks, so their number costs nothing."""

    __slots__ = ("_by_run", "_fresh_until", "_is_stale", "_use")

    def __init__(self, use: Use, now: float, interval: float) -> None:
        self._use = use
        self._fresh_until, self._is_stale = now + 2 * interval + 3, False
        self._by_run: dict[int, Sample] | None = None

    def tick(self, now: float) -> None:
        """Once the next report is overdue, present values are unknown. Totals stay."""
        self._is_stale = now >= self._fresh_until

    def of_worker(self) -> Present:
        return Present() if self._is_stale else self._use.everything

    def of_run(self, run: int) -> Sample | None:
        if self._by_run is None:
            try:
                samples = reader(tuple[Sample, ...])(wire.unpack(self._use.runs))
            except Malformed:
                samples = ()
            self._by_run = {sample.run: sample for sample in samples}
        sample = self._by_run.get(run)
        return sample._replace(present=Present()) if sample and self._is_stale else sample
