"""One run of a command on its first or only node, from its start until nothing of it is left."""

from collections.abc import Callable
from typing import NamedTuple

from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.interfaces import Child, LaunchRequest, Resources, RunHost
from pilot.worker.task.output import Output
from pilot.worker.task.output_files import Unreachable
from pilot.worker.task.remote_nodes import RemoteNodes, refuse_host


class EndCause(NamedTuple):
    """Why a run is ending."""

    reason: str
    status: int | None = None  # an exit code, or the negative number of a signal
    message: str | None = None
    shortage: str | None = None
    full_folder: str | None = None

    def with_error(self, error: LaunchError) -> "EndCause":
        """An error of the worker's never leaves a success standing."""
        reason = m.LAUNCH if self.reason == m.EXIT and not self.status else self.reason
        is_excused = self.reason in (m.EXIT, m.LAUNCH)
        shortage = error.shortage if is_excused else None
        return EndCause(reason, self.status, str(error), shortage, error.full_folder)

    def ended(self, run: int, cpu_time: float, peak_mem: int) -> m.Ended:
        code, signal = self.status, None
        if code is not None and code < 0:
            code, signal = 128 - code, -code
        return m.Ended(
            run=run,
            reason=self.reason,
            exit_code=code,
            signal=signal,
            cpu_time=cpu_time,
            peak_mem=peak_mem,
            message=self.message,
            shortage=self.shortage,
            full_folder=self.full_folder,
        )


