"""Decides whose fault it is when a run with a part of a GPU runs out of its memory.

Nothing enforces a share, and a run that is over its own is left alone while that harms nobody.
"""

import re
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from pilot.model.units import format_size
from pilot.protocol import messages as m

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

    @property
    def excess(self) -> int:
        return self.mem - self.share

    @property
    def described(self) -> str:
        return f"{format_size(self.mem)} of GPU memory, over its share of {format_size(self.share)}"


class _Crowding(NamedTuple):
    time: float
    gpu: str
    total: int
    used: int
    holders: dict[int, Holder]  # by run


class GpuBlame:
    def __init__(self) -> None:
        self._crowdings: deque[_Crowding] = deque()

    def note(self, gpu: str, total: int, used: int, holders: Iterable[Holder], now: float) -> None:
        by_run = {holder.run.id: holder for holder in holders}
        while self._crowdings and now - self._crowdings[0].time > _REMEMBERED:
            self._crowdings.popleft()
        if any(holder.excess > 0 for holder in by_run.values()):
            used = max(used, sum(holder.mem for holder in by_run.values()))
            self._crowdings.append(_Crowding(now, gpu, total, used, by_run))

    def culprit(self, run: m.Run, fraction: float, since: float) -> tuple[Holder, float] | None:
        """Who has lately left this run less than its share, and when that was last seen."""
        for each in reversed(self._crowdings):
            if each.gpu in run.gpus and each.time >= since:
                own = each.holders[run.id].mem if run.id in each.holders else 0
                worst = max(each.holders.values(), key=lambda holder: holder.excess)
                share = each.total * fraction
                if own <= share and each.total - (each.used - own) < share:
                    return worst, each.time
        return None


def says_out_of_memory(ended: m.Ended) -> bool:
    texts = (ended.message, ended.stderr_tail, ended.stdout_tail)
    return any(_OUT_OF_MEMORY.search(text) for text in texts if text)


def named(run: m.Run) -> str:
    return f"task {run.job}.{run.task}"
