"""Gives each function call a process, and decides which stay warm.

`sharing.py` says which calls may use the same process. An idle process is ended after a minute, or
sooner if another run needs its GPU or its memory, or if its executor has asked for fresh ones.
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
from pilot.worker.calls.sharing import Startup
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.first_node import EndCause
from pilot.worker.task.services import Services

_IDLE_SECONDS = 60.0
_SPARE_PROCESSES = 4  # beyond one per CPU, for programs that alternate between executors


class CallProcesses:
    def __init__(self, services: Services, report: Callable[[m.Ended], None]) -> None:
        self._services = services
        self._report = report
        self._runner = RunnerFile(services.environments.node.scratch)
        self._in_batch_job = services.environments.node.system is not None
        self._busy: dict[int, WarmProcess | OwnProcess] = {}  # by run
        self._startups: dict[int, Startup] = {}  # likewise
        self._idle: dict[Startup, list[WarmProcess]] = {}
        self._most = len(os.sched_getaffinity(0)) + _SPARE_PROCESSES

    def start(self, run: m.Run, template: Template) -> None:
        startup = Startup.of(run, template, self._in_batch_job)
        try:
            process = self._take_idle(startup) or self._launch(run, template, startup)
        except OSError as error:
            cause = EndCause(m.LAUNCH).with_error(LaunchError("make a socket", error))
            self._report(cause.ended(run.id, 0.0, 0))
        else:
            self._busy[run.id], self._startups[run.id] = process, startup
            process.begin(run, template)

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

    def _take_idle(self, startup: Startup) -> WarmProcess | None:
        idle = self._idle.get(startup)
        while idle:
            if (process := idle.pop()).is_usable:
                return process
        return None

    def _launch(self, run: m.Run, template: Template, startup: Startup) -> WarmProcess | OwnProcess:
        replaced = [p for old in self._idle if old.is_replaced_by(startup) for p in self._idle[old]]
        self._end_idle(replaced.__contains__)
        if template.request.mem or (run.gpus and not self._fits_on_gpu(run, template.request)):
            self.make_room(run, template)
        idle = sorted(self._idle_processes(), key=lambda process: process.idle_since)
        surplus = idle[: max(len(idle) + len(self._busy) + 1 - self._most, 0)]
        self._end_idle(surplus.__contains__)
        assert template.interpreter
        # The call itself goes through the runner's socket.
        run, command = run._replace(entry=None), partial(self._runner.command, template.interpreter)
        if run.nodes or template.tmpdir or template.interpreter.each_rank:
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
        startup = self._startups.pop(ended.run)
        if type(process) is WarmProcess and process.is_usable:
            process.idle_since = time.monotonic()
            self._idle.setdefault(startup, []).append(process)
        self._report(ended)

    def _forget(self, process: WarmProcess) -> None:
        self._end_idle(lambda other: other is process)

    def _idle_processes(self) -> list[WarmProcess]:
        return [process for idle in self._idle.values() for process in idle]

    def _end_idle(self, is_unwanted: Callable[[WarmProcess], bool]) -> None:
        unwanted = list(filter(is_unwanted, self._idle_processes()))
        kept = ((key, [p for p in idle if p not in unwanted]) for key, idle in self._idle.items())
        self._idle = {key: idle for key, idle in kept if idle}
        for process in unwanted:
            process.end()


def _compete(process: WarmProcess, run: m.Run, template: Template) -> bool:
    same_gpu = not set(process.first_run.gpus).isdisjoint(run.gpus)
    return same_gpu or bool(process.request.mem and template.request.mem)
