"""The span of time that a report covers."""

from typing import NamedTuple

HOUR = 3600


class Window(NamedTuple):
    since: float  # 0 for all time
    now: float  # when the report began; what happens while it is made is left out

    def overlap(self, start: float, end: float) -> float:
        return max(min(end, self.now) - max(start, self.since), 0.0)
