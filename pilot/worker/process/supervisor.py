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
_SAMPLING_LOAD = 0.02  # of one CPU, at most
_ONE_PAGE = 4000  # /proc answers a read with about a page at most


class ProcessSet:
    """All the processes of one run on this node. They bear the same mark; see `procfs`."""

    __slots__ = (
        *(
            "_on_gone",
            "_sampled",
            "_supervisor",
            "_term_at",
            "_terminated",
            "cpu_time",
            "mem_limit",
        ),
        *(
            "is_ending_elsewhere",
            "mark",
            "on_launch_request",
            "on_memory_exceeded",
            "peak",
            "roots",
            "step_times",
        ),
    )

    def __init__(self, supervisor: "Supervisor", mark: int) -> None:
        self._supervisor = supervisor
        self.mark = mark
        self.roots: set[int] = set()  # those that are the worker's own children
        self.cpu_time = 0.0
        self.step_times: dict[int, float] = {}  # CPU time of srun's ranks, by pid
        self.peak = 0
        self.mem_limit = 0
        self.is_ending_elsewhere = False  # other nodes still have processes of the run
        self.on_memory_exceeded: Callable[[], object] | None = None
        self.on_launch_request: Callable[[Any], object] | None = None
        self._sampled = time.monotonic()
        self._on_gone: Callable[[], object] | None = None
        self._term_at = 0.0
        self._terminated: set[int] = set()  # already sent SIGTERM; a group is negative

    def end(self, on_gone: Callable[[], object], gently: bool = False) -> None:
        """Sends SIGTERM, then SIGKILL after `GRACE`. `gently` first waits for a moment.

        `on_gone` runs when no process is left, which may be at once.
        """
        now = time.monotonic()
        self._on_gone = on_gone
        self._term_at = now + _SETTLE if gently else now
        self.advance(now)

    def scan(self) -> list[Process]:
        return [*procfs.trees(self.roots), *self._steps()]

    def advance(self, now: float) -> None:
        """After `end`: sends the signals that are due, or runs `on_gone` if nothing is left."""
        if self._on_gone is None:
            return
        steps = self._steps()
        waited = now - self._term_at
        if waited > GRACE + _KILL_PATIENCE:
            log(f"These processes outlive SIGKILL: {[each.pid for each in self.scan()]}.")
        elif self.roots or steps:
            if waited >= 0:
                self._send_signals([*procfs.trees(self.roots), *steps], bool(steps), waited)
            return
        on_gone = self._on_gone
        self._on_gone = self.on_memory_exceeded = self.on_launch_request = None
        self.cpu_time += sum(self.step_times.values())
        self._supervisor.forget(self)
        on_gone()

    def sample(self, now: float) -> None:
        """Measures the memory in use, if that is due, and checks it against the limit."""
        if now - self._sampled < (_SAMPLE_LIMITED if self.mem_limit else _SAMPLE_OTHERS):
            return
        self._sampled = now
        found = self.scan()
        size = sum(process.rss for process in found)
        if size > self.peak and len(found) > 1:
            size = sum(map(procfs.proportional_size, found))
        self.peak = max(self.peak, size)
        if 0 < self.mem_limit < size and self.on_memory_exceeded and not self._on_gone:
            self.on_memory_exceeded()

    def _send_signals(self, found: Sequence[Process], has_steps: bool, waited: float) -> None:
        if waited >= GRACE:
            for process in found:
                procfs.send(process.pid, signal.SIGKILL)
            return
        # Signal whole groups, so that no process escapes by forking. But srun answers SIGTERM
        # by killing its ranks outright, so it is spared while they may be using their grace.
        sruns = {process.pid: process.group for process in found if process.name == b"srun"}
        groups = {process.group for process in found if -process.group not in self._terminated}
        mixed = groups & {os.getpgrp(), *sruns.values()}
        targets = [-group for group in groups - mixed]
        targets += [each.pid for each in found if each.group in mixed and each.pid not in sruns]
        if waited >= GRACE - 1 or not (has_steps or self.is_ending_elsewhere):
            targets += sruns.keys() - self._terminated
        for target in targets:
            procfs.send(target, signal.SIGTERM)
            procfs.send(target, signal.SIGCONT)
        self._terminated.update(targets, (-group for group in mixed))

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
        # Slurm reaps them, so their CPU time is known only as of the last scan.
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

    def __init__(self, loop: EventLoop, mark_prefix: int, steps: str | None) -> None:
        """srun's task prolog leaves a file named after the mark in the folder `steps`."""
        self.spawner = Spawner()
        self.steps = steps
        self._marks = itertools.count((mark_prefix << procfs.MARK_BITS) + 1)
        self._process_sets: dict[int, ProcessSet] = {}
        self._children: dict[int, tuple[ProcessSet | None, Callable[[int], object] | None]] = {}
        self._first_groups: dict[int, int] = {}  # each mark's first process group
        self._next_sample = 0.0
        self._own_peak = 0
        self._children_file = None
        if procfs.LISTS_CHILDREN:
            self._children_file = os.open("/proc/thread-self/children", os.O_RDONLY)
        loop.on_signal(signal.SIGCHLD, self._reap)

    @property
    def is_busy(self) -> bool:
        return bool(self._process_sets)

    def new_process_set(self) -> ProcessSet:
        processes = ProcessSet(self, next(self._marks))
        self._process_sets[processes.mark] = processes
        return processes

    def forget(self, processes: ProcessSet) -> None:
        del self._process_sets[processes.mark]
        self._first_groups.pop(processes.mark, None)
        if self.steps and os.access(mark_file := f"{self.steps}/{processes.mark}", os.F_OK):
            os.unlink(mark_file)
            shutil.rmtree(f"{mark_file}.seats", ignore_errors=True)  # of `bin/srun`

    def spawn(
        self,
        processes: ProcessSet,
        launch: Launch,
        job: int,
        cpus: Sequence[int],
        on_exit: Callable[[int], object],
    ) -> int:
        """Starts a process. `on_exit` gets its exit code, or the negative number of a signal."""
        pid = self.spawner.spawn(launch, job, processes.mark, cpus)
        self._children[pid] = (processes, on_exit)
        self._first_groups.setdefault(processes.mark, pid)
        processes.roots.add(pid)
        return pid

    def process_set_of(self, pid: int) -> ProcessSet | None:
        """The set that a process is in: by its mark, or by its group if a hard limit bars marks."""
        if processes := self._process_sets.get(procfs.mark_of(pid)):
            return processes
        if process := procfs.describe(pid):
            for mark, group in self._first_groups.items():
                if group == process.group:
                    return self._process_sets[mark]
        return None

    def tick(self, now: float) -> None:
        if self._children_file is not None:
            self._adopt()
        process_sets = list(self._process_sets.values())
        for processes in process_sets:
            processes.advance(now)
        if now >= self._next_sample:
            began = time.monotonic()
            for processes in process_sets:
                processes.sample(now)
            self._next_sample = now + (time.monotonic() - began) / _SAMPLING_LOAD

    def _reap(self) -> None:
        reaped = []
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            processes, on_exit = self._children.pop(pid, (None, None))
            if processes:
                processes.roots.remove(pid)
                self._account(processes, usage)
                reaped.append((processes, on_exit, status))
        self._adopt()  # their orphans are ours by now
        now = time.monotonic()
        for processes, on_exit, status in reaped:
            if on_exit:
                on_exit(os.waitstatus_to_exitcode(status))
            if not processes.roots:
                processes.advance(now)

    def _account(self, processes: ProcessSet, usage: resource.struct_rusage) -> None:
        processes.cpu_time += usage.ru_utime + usage.ru_stime
        # Until its exec a child uses the worker's memory, so only a higher peak is the child's own.
        if usage.ru_maxrss > self._own_peak:
            self._own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024
            if usage.ru_maxrss > self._own_peak:
                processes.peak = max(processes.peak, usage.ru_maxrss * 1024)

    def _adopt(self) -> None:
        """Adds orphans that have become the worker's children to their runs' sets."""
        if self._children_file is not None:
            listed = os.pread(self._children_file, 1 << 16, 0)
            if len(listed) < _ONE_PAGE and listed.count(b" ") == len(self._children):
                return
        for pid in procfs.children(os.getpid()):
            if pid not in self._children:
                processes = self.process_set_of(pid)
                self._children[pid] = (processes, None)
                if processes:
                    processes.roots.add(pid)
