"""One run of a command on its first or only node, from its start until nothing of it is left."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pilot.model.job import Template
from pilot.output.paths import STDERR, STDOUT
from pilot.protocol import messages as m
from pilot.worker.environment.variables import arguments_for
from pilot.worker.process import procfs
from pilot.worker.process.pipes import Pipe, open_pipes
from pilot.worker.process.spawn import LaunchError
from pilot.worker.task.agent_server import AgentRequest
from pilot.worker.task.output_files import Output, Unreachable
from pilot.worker.task.remote_nodes import RemoteNodes
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services


class Ending(NamedTuple):
    reason: str
    status: int | None = None  # an exit code, or the negative number of a signal
    message: str | None = None

    def ended(self, run: int, cpu_time: float, peak: int, tail: str | None = None) -> m.Ended:
        code, signal = self.status, None
        if code is not None and code < 0:
            code, signal = 128 - code, -code
        return m.Ended(run, self.reason, code, signal, 0.0, 0.0, cpu_time, peak, self.message, tail)


class FirstNode:
    """The first cause of its end is the one that counts."""

    __slots__ = (
        *("_copies", "_others", "_extra", "_pid", "_ending", "_output", "_pending", "_pipes"),
        *("_report", "_run", "_resources", "_services", "_status", "_template"),
    )

    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        report: Callable[[m.Ended], object],
        fd: int | None = None,
    ) -> None:
        """The command gets `fd` as number 3; keep it open until the report."""
        self._services, self._run, self._template, self._report = services, run, template, report
        self._extra = () if fd is None else (fd,)
        self._resources = RunResources(services, run, template)
        self._others: RemoteNodes | None = None
        self._output: Output | None = None
        self._pipes: Sequence[Pipe] = ()
        self._ending: Ending | None = None
        self._pid: int | None = None
        self._status: int | None = None
        self._copies = len(run.nodes) if template.each_node and run.nodes else 1
        self._pending = 2  # the opening of the output, and the end of the processes

    def start(self) -> None:
        resources = self._resources
        resources.take_cpus()
        resources.processes.on_memory_exceeded = self._exceeded
        resources.processes.on_agent = self._agent_asked
        self._services.outputs.open(self._run, self._template, self._opened)

    def end(self, reason: str = m.KILLED) -> None:
        self._settle(Ending(reason))

    def signal(self, number: int) -> None:
        if self._pid:
            procfs.send(-self._pid, number)

    def fail(self, reason: str, message: str | None) -> None:
        self._settle(Ending(reason, message=message))

    def write(self, stream: int, data: bytes) -> None:
        assert self._output
        self._output.write(stream, data)
        if self._output.error and not self._ending:
            self._services.loop.soon(lambda: self.fail(m.LAUNCH, None))

    def launch(self) -> None:
        """Starts the command; on several nodes, once the crew is ready."""
        if self._ending:
            return
        resources = self._resources
        try:
            self._pipes, descriptors = connect(self._services, self._output, self.write)
            argv = arguments_for(self._run, resources.hostfile)
            self._pid = resources.spawn(argv, (*descriptors, *self._extra), self._exited)
        except LaunchError as error:
            self.fail(m.LAUNCH, str(error))
            return
        for pipe in self._pipes:
            pipe.hand_over()
        if self._others and self._template.each_node:
            self._others.start_copies()

    def copy_exited(self, status: int, host: str | None = None) -> None:
        self._copies -= 1
        if status or not self._copies:
            message = f"It failed first on {host}." if status and host else None
            self._settle(Ending(m.EXIT, status, message))

    def _opened(self, output: Output | Exception) -> None:
        if isinstance(output, Output):
            self._output = output
            if not self._ending:
                self._prepare()
        elif isinstance(output, Unreachable):
            self.fail(m.RETURNED, None)
        else:
            self.fail(m.LAUNCH, str(output))
        self._step()

    def _prepare(self) -> None:
        try:
            self._resources.prepare()
        except LaunchError as error:
            self.fail(m.LAUNCH, str(error))
            return
        if len(self._run.nodes) > 1:
            self._others = RemoteNodes(
                self._services, self._run, self._template, self._resources, self
            )
        else:
            self.launch()

    def _exited(self, status: int) -> None:
        self._pid, self._status = None, status
        is_copy = self._others and self._template.each_node
        self.copy_exited(status, self._run.nodes[0].host if is_copy else None)

    def _exceeded(self) -> None:
        self.fail(m.MEMORY, self._resources.describe_memory_excess())

    def _agent_asked(self, request: AgentRequest) -> None:
        if self._others:
            self._others.forward(request)
        else:
            self.fail(m.LAUNCH, request.refuse([self._services.environments.node.host]))

    def _settle(self, ending: Ending) -> None:
        if self._ending:
            return
        self._ending = ending
        if self._others:
            self._pending += 1
            self._resources.processes.is_ending_elsewhere = True
            self._others.dismiss(self._others_gone, patient=ending.reason == m.EXIT)
        self._resources.release(self._step, gently=ending.status == 0)

    def _others_gone(self) -> None:
        self._resources.processes.is_ending_elsewhere = False
        self._step()

    def _step(self) -> None:
        self._pending -= 1
        if self._pending:
            return
        for pipe in self._pipes:
            pipe.close()
        if self._output:
            self._output.close(self._finish)
        else:
            self._finish()

    def _finish(self) -> None:
        assert self._ending
        ending, output, processes = self._ending, self._output, self._resources.processes
        cpu_time, peak, tail = processes.cpu_time, processes.peak, None
        if ending.status is None:
            ending = ending._replace(status=self._status)
        if self._others:
            cpu_time, peak = cpu_time + self._others.cpu_time, max(peak, self._others.peak)
            # The command's failure is most likely the doing of what befell another node.
            if self._others.trouble and ending.reason == m.EXIT and ending.status:
                reason, message = self._others.trouble
                ending = ending._replace(reason=reason, message=message)
        if output and output.error and not ending.message:
            reason = m.LAUNCH if ending.reason == m.EXIT else ending.reason
            ending = ending._replace(reason=reason, message=output.error)
        if output and (ending.status or ending.reason != m.EXIT):
            tail = output.stderr_tail()
        self._report(ending.ended(self._run.id, cpu_time, peak, tail))


def connect(
    services: Services, output: Output | None, sink: Callable[[int, bytes], object]
) -> tuple[list[Pipe], list[int]]:
    """A command's stdout and stderr: the output's own files where it has them, else pipes."""
    assert output
    null = services.supervisor.spawner.null
    out, err = output.descriptor(STDOUT, null), output.descriptor(STDERR, null)
    if out is not None and err is not None:
        return [], [out, err]
    streams = [STDOUT] if out is None else []
    streams += [STDERR] if err is None and not output.is_merged else []
    pipes = open_pipes(services.loop, streams, sink)
    return pipes, [pipes[0].inlet if out is None else out, pipes[-1].inlet if err is None else err]
