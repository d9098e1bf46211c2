"""Keeps track of all that a run starts on this node: measures it, and ends it."""

import itertools
import os
import resource
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.log import log
from pilot.worker.process import procfs
from pilot.worker.process.procfs import GRACE, Process
from pilot.worker.process.spawn import Launch, Spawner

_SETTLE = 0.2  # for what the command left behind to finish by itself, such as a `tee`
_KILL_PATIENCE = 60.0
_SAMPLE_LIMITED, _SAMPLE_OTHERS = 0.2, 1.0
_SAMPLING_SHARE = 0.02  # of one CPU, at most
_ONE_PAGE = 4000  # /proc answers a read with about a page at most


class ProcessSet:
    """The processes that bear one mark."""

    __slots__ = (
        *("_on_gone", "_sampled", "_supervisor", "_term_at", "_warned", "cpu_time", "limit"),
        *("is_ending_elsewhere", "mark", "on_agent", "on_excess", "peak", "roots", "step_times"),
    )

    def __init__(self, supervisor: "Supervisor", mark: int) -> None:
        self._supervisor = supervisor
        self.mark = mark
        self.roots: set[int] = set()  # those that are the worker's own children
        self.cpu_time = 0.0
        self.step_times: dict[int, float] = {}
        self.peak = 0
        self.limit = 0
        self.is_ending_elsewhere = False  # other nodes still have processes of the run
        self.on_excess: Callable[[], object] | None = None
        self.on_agent: Callable[[Any], object] | None = None
        self._sampled = time.monotonic()
        self._on_gone: Callable[[], object] | None = None
        self._term_at = 0.0
        self._warned: set[int] = set()  # processes, and groups as negative numbers

    def end(self, on_gone: Callable[[], object], gently: bool = False) -> None:
        """SIGTERM, the grace, then SIGKILL. `on_gone` may be called at once."""
        now = time.monotonic()
        self._on_gone = on_gone
        self._term_at = now + _SETTLE if gently else now
        self.advance(now)

    def members(self) -> list[Process]:
        return [*procfs.trees(self.roots), *self._steps()]

    def advance(self, now: float) -> None:
        """Takes the ending further, if it has begun."""
        if self._on_gone is None:
            return
        steps = self._steps()
        waited = now - self._term_at
        if waited > GRACE + _KILL_PATIENCE:
            log(f"These processes outlive SIGKILL: {[each.pid for each in self.members()]}.")
        elif self.roots or steps:
            if waited >= 0:
                self._press([*procfs.trees(self.roots), *steps], bool(steps), waited)
            return
        on_gone = self._on_gone
        self._on_gone = self.on_excess = self.on_agent = None
        self.cpu_time += sum(self.step_times.values())
        self._supervisor.forget(self)
        on_gone()

    def sample(self, now: float) -> None:
        if now - self._sampled < (_SAMPLE_LIMITED if self.limit else _SAMPLE_OTHERS):
            return
        self._sampled = now
        members = self.members()
        size = sum(process.resident for process in members)
        if size > self.peak and len(members) > 1:
            size = sum(map(procfs.proportional_size, members))
        self.peak = max(self.peak, size)
        if 0 < self.limit < size and self.on_excess and not self._on_gone:
            self.on_excess()

    def _press(self, members: Sequence[Process], has_steps: bool, waited: float) -> None:
        if waited >= GRACE:
            for process in members:
                procfs.send(process.pid, signal.SIGKILL)
            return
        # A whole group at once misses no fork. But srun answers SIGTERM by killing its ranks
        # outright, so it is spared while they may be using their grace.
        sruns = {process.pid: process.group for process in members if process.name == b"srun"}
        groups = {process.group for process in members if -process.group not in self._warned}
        mixed = groups & {os.getpgrp(), *sruns.values()}
        targets = [-group for group in groups - mixed]
        targets += [each.pid for each in members if each.group in mixed and each.pid not in sruns]
        if waited >= GRACE - 1 or not (has_steps or self.is_ending_elsewhere):
            targets += sruns.keys() - self._warned
        for target in targets:
            procfs.send(target, signal.SIGTERM)
            procfs.send(target, signal.SIGCONT)
        self._warned.update(targets, (-group for group in mixed))

    def _steps(self) -> list[Process]:
        """The ranks that srun started here: Slurm's children, which the task prolog has marked."""
        folder = self._supervisor.steps
        if not folder or not os.access(f"{folder}/{self.mark}", os.F_OK):
            return []
        ours = {process.pid for process in procfs.trees(self.roots)}
        marked = (pid for pid, mark in procfs.all_marked() if mark == self.mark)
        found = {
            pid: process
            for pid in marked
            if pid not in ours and (process := procfs.describe(pid)) and not process.is_zombie
        }
        # Slurm collects their usage, so the last look is all that we get.
        totals: dict[int, float] = {}
        for process in found.values():
            top = process
            while top.parent in found:
                top = found[top.parent]
            totals[top.pid] = totals.get(top.pid, 0.0) + process.cpu_time
        self.step_times |= totals
        return list(found.values())


