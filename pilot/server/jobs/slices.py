"""Bulk work is done in slices, one in each turn, so that no call owns the server.

Such work is a generator that yields the units it has spent. A unit is about one job's change. At
any `yield` the turn may be committed, and anything else may happen before the work goes on.
"""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

Steps = Generator[int, None, T]

SLICE = 1000  # units: some 30 ms, and under 100 pages of the store's log
REST = 1 << 30  # yielded to give up the rest of the turn


class Slicer:
    def __init__(self, units: int, now: float) -> None:
        self.units = units
        self.now = now  # for the work, whose own arguments grow old
        self.slices = 0  # what was read from the store in an earlier slice may be out of date
        self.is_repeatable = True  # the work clears it, if this slice must not be done twice

    def run(self, steps: Steps[Any], now: float) -> tuple[bool, Any]:
        """One slice. Whether the work is done, and then its result."""
        self.now, self.is_repeatable, left = now, True, self.units
        self.slices += 1
        try:
            while left > 0:
                left -= next(steps)
        except StopIteration as end:
            return True, end.value
        return False, None
