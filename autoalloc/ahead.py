"""When to queue an allocation for work that is expected, and how long it may wait for that work.

An allocation that starts early is paid for, and uses up the walltime that its work needs. One that
starts too early is released, and its place in the batch queue is lost. So where waits may
vary by more than one may idle, two are queued, one after the other, and the work takes either.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from autoalloc.queue import Queue

_MOST_IDLE = 0.08  # of the walltime
_WAITS_THAT_TELL = 3


def longest_idle(queue: Queue, length: float, left: float | None = None) -> float:
    """For how long a new allocation, or one with so much `left`, may idle before such work."""
    if queue.walltime is None or queue.task_time is None:
        return queue.idle_timeout
    margin = (queue.walltime - queue.task_time) / 2
    usable = (queue.walltime if left is None else left) - margin
    bearable = max(_MOST_IDLE * queue.walltime, queue.idle_timeout)
    return min(bearable, usable - min(length, queue.task_time))


def leads(queue: Queue, length: float, waits: Sequence[float], was_early: bool) -> list[float]:
    """How long before the need to queue one allocation, or each of two.

    That is `buy_ahead`, unless the latest `waits` speak for less. Of leads that are equally good,
    the longest is safest, until an allocation has come too early.
    """
    if not waits:
        return [queue.buy_ahead]
    idle, usual = longest_idle(queue, length), fmean(waits)

    def delay(ahead: float) -> int:
        late = (wait - ahead for wait in waits)
        # One that comes too early is followed by another.
        return math.floor(sum(max(each + usual if each < -idle else each, 0.0) for each in late))

    choices = {queue.buy_ahead, *(min(wait + idle / 2, queue.buy_ahead) for wait in waits)}
    best = min(sorted(choices, reverse=not was_early), key=delay)
    spread = max(waits) - (min(waits) if len(waits) >= _WAITS_THAT_TELL else 0.0)
    if spread <= idle:
        return [best]
    first = min(best + idle, queue.buy_ahead)
    return [first, first - idle]