class Supervisor:
    """Owns every child of the worker, be it started or adopted."""

    def __init__(self, loop: EventLoop, marks: int, steps: str | None) -> None:
        """srun's task prolog leaves a file named after the mark in the folder `steps`."""
        self.spawner = Spawner()
        self.steps = steps
        self._marks = itertools.count((marks << procfs.MARK_BITS) + 1)
        self._families: dict[int, ProcessSet] = {}
        self._children: dict[int, tuple[ProcessSet | None, Callable[[int], object] | None]] = {}
        self._leaders: dict[int, int] = {}  # each mark's first process group
        self._next_sample = 0.0
        self._own_peak = 0
        self._list = None
        if procfs.LISTS_CHILDREN:
            self._list = os.open("/proc/thread-self/children", os.O_RDONLY)
        loop.on_signal(signal.SIGCHLD, self._reap)

    @property
    def is_busy(self) -> bool:
        return bool(self._families)

    def new_family(self) -> ProcessSet:
        family = ProcessSet(self, next(self._marks))
        self._families[family.mark] = family
        return family

    def forget(self, family: ProcessSet) -> None:
        del self._families[family.mark]
        self._leaders.pop(family.mark, None)
        if self.steps and os.access(sign := f"{self.steps}/{family.mark}", os.F_OK):
            os.unlink(sign)
            shutil.rmtree(f"{sign}.seats", ignore_errors=True)  # of `bin/srun`

    def spawn(
        self,
        family: ProcessSet,
        launch: Launch,
        job: int,
        cpus: Sequence[int],
        on_exit: Callable[[int], object],
    ) -> int:
        """`on_exit` gets the exit code, or the negative number of a signal."""
        pid = self.spawner.spawn(launch, job, family.mark, cpus)
        self._children[pid] = (family, on_exit)
        self._leaders.setdefault(family.mark, pid)
        family.roots.add(pid)
        return pid

    def family_of(self, pid: int) -> ProcessSet | None:
        """By its mark, or by its process group where the site's limits rule marks out."""
        if family := self._families.get(procfs.mark_of(pid)):
            return family
        if process := procfs.describe(pid):
            for mark, leader in self._leaders.items():
                if leader == process.group:
                    return self._families[mark]
        return None

    def tick(self, now: float) -> None:
        if self._list is not None:
            self._adopt()
        families = list(self._families.values())
        for family in families:
            family.advance(now)
        if now >= self._next_sample:
            began = time.monotonic()
            for family in families:
                family.sample(now)
            self._next_sample = now + (time.monotonic() - began) / _SAMPLING_SHARE

    def _reap(self) -> None:
        reaped = []
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            family, on_exit = self._children.pop(pid, (None, None))
            if family:
                family.roots.remove(pid)
                self._account(family, usage)
                reaped.append((family, on_exit, status))
        self._adopt()  # their orphans are ours by now
        now = time.monotonic()
        for family, on_exit, status in reaped:
            if on_exit:
                on_exit(os.waitstatus_to_exitcode(status))
            if not family.roots:
                family.advance(now)

    def _account(self, family: ProcessSet, usage: resource.struct_rusage) -> None:
        family.cpu_time += usage.ru_utime + usage.ru_stime
        # A child's figure starts at the worker's own, whose memory it used until its exec.
        if usage.ru_maxrss > self._own_peak:
            self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024
            if usage.ru_maxrss > self._own_peak:
                family.peak = max(family.peak, usage.ru_maxrss * 1024)

    def _adopt(self) -> None:
        if self._list is not None:
            listed = os.pread(self._list, 1 << 16, 0)
            if len(listed) < _ONE_PAGE and listed.count(b" ") == len(self._children):
                return
        for pid in procfs.children(os.getpid()):
            if pid not in self._children:
                family = self.family_of(pid)
                self._children[pid] = (family, None)
                if family:
                    family.roots.add(pid)
