"""Notices that the kernel has killed a process for memory, and decides whose fault that was."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pilot.hardware import memory
from pilot.model.units import format_size
from pilot.protocol.messages import MEMORY, WORKER_LOST
from pilot.worker.process.process_set import ProcessSet

# The kernel picks the process with the highest score, which is its share of the memory in
# thousandths plus this. So it takes a task without --mem first, and the worker last.
SCORE_WITHIN_LIMIT, SCORE_WITHOUT_LIMIT = b"300", b"1000"
_KILLED = (-9, 128 + 9)
_DYING_SECONDS = 3.0  # from a kill until its process is gone and its launcher has noticed
_LOOK_EVERY = 1.0
_LARGE = 0.02  # of the memory; the kernel does not pick a process that is smaller


class KillCounter:
    """Counts the kills in the control group that limits the worker, or else on the whole node."""

    def __init__(self) -> None:
        group = memory.limiting_group()
        self._kills = _counter(f"{group}/memory.events", b"oom_kill ") if group else None
        self._is_own = self._kills is not None
        # Version 1 counts a kill only in the victim's own group, which srun's ranks do not share.
        self._kills = self._kills or _counter("/proc/vmstat", b"oom_kill ") or (lambda: 0)
        hits = (_counter(f"{group}/memory{kind}.failcnt", b"") for kind in ("", ".memsw"))
        self._hits = list(filter(None, hits)) if group else []
        self._seen_kills, self._seen_hits = self._kills(), self._count_hits()

    def new_kills(self) -> tuple[int, bool]:
        """How many there were since the last call, and whether they surely were this job's."""
        assert self._kills
        kills = self._kills()
        if kills == self._seen_kills:
            return 0, False
        new, self._seen_kills, hits = kills - self._seen_kills, kills, self._count_hits()
        was_hit, self._seen_hits = hits > self._seen_hits, hits
        return new, self._is_own or was_hit

    def _count_hits(self) -> int:
        return sum(count() for count in self._hits)


class Use(NamedTuple):
    """One run's memory on this node."""

    cpus: int
    limit: int  # its --mem, or 0
    size: int  # now, or at its peak if it is a victim


def shares(uses: Sequence[Use], total: int) -> list[int]:
    """Each run's --mem. Those without one share what is left by their CPUs."""
    left = max(total - sum(use.limit for use in uses), 0)
    cpus = sum(use.cpus for use in uses if not use.limit)
    return [use.limit or left * use.cpus // max(cpus, 1) for use in uses]


def culprits(uses: Sequence[Use], victims: Sequence[int], total: int) -> list[int]:
    """The runs to blame, by index: victims over their share, or else the run that is furthest over.

    If none is known to be over, the victims must have grown since they were last measured.
    """
    excess = [use.size - share for use, share in zip(uses, shares(uses, total), strict=True)]
    worst = max(range(len(uses)), key=excess.__getitem__)
    return [n for n in victims if excess[n] > 0] or ([worst] if excess[worst] > 0 else [*victims])


class MemoryKills:
    """The kernel does not tell a user whom it killed, so this goes by who ends just then."""

    def __init__(self, total: int) -> None:
        self._total, self._counter = total, KillCounter()
        self._until = self._blamed_until = self._looked = 0.0
        self._unexplained = 0  # kills that surely were in this job, and have no victim yet

    def is_due(self, now: float) -> bool:
        """True while a victim may still be dying, and often enough that no old kill seems new."""
        return now < self._until or now - self._looked >= _LOOK_EVERY

    def look(
        self, running: Sequence[ProcessSet], ends: Mapping[ProcessSet, int], now: float
    ) -> None:
        """`ends` has the status of each run's process that has just been reaped."""
        self._looked = now
        kills, are_own = self._counter.new_kills()
        if kills:
            self._unexplained = (self._unexplained if now < self._until else 0) + kills * are_own
            self._until = now + _DYING_SECONDS
        if now >= self._until:
            return
        running = [each for each in running if each.on_trouble and not each.is_ending]
        victims = [each for each in running if ends.get(each) in _KILLED]
        if self._unexplained and not victims:
            # A script or launcher may outlive the process, and exit with any code.
            victims = [
                each for each in running if ends.get(each) or self._lost_much(each, each in ends)
            ]
            victims = sorted(victims, key=_most, reverse=True)[: self._unexplained]
        if victims:
            self._unexplained = max(self._unexplained - len(victims), 0)
            self._settle(running, victims, now)

    def _lost_much(self, processes: ProcessSet, has_ended: bool) -> bool:
        size = _most(processes) if has_ended else processes.largest_gone()
        return size > self._total * _LARGE

    def _settle(self, running: list[ProcessSet], victims: list[ProcessSet], now: float) -> None:
        sizes = (_most(each) if each in victims else each.measure() for each in running)
        uses = [Use(p.cpus, p.mem_limit, size) for p, size in zip(running, sizes, strict=True)]
        allowed = shares(uses, self._total)
        blamed = culprits(uses, list(map(running.index, victims)), self._total)
        if now < self._blamed_until:  # the same shortage, whose culprit is gone already
            blamed = [n for n in blamed if uses[n].size > allowed[n]]
        self._blamed_until = now + _DYING_SECONDS
        host = os.uname().nodename
        for n in blamed:
            share = "its --mem" if uses[n].limit else "its share, since it has no --mem,"
            running[n].report(
                MEMORY,
                f"Memory ran out on {host}, and the kernel killed a process. It was last seen with "
                f"{format_size(uses[n].size)}, and {share} is {format_size(allowed[n])}. "
                f"The worker has {format_size(self._total)} in all.",
            )
        for victim in victims:  # this does nothing to one that was blamed
            victim.report(WORKER_LOST, f"the kernel killed it on {host} for another task's memory")


def _most(processes: ProcessSet) -> int:
    """A warm process's call has no peak until it is sampled."""
    return max(processes.peak, processes.size)


def make_likelier_victim(pid: int, has_limit: bool) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY)
        try:
            os.write(descriptor, SCORE_WITHIN_LIMIT if has_limit else SCORE_WITHOUT_LIMIT)
        finally:
            os.close(descriptor)


def _counter(path: str, label: bytes) -> Callable[[], int] | None:
    pattern = re.compile(rb"^%s(\d+)$" % label, re.MULTILINE)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None

    def count() -> int:
        text = b""
        with contextlib.suppress(OSError):
            while not (found := pattern.search(text.rpartition(b"\n")[0])):
                if not (more := os.pread(descriptor, 1 << 14, len(text))):
                    return 0
                text += more
            return int(found[1])
        return 0

    return count
