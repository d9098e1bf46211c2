"""A process that serves several runs, one after another."""

from collections.abc import Callable, Sequence
from functools import partial

from pilot.model.job import Template
from pilot.output.paths import STREAMS
from pilot.protocol import messages as m
from pilot.worker.process import procfs
from pilot.worker.process.pipes import Pipe, open_pipes
from pilot.worker.process.spawn import LaunchError
from pilot.worker.task.first_node import Ending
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
        argv: Sequence[str],
        fd: int,
        report: Callable[[m.Ended], object],
        on_gone: Callable[[m.Ended], object],
    ) -> None:
        """Starts `argv` with `fd` as number 3, or raises `LaunchError`."""
        self._services, self._run, self._template = services, run, template
        self._report, self._on_gone = report, on_gone
        self._output: Output | None = None
        self._serving: m.Run | None = None
        self._ending: Ending | None = None
        self._status: int | None = None
        self._pipes: Sequence[Pipe] = ()
        resources = self._resources = RunResources(services, run, template)
        resources.take_cpus()
        try:
            resources.prepare()
            self._pipes = open_pipes(services.loop, STREAMS, self._write)
            descriptors = [*(pipe.inlet for pipe in self._pipes), fd]
            self._pid = resources.spawn(argv, descriptors, self._exited)
        except LaunchError:
            resources.release(self._close_pipes)
            raise
        for pipe in self._pipes:
            pipe.hand_over()
        resources.free_cpus()
        resources.processes.on_memory_exceeded = lambda: self._settle(
            Ending(m.MEMORY, message=resources.describe_memory_excess())
        )

    def begin(self, run: m.Run, ready: Callable[[str | None], object]) -> None:
        """Takes CPUs and opens the output for `run`. `finish` must follow, even after an error.

        `ready` gets None or an error message, usually before this returns.
        """
        self._run = self._serving = run
        resources, before = self._resources, self._resources.cpus
        resources.take_cpus()
        if resources.cpus and resources.cpus != before:
            procfs.pin(resources.processes.scan(), resources.cpus)
        self._services.outputs.open(run, self._template, partial(self._opened, run, ready))

    def finish(self, ended: m.Ended) -> None:
        for pipe in self._pipes:
            pipe.drain()
        output, self._output, self._serving = self._output, None, None
        self._resources.free_cpus()
        if output is None:
            self._report(ended)
            return
        if ended.exit_code or ended.reason != m.EXIT:
            ended = ended._replace(stderr_tail=ended.stderr_tail or output.stderr_tail())
        output.close(partial(self._report, ended))

    def end(self) -> None:
        self._settle(Ending(m.EXIT))

    def signal(self, number: int) -> None:
        if self._status is None:
            procfs.send(-self._pid, number)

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
        self._settle(Ending(m.EXIT))

    def _settle(self, ending: Ending) -> None:
        if not self._ending:
            self._ending = ending
            self._resources.release(self._gone)

    def _close_pipes(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def _gone(self) -> None:
        assert self._ending
        self._close_pipes()
        processes, ending = self._resources.processes, self._ending._replace(status=self._status)
        self._on_gone(ending.ended(self._run.id, 0.0, processes.peak))
