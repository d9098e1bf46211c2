"""The first node of a run with `--pty`, whose command starts once its client has attached."""

import os
import signal
from collections.abc import Callable, Sequence

from pilot.model.job import Template
from pilot.protocol import interactive as talk
from pilot.protocol import messages as m
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.process.attached import AttachedProcess
from pilot.worker.task.attachment import Attachment
from pilot.worker.task.first_node import EndCause, FirstNode
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

_LOST = EndCause(m.EXIT, -signal.SIGHUP, "its terminal was lost")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "fish")
_LOOK_INTERVAL = 0.1


class TerminalNode(FirstNode):
    def __init__(
        self,
        services: Services,
        resources: RunResources,
        run: m.Run,
        template: Template,
        report: Callable[[m.Ended], object],
    ) -> None:
        def ended(result: m.Ended) -> None:
            if self._attachment:
                is_cut_short = result.reason != m.EXIT or result.signal
                self._attachment.end(None if is_cut_short else result.exit_code)
            report(result)

        super().__init__(services, resources, run, template, ended)
        self._own_resources = resources
        self._attachment: Attachment | None = None
        self._terminal: talk.Terminal | None = None
        self._process: AttachedProcess | None = None  # once it has started
        self._is_due = False  # only the client is missing
        services.loop.after(services.worker_timeout, self._give_up_unless_attached)

    def attach(self, attachment: Attachment, asked: talk.Open) -> bool:
        """False if it is too late for that."""
        if self._attachment or self._cause:
            return False
        self._attachment, self._terminal = attachment, asked.terminal
        attachment.on_hang_up = self._hang_up
        if self._is_due:
            self.start_command()
        return True

    def start_command(self) -> None:
        self._is_due = True
        if self._cause or not self._attachment:
            return
        try:
            process = self._attachment.new_process(self._terminal)
        except LaunchError as error:
            self._started(error)
            return
        self._own_resources.start_on_terminal(
            process, self._terminal, self.write, self._exited, self._attached
        )

    def write(self, stream: int, data: bytes) -> None:
        """Warnings, and what a launcher's helpers print on the other nodes."""
        if self._attachment:
            self._attachment.write(talk.STDOUT, data.replace(b"\n", b"\r\n"))

    def when_writable(self, then: Callable[[], object]) -> None:
        if self._attachment:
            self._attachment.when_writable(then)
        else:
            then()

    def _attached(self, process: AttachedProcess | LaunchError) -> None:
        assert self._attachment
        if not isinstance(process, LaunchError):
            self._process = process
            self._attachment.started(process)
        self._started(process)

    def _begin_ending(self, cause: EndCause) -> None:
        if not self._cause and _is_at_a_prompt(self._run.command):
            self._host.loop.soon(self._dismiss_shell)
        super()._begin_ending(cause)

    def _dismiss_shell(self) -> None:
        """It ignores SIGTERM. It would pass SIGHUP on, so that waits until its jobs have ended."""
        if self._process and self._process.has_children:
            self._host.loop.after(_LOOK_INTERVAL, self._dismiss_shell)
        elif self._process:
            self._process.signal(signal.SIGHUP)

    def _hang_up(self) -> None:
        if self._process:
            self._process.hang_up()
        self._begin_ending(_LOST)

    def _give_up_unless_attached(self) -> None:
        if not self._attachment:
            self._begin_ending(_LOST)


def _is_at_a_prompt(command: Sequence[str]) -> bool:
    program, *words = command
    return os.path.basename(program) in _SHELLS and all(word.startswith("-") for word in words)
