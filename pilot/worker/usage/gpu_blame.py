"""Decides whose fault it is when a run with a part of a GPU runs out of its memory.

Nothing enforces a share, and a run that is over its own is left alone while that harms nobody.
"""

import re
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from pilot.model.units import format_size
from pilot.protocol import messages as m
from pilot.worker.usage.gpu_owners import DRIVER_RESERVE

# As CUDA, cuBLAS, cuDNN, PyTorch, CuPy, JAX and TensorFlow say it.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|resource_?exhausted|alloc_failed|MemoryAllocation|\bOOM\b"
    r"|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)",
    re.IGNORECASE,
)
_REMEMBERED = 30.0  # seconds that a victim may take to exit


class Holder(NamedTuple):
    run: m.Run
    mem: int
    share: int
    mark: int = 0  # of its processes
    is_heir: bool = False  # its warm process was over the share in an earlier call already

    @property
    def excess(self) -> int:
        return self.mem - self.share

    @property
    def described(self) -> str:
        return f"{format_size(self.mem)} of GPU memory, over its share of {format_size(self.share)}"


class Sharer(NamedTuple):
    """A run that has a part of a GPU."""

    run: m.Run
    fraction: float
    since: float
    mark: int | None = None  # of its warm process, which may go on to other calls


class _Look(NamedTuple):
    time: float
    gpu: str
    total: int
    used: int
    holders: dict[int, Holder]  # by mark


class GpuBlame:
    def __init__(self) -> None:
        self._crowdings: deque[_Look] = deque()  # in which somebody was over its share
        self._latest: dict[str, _Look] = {}  # by GPU

    def note(self, gpu: str, total: int, used: int, holders: Iterable[Holder], now: float) -> None:
        by_mark = {}
        for holder in holders:
            before = self.still_over(gpu, holder.mark, 0.0)
            is_heir = bool(before and (before.is_heir or before.run.id != holder.run.id))
            by_mark[holder.mark] = holder._replace(is_heir=is_heir)
        used = max(used, sum(holder.mem for holder in by_mark.values()))
        look = self._latest[gpu] = _Look(now, gpu, total, used, by_mark)
        while self._crowdings and now - self._crowdings[0].time > _REMEMBERED:
            self._crowdings.popleft()
        if any(holder.excess > 0 for holder in by_mark.values()):
            self._crowdings.append(look)

    def culprit(self, victim: Sharer, failed: float) -> Holder | None:
        """Who has lately left this run less than its share."""
        since = max(victim.since, failed - _REMEMBERED)
        looks = (e for e in reversed(self._crowdings) if e.gpu in victim.run.gpus)
        return next(filter(None, (_culprit(e, victim) for e in looks if e.time >= since)), None)

    def still_over(self, gpu: str, mark: int, since: float) -> Holder | None:
        """These processes, if they were over their share at the last look, and that is recent."""
        look = self._latest.get(gpu)
        holder = look.holders.get(mark) if look and look.time >= since else None
        return holder if holder and holder.excess > 0 else None


def _culprit(look: _Look, victim: Sharer) -> Holder | None:
    holders, share = look.holders.values(), look.total * victim.fraction
    own = sum(h.mem for h in holders if h.run.id == victim.run.id or h.mark == victim.mark)
    lack = share - (look.total - look.used + own)
    # If the excess does not explain the lack, the cause is a process that is no task's.
    excess = sum(max(holder.excess, 0) for holder in holders)
    if own <= share and 0 < lack <= excess + DRIVER_RESERVE:
        return max(holders, key=lambda holder: holder.excess)
    return None


def says_out_of_memory(ended: m.Ended) -> bool:
    texts = (ended.message, ended.stderr_tail, ended.stdout_tail)
    return any(_OUT_OF_MEMORY.search(text) for text in texts if text)


def named(run: m.Run) -> str:
    return f"task {run.job}.{run.task}"
