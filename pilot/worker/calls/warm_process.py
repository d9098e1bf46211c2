"""A process that serves several runs, one after another."""

from collections.abc import Callable
from functools import partial

from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.worker.calls.runner_socket import RunnerSocket
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.first_node import EndCause
from pilot.worker.task.interfaces import Child, Done
from pilot.worker.task.output import Output
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

Command = Callable[[], tuple[str, ...]]


class LongLivedProcess:
    """The process and its resources. It holds CPUs and an output only from `begin` to `finish`."""

    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        command: Command,
        socket: RunnerSocket,
        report: Callable[[m.Ended], object],
        on_gone: Callable[[m.Ended], object],
    ) -> None:
        """The first `begin` starts the command, with the socket's far end as number 3."""
        self._services, self._run = services, run
        self._report, self._on_gone = report, on_gone
        self._output: Output | None = None
        self._cause: EndCause | None = None
        self._status: int | None = None
        self._socket = socket
        self._child: Child | None = None
        self._is_blocked = False  # by its output
        self._resources = RunResources(services, run, template, moves=True, find_command=command)
        self._resources.watch(
            lambda reason, text: self._begin_ending(EndCause(reason, message=text)), self._write
        )

    @property
    def is_ending(self) -> bool:
        return self._cause is not None

    @property
    def has_started(self) -> bool:
        return self._child is not None

    def begin(self, run: m.Run, template: Template, ready: Done) -> None:
        """Takes CPUs and opens the output for `run`. `finish` must follow, even after an error.

        `ready` gets None or the error, unless the process ends first.
        """
        self._run = run
        self._resources.take_cpus()
        self._resources.processes.serve(run)
        self._services.outputs.open(run, template, partial(self._opened, ready))

    def finish(self, ended: m.Ended) -> None:
        self._services.progress.stopped(ended.run, self._services.loop.now())
        if self._child:
            self._child.drain()
        self._services.supervisor.waits.drop(ended.run)
        if self._is_blocked:
            self._unblock()
        output, self._output = self._output, None
        self._resources.free_cpus()
        self._resources.processes.rest(ended.cpu_time or 0.0)
        if output is None:
            self._report(ended)
        else:
            is_cut_short = ended.reason != m.EXIT or self._cause is not None
            has_failed = bool(ended.exit_code) or is_cut_short
            output.close(partial(self._closed, ended, output), has_failed, is_cut_short)

    def end(self) -> None:
        self._begin_ending(EndCause(m.EXIT))

    def fail(self, error: LaunchError) -> None:
        self._begin_ending(EndCause(m.LAUNCH).with_error(error))

    def signal(self, number: int) -> None:
        if self._child and self._status is None:
            self._child.signal(number)

    def _opened(self, ready: Done, output: Output | LaunchError) -> None:
        if isinstance(output, LaunchError):
            ready(output)
            return
        self._output = output
        output.hand_over()
        if self._child:
            self._begin_call(ready)
        elif not self._cause:
            self._resources.prepare(partial(self._prepared, ready))

    def _prepared(self, ready: Done, error: LaunchError | None) -> None:
        if error:
            self._started(ready, error)
        else:
            started, descriptors = partial(self._started, ready), [self._socket.far_end.fileno()]
            self._resources.start_command(self._write, self._exited, started, None, descriptors)

    def _started(self, ready: Done, child: Child | LaunchError) -> None:
        if isinstance(child, LaunchError):
            self.fail(child)
        else:
            self._child = child
            self._socket.handed_over()
            self._resources.outlive_run()
            self._begin_call(ready)

    def _begin_call(self, ready: Done) -> None:
        self._services.progress.began(self._run.id, self._services.loop.now())
        ready(None)

    def _write(self, stream: int, data: bytes) -> None:
        if output := self._output:
            output.write(stream, data)
            if self._child and not self._is_blocked and not self._cause and output.is_full:
                self._is_blocked = True
                self._child.pause()
                output.when_written(self._unblock)

    def _unblock(self) -> None:
        assert self._child
        self._is_blocked = False
        self._child.resume()

    def _closed(self, ended: m.Ended, output: Output) -> None:
        has_failed = bool(ended.exit_code) or ended.reason != m.EXIT
        if output.error and not has_failed:  # its result is whole all the same
            ended = ended._replace(message=str(output.error).rstrip("."))
        self._report(output.described(ended, has_failed))

    def _exited(self, status: int) -> None:
        self._status = status
        self._begin_ending(EndCause(m.EXIT))

    def _begin_ending(self, cause: EndCause) -> None:
        if not self._cause:
            self._cause = cause
            if self._is_blocked:
                self._unblock()
            self._resources.release(partial(self._resources.remove_files, self._gone))

    def _gone(self) -> None:
        assert self._cause
        if self._child:
            self._child.close()
        cause = self._cause._replace(status=self._status)
        self._on_gone(cause.ended(self._run.id, 0.0, self._resources.peak_mem))
