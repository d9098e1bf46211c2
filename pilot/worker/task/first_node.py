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
        *("_copies", "_crew", "_extra", "_leader", "_outcome", "_output", "_pending", "_pipes"),
        *("_report", "_run", "_share", "_services", "_status", "_template"),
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
        self._share = RunResources(services, run, template)
        self._crew: RemoteNodes | None = None
        self._output: Output | None = None
        self._pipes: Sequence[Pipe] = ()
        self._outcome: Ending | None = None
        self._leader: int | None = None
        self._status: int | None = None
        self._copies = len(run.nodes) if template.each_node and run.nodes else 1
        self._pending = 2  # the opening of the output, and the end of the processes

    def start(self) -> None:
        share = self._share
        share.take_cpus()
        share.family.on_excess = self._exceeded
        share.family.on_agent = self._agent_called
        self._services.outputs.open(self._run, self._template, self._opened)

    def end(self, reason: str = m.KILLED) -> None:
        self._settle(Ending(reason))

    def signal(self, number: int) -> None:
        if self._leader:
            procfs.send(-self._leader, number)

    def fail(self, reason: str, message: str | None) -> None:
        self._settle(Ending(reason, message=message))

    def write(self, stream: int, data: bytes) -> None:
        assert self._output
        self._output.write(stream, data)
        if self._output.error and not self._outcome:
            self._services.loop.soon(lambda: self.fail(m.LAUNCH, None))

    def launch(self) -> None:
        """Starts the command; on several nodes, once the crew is ready."""
        if self._outcome:
            return
        share = self._share
        try:
            self._pipes, descriptors = connect(self._services, self._output, self.write)
            argv = arguments_for(self._run, share.hostfile)
            self._leader = share.spawn(argv, (*descriptors, *self._extra), self._exited)
        except LaunchError as error:
            self.fail(m.LAUNCH, str(error))
            return
        for pipe in self._pipes:
            pipe.hand_over()
        if self._crew and self._template.each_node:
            self._crew.start_copies()

    def copy_exited(self, status: int, host: str | None = None) -> None:
        self._copies -= 1
        if status or not self._copies:
            message = f"It failed first on {host}." if status and host else None
            self._settle(Ending(m.EXIT, status, message))

    def _opened(self, output: Output | Exception) -> None:
        if isinstance(output, Output):
            self._output = output
            if not self._outcome:
                self._prepare()
        elif isinstance(output, Unreachable):
            self.fail(m.RETURNED, None)
        else:
            self.fail(m.LAUNCH, str(output))
        self._step()

    def _prepare(self) -> None:
        try:
            self._share.prepare()
        except LaunchError as error:
            self.fail(m.LAUNCH, str(error))
            return
        if len(self._run.nodes) > 1:
            self._crew = RemoteNodes(self._services, self._run, self._template, self._share, self)
        else:
            self.launch()

    def _exited(self, status: int) -> None:
        self._leader, self._status = None, status
        is_copy = self._crew and self._template.each_node
        self.copy_exited(status, self._run.nodes[0].host if is_copy else None)

    def _exceeded(self) -> None:
        self.fail(m.MEMORY, self._share.excess())

    def _agent_called(self, call: AgentRequest) -> None:
        if self._crew:
            self._crew.forward(call)
        else:
            self.fail(m.LAUNCH, call.refuse([self._services.environments.node.host]))

    def _settle(self, outcome: Ending) -> None:
        if self._outcome:
            return
        self._outcome = outcome
        if self._crew:
            self._pending += 1
            self._share.family.is_ending_elsewhere = True
            self._crew.dismiss(self._crew_gone, patient=outcome.reason == m.EXIT)
        self._share.release(self._step, gently=outcome.status == 0)

    def _crew_gone(self) -> None:
        self._share.family.is_ending_elsewhere = False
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
        assert self._outcome
        outcome, output, family = self._outcome, self._output, self._share.family
        cpu_time, peak, tail = family.cpu_time, family.peak, None
        if outcome.status is None:
            outcome = outcome._replace(status=self._status)
        if self._crew:
            cpu_time, peak = cpu_time + self._crew.cpu_time, max(peak, self._crew.peak)
            # The command's failure is most likely the doing of what befell another node.
            if self._crew.trouble and outcome.reason == m.EXIT and outcome.status:
                reason, message = self._crew.trouble
                outcome = outcome._replace(reason=reason, message=message)
        if output and output.error and not outcome.message:
            reason = m.LAUNCH if outcome.reason == m.EXIT else outcome.reason
            outcome = outcome._replace(reason=reason, message=output.error)
        if output and (outcome.status or outcome.reason != m.EXIT):
            tail = output.stderr_tail()
        self._report(outcome.ended(self._run.id, cpu_time, peak, tail))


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
