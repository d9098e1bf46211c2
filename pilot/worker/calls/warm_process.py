"""A process that serves several runs, one after another."""

from collections.abc import Callable
from functools import partial

from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.worker.process.spawn import LaunchError
from pilot.worker.task.first_node import EndCause
from pilot.worker.task.output_files import Output
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services


class LongLivedProcess:
    """The process and its resources. It holds CPUs and an output only from `begin` to `finish`."""

    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        fd: int,
        report: Callable[[m.Ended], object],
        on_gone: Callable[[m.Ended], object],
    ) -> None:
        """Starts the run's command with `fd` as number 3, or raises `LaunchError`."""
        self._services, self._run, self._template = services, run, template
        self._report, self._on_gone = report, on_gone
        self._output: Output | None = None
        self._serving: m.Run | None = None
        self._cause: EndCause | None = None
        self._status: int | None = None
        resources = self._resources = RunResources(services, run, template, moves=True)
        resources.take_cpus()
        try:
            resources.prepare()
            resources.make_folders()
            self._child = resources.start_command(self._write, self._exited, descriptors=[fd])
        except LaunchError:
            resources.release(partial(resources.remove_files, lambda: None))
            raise
        resources.free_cpus()
        resources.watch(
            lambda reason, text: self._begin_ending(EndCause(reason, message=text)), self._write
        )

    def begin(self, run: m.Run, ready: Callable[[str | None], object]) -> None:
        """Takes CPUs and opens the output for `run`. `finish` must follow, even after an error.

        `ready` gets None or an error message, usually before this returns.
        """
        self._run = self._serving = run
        self._resources.take_cpus()
        self._services.outputs.open(run, self._template, partial(self._opened, run, ready))

    def finish(self, ended: m.Ended) -> None:
        self._child.drain()
        output, self._output, self._serving = self._output, None, None
        self._resources.free_cpus()
        if output is None:
            self._report(ended)
            return
        if ended.exit_code or ended.reason != m.EXIT:
            ended = ended._replace(stderr_tail=ended.stderr_tail or output.stderr_tail())
        output.close(partial(self._report, ended))

    def end(self) -> None:
        self._begin_ending(EndCause(m.EXIT))

    def signal(self, number: int) -> None:
        if self._status is None:
            self._child.signal(number)

    def _opened(
        self, run: m.Run, ready: Callable[[str | None], object], output: Output | Exception
    ) -> None:
        if self._serving is not run:
            if isinstance(output, Output):
                output.close(lambda: None)
        elif isinstance(output, Output):
            self._output = output
            ready(None)
        else:
            ready(str(output))

    def _write(self, stream: int, data: bytes) -> None:
        if self._output:
            self._output.write(stream, data)

    def _exited(self, status: int) -> None:
        self._status = status
        self._begin_ending(EndCause(m.EXIT))

    def _begin_ending(self, cause: EndCause) -> None:
        if not self._cause:
            self._cause = cause
            self._resources.release(partial(self._resources.remove_files, self._gone))

    def _gone(self) -> None:
        assert self._cause
        self._child.close()
        cause = self._cause._replace(status=self._status)
        self._on_gone(cause.ended(self._run.id, 0.0, self._resources.peak_mem))
