"""All that one run has started on this node: measures it, and ends it."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pilot.model.job import GRACE
from pilot.model.units import format_size
from pilot.protocol.messages import MEMORY, Run
from pilot.worker.io.log import log
from pilot.worker.process import procfs
from pilot.worker.process.memory_size import MemorySize
from pilot.worker.process.procfs import Process
from pilot.worker.wrappers.calling import STEP_PROCESS

_SETTLE = 0.2  # for what the command left behind to finish by itself, such as a `tee`
_KILL_PATIENCE = 60.0
_WITNESS_PATIENCE = 2.0
_SAMPLE_LIMITED, _SAMPLE_OTHERS = 0.2, 1.0
_SAMPLES_AHEAD = 20
_NO_RUN = Run(0, 0, 0, 0, 0, 0, "", (), None, None, None, 0, ())


class Owner(Protocol):
    steps: str | None
    witness: int | None

    def forget(self, processes: "ProcessSet") -> None: ...

    def marked(self, mark: int) -> list[int]: ...


class ProcessSet:
    """All the processes of one run on this node. They bear the same mark; see `procfs`."""

    __slots__ = (
        *("_on_gone", "_sampled", "_sizes", "_supervisor", "_term_at", "_terminated", "cpu_time"),
        *("cpus", "grace", "is_ending_elsewhere", "mark", "mem_limit", "on_request", "on_trouble"),
        *("peak", "roots", "starting", "step_times", "_cpu_before", "_cpu_so_far", "_memory"),
        *("gpu_parts", "is_near_limit", "run", "since", "size"),
    )

    def __init__(self, supervisor: Owner, mark: int, run: Run | None) -> None:
        self._supervisor = supervisor
        self.mark = mark
        self.run = run or _NO_RUN  # the present one, or the last
        self.roots: set[int] = set()  # those that are the worker's own children
        self.starting: list[int] = []  # the threads that are starting one, or have just done so
        self.cpu_time = 0.0
        self.step_times: dict[int, float] = {}  # CPU time of srun's ranks, by pid
        self.size = self.peak = 0
        self.gpu_parts = 0  # as requested
        self.mem_limit = 0
        self.is_near_limit = False  # it has half of it, or is growing towards it
        self.is_ending_elsewhere = False  # other nodes still have processes of the run
        self.cpus = 1
        self.grace = GRACE
        self.on_trouble: Callable[[str, str | None], object] | None = None  # a reason, a message
        self.on_request: Callable[[Any], object] | None = None  # from the agent or a wrapper
        self._sizes: dict[int, int] = {}  # of each process, at the last sample
        self._memory: MemorySize | None = None
        self._cpu_so_far = self._cpu_before = 0.0  # at the last sample; of earlier runs
        self._sampled = time.monotonic()
        self.since = self._sampled if run else None  # None while it serves no run
        self._on_gone: Callable[[], object] | None = None
        self._term_at = 0.0
        self._terminated: set[int] = set()  # already sent SIGTERM; a group is negative

    @property
    def is_ending(self) -> bool:
        return self._on_gone is not None

    def end(self, on_gone: Callable[[], object], gently: bool = False) -> None:
        """Sends SIGTERM, then SIGKILL after `grace`. `gently` first waits for a moment.

        `on_gone` runs when no process is left, which may be at once.
        """
        now = time.monotonic()
        self._on_gone = on_gone
        self._term_at = now + _SETTLE if gently else now
        self.advance(now)

    def has_started(self, thread: int) -> None:
        """The end need no longer wait for what this thread was starting."""
        with contextlib.suppress(ValueError):
            self.starting.remove(thread)

    def scan(self) -> list[Process]:
        return [*procfs.trees(self.roots), *self._steps()]

    def advance(self, now: float) -> None:
        """After `end`: sends the signals that are due, or runs `on_gone` if nothing is left."""
        if self._on_gone is None:
            return
        steps = self._steps()
        waited = now - self._term_at
        if waited > self.grace + _KILL_PATIENCE:
            log(f"These processes outlive SIGKILL: {[each.pid for each in self.scan()]}.")
        elif self.roots or steps or self.starting:
            if waited >= 0:
                self._send_signals([*procfs.trees(self.roots), *steps], bool(steps), waited)
            return
        on_gone = self._on_gone
        self._on_gone = self.on_trouble = self.on_request = None
        self.cpu_time += sum(self.step_times.values())
        self._supervisor.forget(self)
        on_gone()

    def serve(self, run: Run) -> None:
        """For a warm process: this is its next run."""
        self.run, self.since, self.peak = run, time.monotonic(), 0

    def rest(self, cpu_time: float) -> None:
        """For a warm process: its run has ended, and has reported so much CPU time."""
        if self.since and self._sampled - self.since >= _SAMPLE_OTHERS:
            self._memory = None  # or its guesses would pass for the next run's peak
        self.since, self._cpu_before = None, max(self._cpu_before + cpu_time, self._cpu_so_far)

    @property
    def cpu_time_of_run(self) -> float:
        """That of the present run, as of the last sample."""
        return max(self._cpu_so_far - self._cpu_before, 0.0)

    def is_due(self, now: float) -> bool:
        return now - self._sampled >= (_SAMPLE_LIMITED if self.mem_limit else _SAMPLE_OTHERS)

    def sample(self, now: float, load: float) -> None:
        """Measures, and checks the memory against the limit."""
        before, self._sampled = self.size, now
        size = self.measure(load)
        self.is_near_limit = 0 < self.mem_limit < 2 * size + _SAMPLES_AHEAD * (size - before)
        if size > self.mem_limit > 0:
            self.report(
                MEMORY,
                f"It used {format_size(self.peak)} of memory on {os.uname().nodename}; "
                f"--mem allows {format_size(self.mem_limit)}.",
            )

    def measure(self, load: float | None = None) -> int:
        """The memory in use. `load` is as in `MemorySize.of`."""
        own = procfs.trees(self.roots)
        found = [*own, *self._steps()]
        live = sum(process.cpu_time for process in own) + sum(self.step_times.values())
        self._cpu_so_far = self.cpu_time + live
        self._sizes = {process.pid: process.rss for process in found}
        self._memory = self._memory or MemorySize()
        self.size = self._memory.of(found, self.mem_limit, load)
        self.peak = max(self.peak, self.size)
        return self.size

    def largest_gone(self) -> int:
        """The size of the largest process that has ended since the last measurement."""
        found = ((procfs.describe(pid), size) for pid, size in self._sizes.items())
        return max((size for now, size in found if not now or now.is_zombie), default=0)

    def report(self, reason: str, message: str) -> None:
        if self.on_trouble and not self._on_gone:
            self.on_trouble(reason, message)

    def signal_all(self, number: int) -> None:
        """Leaves out srun, which would pass the signal on to its ranks a second time."""
        for process in self.scan():
            if process.name not in (b"srun", STEP_PROCESS):
                procfs.send(process.pid, number)

    def signal_steps(self, number: int) -> None:
        own = {each.pid for each in procfs.trees(self.roots) if each.name == STEP_PROCESS}
        for process in (*self._steps(), *procfs.trees(own)):
            if process.pid not in own:
                procfs.send(process.pid, number)

    def _send_signals(self, found: Sequence[Process], has_steps: bool, waited: float) -> None:
        if waited >= self.grace:
            for process in found:
                procfs.send(process.pid, signal.SIGKILL)
            return
        if self._is_session_signalled(waited):
            # A second SIGTERM would end what they have started in order to save their work.
            ours = {each.group for each in found if procfs.is_in_our_session(each.pid)}
            found = [each for each in found if each.group not in ours]
        # Signal whole groups, so that no process escapes by forking. But srun answers SIGTERM
        # by killing its ranks outright, so it is spared while they may be using their grace.
        sruns = {process.pid: process.group for process in found if process.name == b"srun"}
        groups = {process.group for process in found if -process.group not in self._terminated}
        mixed = groups & {os.getpgrp(), *sruns.values()}
        targets = [-group for group in groups - mixed]
        targets += [each.pid for each in found if each.group in mixed and each.pid not in sruns]
        has_steps = has_steps or any(each.name == STEP_PROCESS for each in found)
        if waited >= self.grace - 1 or not (has_steps or self.is_ending_elsewhere):
            targets += sruns.keys() - self._terminated
        for target in targets:
            procfs.send(target, signal.SIGTERM)
            procfs.send(target, signal.SIGCONT)
        self._terminated.update(targets, (-group for group in mixed))

    def _is_session_signalled(self, waited: float) -> bool:
        """True if the batch system has sent SIGTERM to all in our session, or may be at it."""
        if (pid := self._supervisor.witness) is None:
            return False
        witness = procfs.describe(pid)
        return not witness or witness.is_zombie or waited < min(_WITNESS_PATIENCE, self.grace / 2)

    def _steps(self) -> list[Process]:
        """The ranks that srun started here: Slurm's children, which the task prolog has marked."""
        folder = self._supervisor.steps
        if not folder or not os.access(f"{folder}/{self.mark}", os.F_OK):
            return []
        ours = {process.pid for process in procfs.trees(self.roots)}
        ours.add(os.getpid())  # the worker bears the mark while it starts a process
        found = {
            pid: process
            for pid in self._supervisor.marked(self.mark)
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
