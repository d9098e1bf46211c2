"""Gives each function call a process, and decides which stay warm.

A process serves one job, and so one interpreter and environment, on one set of GPUs. Two jobs never
share one, since a module that it has imported may have been edited between them. An idle process
is ended after a minute, or sooner if another run needs its GPU or its memory.
"""

import os
import time
from collections.abc import Callable
from functools import partial

from pilot.model.job import Template
from pilot.model.matching import Request
from pilot.model.units import PARTS
from pilot.protocol import messages as m
from pilot.worker.calls.processes import OwnProcess, WarmProcess
from pilot.worker.calls.runner_file import RunnerFile
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.first_node import EndCause
from pilot.worker.task.services import Services

_IDLE_SECONDS = 60.0
_SPARE_PROCESSES = 4  # beyond one per CPU, for programs that alternate between executors

_Key = tuple[int, int, tuple[str, ...], str | None, Request]


def _key(run: m.Run, request: Request) -> _Key:
    """A process keeps the variables and the memory limit of the request that it started with."""
    return run.job, run.cpus, run.gpus, run.alloc, request


class CallProcesses:
    def __init__(self, services: Services, report: Callable[[m.Ended], None]) -> None:
        self._services = services
        self._report = report
        self._runner = RunnerFile(services.environments.node.scratch)
        self._busy: dict[int, WarmProcess | OwnProcess] = {}  # by run
        self._idle: dict[_Key, list[WarmProcess]] = {}
        self._most = len(os.sched_getaffinity(0)) + _SPARE_PROCESSES

    def start(self, run: m.Run, template: Template) -> None:
        try:
            process = self._take_idle(run, template) or self._launch(run, template)
        except OSError as error:
            cause = EndCause(m.LAUNCH).with_error(LaunchError("make a socket", error))
            self._report(cause.ended(run.id, 0.0, 0))
        else:
            self._busy[run.id] = process
            process.begin(run)

    def end(self, run: int) -> None:
        if process := self._busy.get(run):
            process.end()

    def signal(self, run: int, number: int) -> None:
        if process := self._busy.get(run):
            process.signal(number)

    def first_run_of(self, run: int) -> int | None:
        """The run with which this call's process began. None if the call is not running."""
        if (process := self._busy.get(run)) is None:
            return None
        return process.first_run.id if isinstance(process, WarmProcess) else run

    def tick(self, now: float) -> None:
        if self._idle:
            self._end_idle(lambda process: now - process.idle_since > _IDLE_SECONDS)

    def make_room(self, run: m.Run, template: Template) -> None:
        """Ends idle processes that hold GPUs or memory which the server has given to `run`."""
        if self._idle and (run.gpus or template.request.mem):
            self._end_idle(lambda process: _compete(process, run, template))

    def close(self) -> None:
        self._end_idle(lambda _: True)
        for process in list(self._busy.values()):
            process.end()

    def _take_idle(self, run: m.Run, template: Template) -> WarmProcess | None:
        idle = self._idle.get(_key(run, template.request))
        while idle:
            if (process := idle.pop()).is_usable:
                return process
        return None

    def _launch(self, run: m.Run, template: Template) -> WarmProcess | OwnProcess:
        if template.request.mem or (run.gpus and not self._fits_on_gpu(run, template.request)):
            self.make_room(run, template)
        idle = sorted(self._idle_processes(), key=lambda process: process.idle_since)
        surplus = idle[: max(len(idle) + len(self._busy) + 1 - self._most, 0)]
        self._end_idle(surplus.__contains__)
        assert template.interpreter
        # The call itself goes through the runner's socket.
        run, command = run._replace(entry=None), partial(self._runner.command, template.interpreter)
        if run.nodes or template.tmpdir:
            return OwnProcess(self._services, run, template, command, self._ended)
        return WarmProcess(self._services, run, template, command, self._ended, self._forget)

    def _fits_on_gpu(self, run: m.Run, request: Request) -> bool:
        """Idle processes may stay on a GPU while their shares fit in it beside all the others."""
        everyone = self._services.supervisor.process_sets
        held = (p.gpu_parts or PARTS for p in everyone if not set(p.run.gpus).isdisjoint(run.gpus))
        return sum(held) + (request.gpus or PARTS) <= PARTS

    def _ended(self, ended: m.Ended) -> None:
        process, visits = self._busy.pop(ended.run), self._services.visits
        if visits.by_run and isinstance(process, WarmProcess):  # the next call must not meet them
            visits.end(process.first_run.id)
            visits.when_gone(process.first_run.id, partial(self._put_aside, process, ended))
        else:
            self._put_aside(process, ended)

    def _put_aside(self, process: WarmProcess | OwnProcess, ended: m.Ended) -> None:
        if type(process) is WarmProcess and process.is_usable:
            process.idle_since = time.monotonic()
            self._idle.setdefault(_key(process.first_run, process.request), []).append(process)
        self._report(ended)

    def _forget(self, process: WarmProcess) -> None:
        self._end_idle(lambda other: other is process)

    def _idle_processes(self) -> list[WarmProcess]:
        return [process for idle in self._idle.values() for process in idle]

    def _end_idle(self, is_unwanted: Callable[[WarmProcess], bool]) -> None:
        unwanted = list(filter(is_unwanted, self._idle_processes()))
        for process in unwanted:
            self._idle[_key(process.first_run, process.request)].remove(process)
        self._idle = {key: idle for key, idle in self._idle.items() if idle}
        for process in unwanted:
            process.end()


def _compete(process: WarmProcess, run: m.Run, template: Template) -> bool:
    same_gpu = not set(process.first_run.gpus).isdisjoint(run.gpus)
    return same_gpu or bool(process.request.mem and template.request.mem)
