"""The memory of a set of processes, in which a page that they share counts once.

Resident sizes are cheap to read, but count a shared page for each of its users. The exact count
walks every page table, at some milliseconds a gigabyte. So it is made only when it could matter,
and in between each process's shared part is taken to be as it was.

That guess is too low once a process copies a shared page by writing to it, or leaves it to the
others. Either shows as page faults that have not added to the resident size, or as a drop in that.
"""

import time
from collections.abc import Sequence

from pilot.worker.process import procfs
from pilot.worker.process.procfs import PAGE, Process

_NEGLIGIBLE = 0.05  # of the sum, as for a shell beside its program
_GROWTH = 1.1  # beyond the highest count, which keeps a peak within a tenth of the truth
_NOTABLE = 1.02  # beyond the guess, for a count to have been worth its cost


class MemorySize:
    __slots__ = ("_cost", "_counted", "_counted_at", "_highest", "_shared", "_weight")

    def __init__(self) -> None:
        self._counted: Sequence[Process] = ()  # as they were then
        self._shared: dict[int, int] = {}  # by process: resident bytes that count for others
        self._highest = 0
        self._counted_at = self._cost = 0.0
        self._weight = 1.0  # of page faults. It falls while they prove to have other causes

    def of(self, found: Sequence[Process], limit: int, load: float | None) -> int:
        """`load` is the part of a CPU that needless counts may take; None asks for a count.

        If the size may be above a `limit` other than 0, it is an exact one.
        """
        sizes = [process.rss for process in found]
        total, largest = sum(sizes), max(sizes, default=0)
        if len(found) < 2 or (total - largest <= total * _NEGLIGIBLE and not 0 < limit < total):
            return total
        guess = sum(max(each.rss - self._shared.get(each.pid, 0), 0) for each in found)
        likely, at_most = self._unshared(found)
        is_doubted = guess + likely > guess * _GROWTH
        is_due = load is None or (time.monotonic() - self._counted_at) * load >= self._cost
        may_be_over = 0 < limit < min(guess + at_most, total)
        if not (is_due or is_doubted or may_be_over or guess > self._highest * _GROWTH):
            return guess
        size = self._count(found)
        if size > guess * _NOTABLE:
            self._weight = min(self._weight * 2, 1.0)
        elif is_doubted:
            self._weight /= 2
        return size

    def _unshared(self, found: Sequence[Process]) -> tuple[float, int]:
        """By how much the guess is too low: likely, and at most."""
        likely, at_most = 0.0, 0
        by_pid = {each.pid: each for each in found}
        for then in self._counted:
            now = by_pid.get(then.pid)
            change = (now.faults - then.faults) * PAGE + then.rss - now.rss if now else then.rss
            if change > 0:
                pages = 2 * max(self._shared[then.pid], 0)  # at least half of each was for others
                likely += min(change * self._weight, pages)
                at_most += min(change, pages)
        return likely, at_most

    def _count(self, found: Sequence[Process]) -> int:
        began = time.thread_time()
        found = [each for each in found if not procfs.uses_parents_memory(each)]
        sizes = [procfs.proportional_size(each) for each in found]
        self._shared = {}
        for each, size in zip(found, sizes, strict=True):
            # One that has ended meanwhile has left its part to others, which may have counted it.
            now = procfs.describe(each.pid)
            self._shared[each.pid] = each.rss - min(size, now.rss if now else 0)
        self._counted = found
        self._counted_at, self._cost = time.monotonic(), time.thread_time() - began
        size = sum(each.rss - self._shared[each.pid] for each in found)
        self._highest = max(self._highest, size)
        return size
