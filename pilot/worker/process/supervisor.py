"""Starts, adopts and reaps the worker's children, and knows which run each belongs to."""

from __future__ import annotations  # or each task would evaluate those of inner functions

import contextlib
import itertools
import os
import resource
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pilot.protocol.messages import Run
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import Waits
from pilot.worker.process import procfs
from pilot.worker.process.memory_kills import MemoryKills, make_likelier_victim
from pilot.worker.process.process_set import ProcessSet
from pilot.worker.process.spawn import Spawner
from pilot.worker.wrappers.calling import MARK_BITS

_ONE_PAGE = 4000  # /proc answers a read with about a page at most
_MOST_UNCLAIMED = 4096
_BRIEF = 0.02  # seconds, in which a process cannot take much memory
# From Linux 4.0 on, orphans become the main thread's children, whichever thread started the task.
_MAIN_THREAD_ADOPTS = procfs.LISTS_CHILDREN and int(os.uname().release.partition(".")[0]) >= 4


class _Exit(NamedTuple):
    pid: int
    status: int
    usage: resource.struct_rusage | None  # None once it has been counted
    time: float


class Supervisor:
    """Owns every child of the worker, be it started or adopted."""

    def __init__(self, loop: EventLoop, mark_prefix: int, steps: str | None, mem: int) -> None:
        """srun's task prolog leaves a file named after the mark in the folder `steps`."""
        self.spawner = Spawner()
        self.waits = Waits.of(loop)
        self.steps = steps
        self.witness: int | None = None  # after SIGTERM; see `Variables.witness`
        self._marks = itertools.count((mark_prefix << MARK_BITS) + 1)
        self._process_sets: dict[int, ProcessSet] = {}
        self._children: dict[int, tuple[ProcessSet | None, Callable[[int], object] | None]] = {}
        self._first_groups: dict[int, int] = {}  # each mark's first process group
        self._unclaimed: dict[int, _Exit] = {}  # a process may end before its start is reported
        self._memory_kills = MemoryKills(mem)
        self._loop = loop
        self._brief_template: int | None = None  # whose latest process has ended within `_BRIEF`
        self._unscored: list[int] = []
        self._just_started: list[int] = []
        self._started_before: list[int] = []  # before the last tick
        self._looks: list[dict[int, list[int]]] | None = None  # see `sampling`
        self._own_peak = 0
        self._children_file = None
        if _MAIN_THREAD_ADOPTS:
            self._children_file = os.open("/proc/thread-self/children", os.O_RDONLY)
        loop.on_signal(signal.SIGCHLD, self._reap)

    @property
    def is_busy(self) -> bool:
        return bool(self._process_sets)

    @property
    def process_sets(self) -> list[ProcessSet]:
        return list(self._process_sets.values())

    def new_process_set(self, run: Run | None = None) -> ProcessSet:
        """Without a run, it is for a process of the worker's own."""
        processes = ProcessSet(self, next(self._marks), run)
        self._process_sets[processes.mark] = processes
        return processes

    def forget(self, processes: ProcessSet) -> None:
        del self._process_sets[processes.mark]
        self._first_groups.pop(processes.mark, None)
        if self.steps and os.access(mark_file := f"{self.steps}/{processes.mark}", os.F_OK):
            os.unlink(mark_file)
        if self.steps and os.access(seats := f"{self.steps}/{processes.mark}.seats", os.F_OK):
            shutil.rmtree(seats, ignore_errors=True)  # of the srun wrapper

    def spawn(
        self,
        run: int,
        processes: ProcessSet,
        start: Callable[[], int],
        then: Callable[[int | LaunchError], object],
        on_exit: Callable[[int], object],
        undo: Callable[[bool], object],
    ) -> None:
        """Runs `start` outside the loop, which calls `spawner.spawn` and returns the pid.

        `then` gets that or the error. Later, `on_exit` gets the exit code, or the negative number
        of a signal. If there is no process for `then`, `undo` runs once `start` has returned, and
        is told whether the wait had been dropped or given up before.
        """
        began, is_brief = time.monotonic(), processes.run.template == self._brief_template

        def work() -> tuple[int, int]:
            pid = start()
            if not is_brief:
                make_likelier_victim(pid, bool(processes.mem_limit))
            return pid, threading.get_native_id()

        def started(result: tuple[int, int] | LaunchError) -> None:
            if isinstance(result, LaunchError):
                if not wait.is_left:
                    undo(False)
                then(result)
            else:
                self._register(processes, *result, on_exit)
                if is_brief:
                    self._score_if_it_lasts(result[0])
                then(result[0])
                self._catch_up(result[0], began)

        def too_late(result: tuple[int, int] | Exception) -> None:
            undo(True)
            if not isinstance(result, Exception):
                self._register(processes, *result, lambda _: None)
                if not self._catch_up(result[0], began):
                    procfs.send(-result[0], signal.SIGKILL)

        wait = self.waits.work(run, work, started, too_late)

    def process_set_of(self, pid: int) -> ProcessSet | None:
        """The set that a process is in: by its mark, or by its group if a hard limit bars marks."""
        if processes := self._process_sets.get(procfs.mark_of(pid)):
            return processes
        if process := procfs.describe(pid):
            for mark, group in self._first_groups.items():
                if group == process.group:
                    return self._process_sets[mark]
        return None

    def marked(self, mark: int) -> list[int]:
        """The processes on this host that bear the mark. Slow."""
        looks = [] if self._looks is None else self._looks
        if not looks:
            looks.append({})
            for pid, found in procfs.all_marked():
                looks[0].setdefault(found, []).append(pid)
        return looks[0].get(mark, [])

    @contextlib.contextmanager
    def sampling(self, now: float) -> Iterator[None]:
        """Meanwhile, `marked` reads all processes once, and not once for each run."""
        # First, since it goes by the processes that have gone since their last sample.
        self._memory_kills.look(self.process_sets, {}, now)
        self._looks = []
        try:
            yield
        finally:
            self._looks = None

    def tick(self, now: float) -> None:
        if self._children_file is not None:
            self._adopt()
        self._score_early_children()
        process_sets = self.process_sets
        self.spawner.limits.take_from_hung_thread()
        for processes in process_sets:
            if processes.starting and processes.is_ending:
                self._kill_unloaded(processes)
            processes.advance(now)
        if self._memory_kills.is_due(now):
            self._memory_kills.look(process_sets, {}, now)

    def _register(
        self, processes: ProcessSet, pid: int, thread: int, on_exit: Callable[[int], object]
    ) -> None:
        processes.has_started(thread)
        self._just_started.append(pid)
        self._children[pid] = (processes, on_exit)
        if processes.mark in self._process_sets:
            self._first_groups.setdefault(processes.mark, pid)
        processes.roots.add(pid)

    def _catch_up(self, pid: int, began: float) -> bool:
        """Reports the end of a process that was reaped before it was registered, if it was."""
        early = self._unclaimed.pop(pid, None)
        if early and early.time >= began:
            self._settle([early])
            return True
        return False

    def _kill_unloaded(self, processes: ProcessSet) -> None:
        for thread in tuple(processes.starting):
            if pid := self.spawner.limits.unloaded_child(thread, processes.mark):
                procfs.send(pid, signal.SIGKILL)
                processes.has_started(thread)  # it may stay stuck, but will never run

    def _score_early_children(self) -> None:
        """A child that was forked before its parent got its score has not inherited it.

        This waits for one more tick, by which short commands are gone.
        """
        started = self._started_before
        self._started_before, self._just_started = self._just_started, []
        self._score_trees(started)

    def _score_if_it_lasts(self, pid: int) -> None:
        """For very short commands, where scoring each would take a tenth of the time."""
        if not self._unscored:
            self._loop.after(_BRIEF, self._score_unscored)
        self._unscored.append(pid)

    def _score_unscored(self) -> None:
        started, self._unscored = self._unscored, []
        self._score_trees(started, with_roots=True)

    def _score_trees(self, roots: list[int], with_roots: bool = False) -> None:
        for root in roots:
            if processes := self._children.get(root, (None, None))[0]:
                for each in procfs.trees([root]):
                    if with_roots or each.pid != root:
                        make_likelier_victim(each.pid, bool(processes.mem_limit))

    def _reap(self) -> None:
        exits = []
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            exits.append(_Exit(pid, status, usage, time.monotonic()))
        self._settle(exits)

    def _settle(self, exits: list[_Exit]) -> None:
        reaped = []
        for pid, status, usage, when in exits:
            processes, on_exit = self._children.pop(pid, (None, None))
            if on_exit is None:
                if len(self._unclaimed) >= _MOST_UNCLAIMED:
                    del self._unclaimed[next(iter(self._unclaimed))]
                self._unclaimed.pop(pid, None)
                self._unclaimed[pid] = _Exit(pid, status, None if processes else usage, when)
            if processes:
                if usage:
                    self._account(processes, usage)
                reaped.append((processes, pid, on_exit, os.waitstatus_to_exitcode(status)))
        self._adopt()  # their orphans are ours by now
        now = time.monotonic()
        if ends := {each: code for each, _, _, code in reaped if code or each.peak}:
            self._memory_kills.look(self.process_sets, ends, now)
        for processes, pid, on_exit, code in reaped:
            processes.roots.remove(pid)
            if on_exit:
                is_brief = processes.since and now - processes.since < _BRIEF
                self._brief_template = processes.run.template if is_brief else None
                on_exit(code)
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
            if not listed:
                return
        is_whole = self._children_file is not None and len(listed) < _ONE_PAGE
        for pid in map(int, listed.split()) if is_whole else procfs.children(os.getpid()):
            if pid not in self._children:
                processes = self.process_set_of(pid)
                self._children[pid] = (processes, None)
                if processes:
                    processes.roots.add(pid)
