"""The progress bar of `wait` and `run`: one line on stderr, if that is a terminal."""

import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping

from pilot.cli.render.bars import task_bar
from pilot.cli.render.rows import brief_duration, counts_line
from pilot.cli.render.table import DIM, Line, Styled, cropped, painted
from pilot.cli.render.terminal import has_colour, is_terminal, terminal_size
from pilot.model.job import ENDED_STATES, FINISHED

_BAR_WIDTH = 24
_REDRAW_INTERVAL = 0.1
_SAMPLES = 200
_PATIENCE = 5.0  # before the bar says how to find out why nothing runs
_CLEAR_LINE = "\r\x1b[K"


class Estimate:
    """The time left, at the recent pace. Time spent in the batch queue does not count."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)

    def seconds_left(self, now: float, ended: int, running: int, total: int) -> float | None:
        if (ended != self._samples[-1][1]) if self._samples else running:
            self._samples.append((now, ended))
        if not self._samples:
            return None
        (first, ended_first), (last, _) = self._samples[0], self._samples[-1]
        if ended <= ended_first or ended == total:
            return None
        left = (total - ended) * (last - first) / (ended - ended_first) - (now - last)
        return left if left > 0 else None


class ProgressBar:
    def __init__(self) -> None:
        self.is_shown = is_terminal(sys.stderr)
        self._began = self._active = time.monotonic()
        self._waiting = 0
        self._estimate = Estimate()
        self._drawn: float | None = None

    def draw(self, tasks: Mapping[str, int], unended: Iterable[int]) -> None:
        now = time.monotonic()
        if not self.is_shown or (self._drawn and now - self._drawn < _REDRAW_INTERVAL):
            return
        if tasks["running"] or tasks["waiting"] != self._waiting:
            self._active, self._waiting = now, tasks["waiting"]
        line = self._line(tasks, now)
        if now - self._active > _PATIENCE and (job := min(unended, default=0)):
            line.append(Styled(f"  see `pq why {job}`", DIM))
        line = cropped(line, terminal_size(sys.stderr).columns - 1)
        self._drawn = now
        print(
            _CLEAR_LINE + painted(line, has_colour(sys.stderr)), end="", file=sys.stderr, flush=True
        )

    def clear(self) -> None:
        if self._drawn:
            self._drawn = None
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def _line(self, tasks: Mapping[str, int], now: float) -> Line:
        total, ended = sum(tasks.values()), sum(tasks[state] for state in ENDED_STATES)
        clock = brief_duration(round(now - self._began))
        left = self._estimate.seconds_left(now, ended, tasks["running"], total)
        if left is not None:
            clock += f", about {brief_duration(max(left, 1))} left"
        return [
            *task_bar(tasks, _BAR_WIDTH),
            Styled(f" {ended:,}/{total:,}  "),
            Styled(f"{clock}  ", DIM),
            *counts_line({**tasks, FINISHED: 0}),
        ]
