"""`pq run`."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TextIO

import click

from pilot.cli.base import command
from pilot.cli.commands.run_ends import cancel, exit_code
from pilot.cli.connection import connect, outlasting
from pilot.cli.exit_codes import EXIT_INTERRUPTED
from pilot.cli.follow import ProgressDisplay
from pilot.cli.interrupts import interrupts_held
from pilot.cli.job_command import JobCommand, given
from pilot.cli.render.terminal import drop_output, is_terminal, note
from pilot.cli.submitting import prepared, send
from pilot.cli.wait_notes import WaitNotes
from pilot.model.errors import ServerUnavailable
from pilot.output.reader import Reader
from pilot.protocol.rpc import Api
from pilot.protocol.views import OutputView

if TYPE_CHECKING:
    from pilot.client.channel import Channel
    from pilot.client.submission import Submission

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25


@command(
    "pq run -- hostname",
    "pq run --alloc gpu --nodes 2 -- mpirun ./app",
    "pq run --array 1-100 -- ./simulate {task}",
    "pq run --gpus 1 --time 1h --pty bash",
    cls=JobCommand,
)
@click.option("--pty", is_flag=True, help="Give the task this terminal, as for a shell.")
def run(words: tuple[str, ...], pty: bool, **values: Any) -> None:
    """Submit, stream the output, and exit with the task's code.

    An array exits with 0 or 1. Ctrl-C cancels the job. While the job waits, stderr says why. The
    options are those of submit.
    """
    if pty:
        from pilot.cli.commands.run_pty import run_on_terminal

        sys.exit(run_on_terminal(words, given(values)))
    channel = connect()
    sys.exit(run_job(channel, lambda: prepared(channel, words, given(values))))


def run_job(channel: "Channel", prepare: Callable[[], "Submission"]) -> int:
    job = None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        submission = prepare()
        channel.connect(start=True)
        with interrupts_held():  # or a job could be left behind whose id nobody knows
            job = send(submission)
        code = _see_through(channel, job)
        if text := submission.unread_input_note():  # a slow writer had sent nothing at the submit
            note(text)
        return code
    except KeyboardInterrupt:
        if job is not None:
            cancel(channel, job)
        return EXIT_INTERRUPTED


def _see_through(channel: "Channel", job: int) -> int:
    patient = outlasting(channel)
    view = patient.output(str(job))
    streams = _Streams(channel.api, view)
    with ProgressDisplay(connect()) as follower:
        follower.watch.add([job])
        pause, notes = _FIRST_PAUSE, WaitNotes(channel.api, follower.note)
        while follower.watch.unended:
            follower.step(pause)
            with contextlib.suppress(ServerUnavailable):  # the follower says so
                pause = _FIRST_PAUSE if streams.copy(follower.bar.clear) else pause
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            if job in follower.jobs:
                notes.update(follower.jobs[job], time.monotonic())
            if streams.at_line_start:
                follower.draw()
    streams.use(patient)
    streams.copy(lambda: None)
    return exit_code(patient, follower.jobs[job], bool(view["array"]))


class _Streams:
    """Copies a job's output to ours."""

    def __init__(self, server: Api, view: OutputView) -> None:
        self.at_line_start = True  # or else a progress bar would overwrite the line
        self._readers = {sys.stdout: Reader(server, view)}
        if view["stderr"] is None or view["stderr"] != view["stdout"]:
            self._readers[sys.stderr] = Reader(server, view, stderr=True)

    def use(self, server: Api) -> None:
        for reader in self._readers.values():
            reader.server = server

    def copy(self, make_room: Callable[[], None]) -> bool:
        """Whether there was anything new."""
        found = False
        for stream, reader in list(self._readers.items()):
            for chunk in reader.read():
                found = True
                if is_terminal(stream):
                    make_room()
                    self.at_line_start = chunk.endswith(b"\n")
                if not self._write(stream, chunk):
                    break
        return found

    def _write(self, stream: TextIO, chunk: bytes) -> bool:
        try:
            stream.buffer.write(chunk)
            stream.buffer.flush()
        except BrokenPipeError:  # the reader has seen enough, but the exit code still matters
            drop_output(stream)
            del self._readers[stream]
        return stream in self._readers
