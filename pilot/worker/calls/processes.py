"""The two ways to run a call: in a process that stays, or in one of its own.

Each is made from a run without its call, and what finds the command for the runner.
`begin` then gets a run with the call, and its template, which may be that of another job.
"""

from collections.abc import Callable

from pilot.model.job import Template
from pilot.model.units import signal_name
from pilot.protocol import messages as m
from pilot.worker.calls.runner_socket import RunnerSocket
from pilot.worker.calls.warm_process import Command, LongLivedProcess
from pilot.worker.environment.hostfiles import alias, parts_of
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.first_node import EndCause, FirstNode
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

_EXIT_PATIENCE = 1.0  # for a process that has closed its socket to be reaped


class WarmProcess:
    """Runs one call after another."""

    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        command: Command,
        report: Callable[[m.Ended], None],
        on_gone: Callable[["WarmProcess"], None],
    ) -> None:
        self.first_run = run
        self.request = template.request
        self._is_spent = False
        self.idle_since = 0.0
        self._on_gone, self._loop = on_gone, services.loop
        self._run: m.Run | None = None  # the call in progress
        self._last_answer: m.Ended | None = None  # of the call that poisoned the process
        self._was_told_to_end = False
        self._socket = RunnerSocket(
            services.loop, template, bool(run.gpus), self._answered, self._hung_up
        )
        self._process = LongLivedProcess(
            services, run, template, command, self._socket, report, self._gone
        )

    @property
    def is_usable(self) -> bool:
        return not (self._is_spent or self._process.is_ending)

    def begin(self, run: m.Run, template: Template) -> None:
        self._run = run
        self._process.begin(run, template, self._ready)

    def end(self) -> None:
        self._was_told_to_end = self._is_spent = True
        self._process.end()

    def signal(self, number: int) -> None:
        self._process.signal(number)

    def _ready(self, error: LaunchError | None) -> None:
        if self._run is None or not self.is_usable:
            return
        if error is None:
            self._socket.send(self._run)
        elif not self._process.has_started:
            self._process.fail(error)
        else:
            self._answered(EndCause(m.LAUNCH).with_error(error).ended(self._run.id, 0.0, 0))

    def _answered(self, ended: m.Ended) -> None:
        if self._was_told_to_end:  # a call that is being ended is reported from `_gone`
            return
        if self._socket.is_poisoned:
            # This one is too, since the next process needs the GPU memory that this one holds.
            self._last_answer = ended
            self._socket.close()
            self._process.end()
        else:
            self._run = None
            self._process.finish(ended)

    def _hung_up(self) -> None:
        """A process that pq is ending does not count as killed for memory, so this waits first."""
        self._is_spent = True
        self._loop.after(_EXIT_PATIENCE, self._process.end)

    def _gone(self, ended: m.Ended) -> None:
        self._on_gone(self)
        self._socket.drain()
        self._socket.close()
        run, self._run = self._run, None
        if self._last_answer:
            self._process.finish(self._last_answer)
        elif run:
            self._process.finish(_unanswered(ended._replace(run=run.id), self._was_told_to_end))


class OwnProcess:
    """Runs one call as a command of its own, if it needs other nodes, ranks or `--tmpdir`."""

    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        command: Command,
        report: Callable[[m.Ended], None],
    ) -> None:
        self._report = report
        self._answer: m.Ended | None = None
        self._was_told_to_end = False
        assert template.interpreter
        layout = _layout(services, run, template) if template.interpreter.each_rank else None
        self._socket = RunnerSocket(
            services.loop, template, bool(run.gpus), self._answered, lambda: None, layout
        )
        descriptor = self._socket.far_end.fileno()
        resources = RunResources(services, run, template, find_command=command)
        self._first_node = FirstNode(services, resources, run, template, self._ended, fd=descriptor)

    def begin(self, run: m.Run, template: Template) -> None:
        self._socket.send(run)
        self._first_node.start()

    def end(self) -> None:
        self._was_told_to_end = True
        self._first_node.end()

    def signal(self, number: int) -> None:
        self._first_node.signal(number)

    def _answered(self, answer: m.Ended) -> None:
        self._answer = answer
        self._socket.close()  # which makes the runner exit

    def _ended(self, ended: m.Ended) -> None:
        self._socket.drain()
        self._socket.close()
        if self._answer and ended.reason == m.EXIT and not ended.shortage:
            answer = self._answer._replace(extents=ended.extents, checksums=ended.checksums)
            if ended.exit_code and not answer.value and answer.reason == m.EXIT:  # a rank crashed
                answer = answer._replace(exit_code=ended.exit_code, stderr_tail=ended.stderr_tail)
            self._report(answer._replace(cpu_time=ended.cpu_time, peak_mem=ended.peak_mem))
        else:
            self._report(_unanswered(ended, self._was_told_to_end))


def _layout(services: Services, run: m.Run, template: Template) -> tuple[object, ...]:
    """A `runner_ranks.Layout`. Nodes go by their aliases, since workers may share a host."""
    nodes = [(alias(n), part.ranks) for n, part in enumerate(parts_of(run, template, ""))]
    return nodes, services.environments.node.agent, services.peers.addresses, template.signal


def _unanswered(ended: m.Ended, on_purpose: bool) -> m.Ended:
    """The report of a call whose process ended without answering: a failure, even with code 0."""
    if ended.reason != m.EXIT:
        return ended
    if ended.signal:
        how = f"was killed by {signal_name(ended.signal)}"
    else:
        how = f"exited with code {ended.exit_code}"
    message = None if on_purpose else f"its process {how} before the function returned"
    return ended._replace(exit_code=ended.exit_code or 1, message=message)
