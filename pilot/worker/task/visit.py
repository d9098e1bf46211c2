"""One command of `pq exec`, with all that it starts.

Its processes are a set of their own. So they can end with a call whose process stays warm, and
neither their exit codes nor their memory count as the task's.
"""

import errno
import os
import signal
from collections.abc import Sequence
from functools import partial

from pilot.protocol import interactive as talk
from pilot.protocol.rpc import Place
from pilot.worker.environment.hostfiles import alias
from pilot.worker.environment.variables import encoded
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch
from pilot.worker.process.attached import AttachedProcess
from pilot.worker.process.ptrace import ptrace_note
from pilot.worker.process.spawn import Environment, NoSuchProgram
from pilot.worker.task.agent_server import AgentRequest
from pilot.worker.task.attachment import Attachment
from pilot.worker.task.children import ChildLaunch, start_attached
from pilot.worker.task.remote_nodes import refuse_host
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

_SETTLE = 0.2  # for output that is on its way, or a command such as `kill` that has ended the task
_GRACE = 1.0  # from SIGTERM to SIGKILL. It is short, since the task's end waits for it
_HANG_UP_GRACE = 3.0
_LOOK_INTERVAL = 0.05
_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell


class Visit:
    def __init__(self, services: Services, resources: RunResources, attachment: Attachment) -> None:
        self._services, self._resources, self._attachment = services, resources, attachment
        processes = self._processes = services.supervisor.new_process_set()
        processes.cpus, processes.grace = 0, _GRACE
        processes.mem_limit = resources.processes.mem_limit
        processes.on_trouble, processes.on_request = self._troubled, self._requested
        attachment.on_hang_up = self._hang_up
        self._run = 0
        self._waiter = -processes.mark  # its waits do not stall the run
        self._process: AttachedProcess | None = None  # once it has started
        self._is_stopping = False

    def start(self, run: int, place: Place, asked: talk.Open) -> None:
        self._run = run
        self._services.visits.add(run, self)
        variables = self._resources.variables_on(asked.terminal)
        # A warm process has those of its first call.
        ids = {"PQ_JOB_ID": place.job, "PQ_TASK_ID": place.task, "PQ_ATTEMPT": place.attempt}
        variables |= encoded({name: str(number) for name, number in ids.items()})

        def spawn(process: AttachedProcess) -> int:
            argv = asked.command or [_shell(asked.shell, variables)]
            return self._resources.spawn_attached(process, variables, argv, self._processes)

        try:
            process = self._attachment.new_process(asked.terminal)
        except LaunchError as error:
            self._started(asked.command, error)
            return
        launch = ChildLaunch(self._waiter, self._processes, lambda _: spawn(process), lambda: None)
        started = partial(self._started, asked.command)
        start_attached(self._services, launch, process, self._exited, started)

    def end(self) -> None:
        """The task is ending."""
        if self._process and not self._attachment.has_ended:
            self._services.loop.after(_SETTLE, self._stop)
        else:
            self._stop()

    def _started(self, command: Sequence[str], process: AttachedProcess | LaunchError) -> None:
        if isinstance(process, LaunchError):
            is_missing = isinstance(process, NoSuchProgram) or process.errno == errno.ENOENT
            self._attachment.end(_NOT_FOUND if is_missing else _CANNOT_RUN, str(process))
            self._stop()
            return
        self._process, self._attachment.on_signal = process, process.signal
        self._attachment.started(process, ptrace_note(command) if os.geteuid() else None)
        if self._attachment.has_ended:
            self._hang_up()

    def _exited(self, status: int) -> None:
        assert self._process
        code = status if status >= 0 else 128 - status
        if self._process.has_terminal or not self._processes.roots:
            self._report(code)
        elif status < 0:  # what a killed command has left is not waited for
            self._services.loop.after(_SETTLE, partial(self._report, code))
        else:
            self._attachment.on_signal = lambda number: self._report(128 + number)
            self._report_after_output(code)

    def _report_after_output(self, code: int) -> None:
        """What it has left running, such as a `tee`, may have yet to write."""
        assert self._process
        if self._process.is_closed or not self._processes.roots:
            self._report(code)
        else:
            self._services.loop.after(_LOOK_INTERVAL, partial(self._report_after_output, code))

    def _report(self, code: int) -> None:
        assert self._process
        self._process.close()
        self._attachment.end(code)
        if not self._processes.roots:  # what it left in the background may stay until the end
            self._stop()

    def _requested(self, request: AgentRequest) -> None:
        """It counts as the task's, except that a wrong host does not fail the task."""
        tasks = self._resources.processes
        hosts = [node.host for node in tasks.run.nodes] or [self._services.name]
        others = {
            name for n, host in enumerate(hosts) if n for name in (alias(n), host.partition(".")[0])
        }
        if request.host and others.isdisjoint((request.host, request.host.partition(".")[0])):
            refuse_host(request, hosts)
        elif tasks.on_request:
            tasks.on_request(request)
        else:
            request.answer(1, "this process belongs to no running task.")

    def _troubled(self, _reason: str, message: str | None) -> None:
        self._stop(f"The command was ended, and the task left alone. {message or ''}".rstrip())

    def _hang_up(self) -> None:
        if process := self._process:
            process.hang_up()
            self._services.loop.after(_HANG_UP_GRACE, partial(process.signal, signal.SIGKILL))

    def _stop(self, message: str | None = None) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        self._services.supervisor.waits.drop(self._waiter)
        if self._process:
            self._process.hang_up()
        self._attachment.end(None, message)
        self._processes.end(partial(self._services.visits.remove, self._run, self))


def _shell(users: str, variables: Environment) -> str:
    for path in (users, os.fsdecode(variables.get(b"SHELL", b"")), "/bin/bash"):
        if path.startswith("/") and os.path.basename(path) not in ("nologin", "false"):
            touch(path)
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return path
    return "/bin/sh"
