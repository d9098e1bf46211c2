"""The memory of a set of processes, in which a page that they share counts once.

Resident sizes are cheap to read, but count a shared page for each of its users. The exact count
walks every page table, at some milliseconds a gigabyte. So it is made only when it could matter,
and in between each process's shared part is taken to be as it was.
"""

import time
from collections.abc import Sequence

from pilot.worker.process import procfs
from pilot.worker.process.procfs import Process

_NEGLIGIBLE = 0.05  # of the sum, as for a shell beside its program
_GROWTH = 1.1  # beyond the highest count, which keeps a peak within a tenth of the truth


class MemorySize:
    __slots__ = ("_cost", "_counted_at", "_highest", "_shared")

    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # by process: resident bytes that count for others
        self._highest = 0
        self._counted_at = self._cost = 0.0

    def of(self, found: Sequence[Process], limit: int, load: float | None) -> int:
        """`load` is the part of a CPU that needless counts may take; None asks for a count.

        A size above a `limit` other than 0 is always an exact one.
        """
        sizes = [process.rss for process in found]
        total, largest = sum(sizes), max(sizes, default=0)
        if len(found) < 2 or (total - largest <= total * _NEGLIGIBLE and not 0 < limit < total):
            return total
        guess = sum(max(each.rss - self._shared.get(each.pid, 0), 0) for each in found)
        is_due = load is None or (time.monotonic() - self._counted_at) * load >= self._cost
        if not (is_due or guess > self._highest * _GROWTH or 0 < limit < guess):
            return guess
        began = time.thread_time()
        self._shared = {each.pid: each.rss - procfs.proportional_size(each) for each in found}
        self._counted_at, self._cost = time.monotonic(), time.thread_time() - began
        size = total - sum(self._shared.values())
        self._highest = max(self._highest, size)
        return size