class FirstNode:
    """Opens a run's output, starts its command, and reports once when nothing of it is left.

    The run ends when the command exits, when something fails, or when `end` says so. If several of
    these happen, the first is reported.
    """

    __slots__ = (
        *("_cause", "_command", "_copies", "_descriptors", "_host", "_others", "_output"),
        *("_pending", "_report", "_resources", "_run", "_status", "_template", "_blocked"),
    )

    def __init__(
        self,
        host: RunHost,
        resources: Resources,
        run: m.Run,
        template: Template,
        report: Callable[[m.Ended], object],
        fd: int | None = None,
    ) -> None:
        """The command gets `fd` as number 3; keep it open until the report."""
        self._host, self._resources, self._report = host, resources, report
        self._run, self._template = run, template
        self._descriptors = () if fd is None else (fd,)
        self._others: RemoteNodes | None = None
        self._output: Output | None = None
        self._command: Child | None = None
        self._status: int | None = None  # the command's, once it has exited
        self._cause: EndCause | None = None
        # How many copies of the command must still succeed.
        self._copies = len(run.nodes) if template.each_node and run.nodes else 1
        self._pending = 1  # the nodes' releases that the report waits for
        self._blocked: list[Callable[[], object]] | None = None  # while the output is full

    def start(self) -> None:
        self._resources.take_cpus()
        self._resources.watch(self.fail, self.write, self._launch_requested)
        self._host.outputs.open(self._run, self._template, self._opened)

    def end(self, reason: str = m.KILLED) -> None:
        self._begin_ending(EndCause(reason))

    def signal(self, number: int, to: str | None = None) -> None:
        self._resources.signal(number, to)

    def fail(self, reason: str, message: str | None) -> None:
        self._begin_ending(EndCause(reason, message=message))

    def write(self, stream: int, data: bytes) -> None:
        output = self._output
        assert output
        output.write(stream, data)
        if self._cause:
            return
        if output.error:
            self._host.loop.soon(self._unblock)
        elif self._blocked is None and output.is_full:
            self._blocked = []
            if self._command:
                self._command.pause()
            output.when_written(self._unblock)

    def when_writable(self, then: Callable[[], object]) -> None:
        if self._blocked is None:
            then()
        else:
            self._blocked.append(then)

    def when_written(self, then: Callable[[], object]) -> None:
        if self._output and not self._cause:
            self._output.when_written(then)
        else:
            then()

    def start_command(self) -> None:
        """On several nodes, `RemoteNodes` decides when it is time for this."""
        if not self._cause:
            self._resources.start_command(
                self.write, self._exited, self._started, self._output, self._descriptors
            )

    def copy_exited(self, status: int, host: str | None = None) -> None:
        """The run ends with the first copy of the command that fails, or else with the last."""
        self._copies -= 1
        if status or not self._copies:
            message = f"It failed first on {host}." if status and host else None
            self._begin_ending(EndCause(m.EXIT, status, message))

    def _opened(self, output: Output | LaunchError) -> None:
        if isinstance(output, Output):
            self._output = output
            self._resources.prepare(self._prepared)
        elif isinstance(output, Unreachable):
            self.fail(m.RETURNED, None)
        else:
            self._cannot_go_on(output)

    def _prepared(self, error: LaunchError | None) -> None:
        if error:
            self._cannot_go_on(error)
        elif len(self._run.nodes) > 1:
            self._others = RemoteNodes(self._host, self._resources, self._run, self._template, self)
        else:
            self.start_command()

    def _started(self, command: Child | LaunchError) -> None:
        if isinstance(command, LaunchError):
            self._cannot_go_on(command)
            return
        assert self._output
        self._command = command
        self._output.hand_over()
        self._host.progress.began(self._run.id, self._host.loop.now())
        if self._others and self._template.each_node:
            self._others.start_copies()

    def _cannot_go_on(self, error: LaunchError) -> None:
        self._begin_ending(EndCause(m.LAUNCH).with_error(error))

    def _unblock(self) -> None:
        blocked, self._blocked = self._blocked, None
        if blocked is not None and self._command:
            self._command.resume()
        for then in blocked or ():
            then()
        if self._output and self._output.error:
            self._cannot_go_on(self._output.error)

    def _exited(self, status: int) -> None:
        self._status = status
        is_copy = self._others and self._template.each_node
        self.copy_exited(status, self._run.nodes[0].host if is_copy else None)

    def _launch_requested(self, request: LaunchRequest) -> None:
        if self._others:
            self._others.forward(request)
        else:
            self.fail(m.LAUNCH, refuse_host(request, [self._host.name]))

    def _begin_ending(self, cause: EndCause) -> None:
        if self._cause:
            return
        self._cause = cause
        self._host.progress.stopped(self._run.id, self._host.loop.now())
        if self._blocked is not None:
            self._unblock()  # the processes may have more to say before they can end
        if self._others:
            self._pending += 1
            self._resources.spare_srun(True)
            self._others.dismiss(self._others_done, patient=cause.reason == m.EXIT)
        self._resources.release(self._step_done, gently=cause.status == 0)

    def _others_done(self) -> None:
        self._resources.spare_srun(False)
        self._step_done()

    def _step_done(self) -> None:
        self._pending -= 1
        if self._pending:
            return
        if self._command:
            self._command.close()
        # Only now, since the other nodes may have been using the same folders.
        self._resources.remove_files(self._close_output)

    def _close_output(self) -> None:
        assert self._cause
        if self._output:
            cause = self._cause
            has_failed = bool(cause.status) or cause.reason != m.EXIT
            self._output.close(self._look_for_shortage, has_failed, cause.reason != m.EXIT)
        else:
            self._finish(None)

    def _look_for_shortage(self) -> None:
        cause, output = self._cause, self._output
        assert cause and output
        if cause.reason == m.EXIT and cause.status and output.lack_of_space:
            self._finish(output.lack_of_space)
        elif cause.reason != m.EXIT or output.error:
            self._finish(None)
        else:
            tail = output.stderr_tail() if cause.status else ""
            self._resources.find_shortage(cause.status or 0, tail, self._finish)

    def _finish(self, shortage: LaunchError | None) -> None:
        assert self._cause
        cause, output, others = self._cause, self._output, self._others
        cpu_time, peak_mem = self._resources.cpu_time, self._resources.peak_mem
        if cause.status is None:
            cause = cause._replace(status=self._status)
        if others:
            cpu_time, peak_mem = cpu_time + others.cpu_time, max(peak_mem, others.peak_mem)
            # If the command failed and another node had trouble, that trouble is the likely cause.
            is_own_wish = others.trouble and others.trouble.reason in (m.CANCELED, m.REQUEUED)
            if others.trouble and cause.reason == m.EXIT and (cause.status or is_own_wish):
                cause = cause._replace(reason=others.trouble.reason, message=others.trouble.message)
        if shortage:
            cause = cause.with_error(shortage)
        elif output and output.error and not cause.message:
            cause = cause.with_error(output.error)
        has_failed = bool(cause.status) or cause.reason != m.EXIT
        if output and output.lack_of_space and not has_failed:
            full = output.lack_of_space.full_folder
            cause = cause._replace(message=f"{full} was full by then, so output may be missing")
        ended = cause.ended(self._run.id, cpu_time, peak_mem)
        self._report(output.described(ended, has_failed) if output else ended)
