"""`pq run --pty`: waits for the task, and gives it the caller's terminal."""

import contextlib
import os
import time
from typing import Any

from pilot.cli.commands.run_ends import cancel, exit_code
from pilot.cli.connection import connect, outlasting
from pilot.cli.exit_codes import EXIT_FAILED, EXIT_INTERRUPTED
from pilot.cli.follow import ProgressDisplay
from pilot.cli.interactive import own_terminal
from pilot.cli.interactive.session import Left, Session, leaving_on_signals
from pilot.cli.interactive.streams import Streams
from pilot.cli.interrupts import interrupts_held
from pilot.cli.render.terminal import complain, note
from pilot.cli.submitting import send
from pilot.cli.wait_notes import WaitNotes
from pilot.client.channel import Channel
from pilot.client.command import submission_for
from pilot.client.own_input import OwnInput, is_standard
from pilot.client.submission import Submission
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.interactive import check_interactive
from pilot.model.job import DISCARD, WAITING
from pilot.protocol import interactive as talk
from pilot.protocol.rpc import Place

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
IMPLIED = {"stdout": DISCARD, "stderr": DISCARD, "max_restarts": 0}  # these win over directives


def run_on_terminal(words: tuple[str, ...], options: dict[str, Any]) -> int:
    channel = connect()
    return run_attached(channel, _prepared(channel, words, options))


def run_attached(channel: Channel, submission: Submission) -> int:
    job = None
    try:
        with leaving_on_signals():
            channel.connect(start=True)
            with interrupts_held():
                job = send(submission)
            return _see_through(channel, job)
    except (Left, KeyboardInterrupt) as error:
        left = error if isinstance(error, Left) else Left(EXIT_INTERRUPTED)
        with contextlib.suppress(OSError):  # the terminal may be gone
            if job is not None:
                cancel(channel, job)
            if left.message:
                complain(left.message)
        return left.code


def _prepared(channel: Channel, words: tuple[str, ...], options: dict[str, Any]) -> Submission:
    if not own_terminal.is_ours():
        raise Refused(
            "--pty needs a terminal on standard input, and pq in its foreground. "
            "To pipe input in, use `--stdin -` instead."
        )
    words = words or (os.environ.get("SHELL") or "bash",)
    if any(map(is_standard, (words[0], options.get("stdin"), options.get("each_line")))):
        raise Refused(  # now, or pq would first wait for the end of what is typed
            "--pty gives standard input to the task, so --stdin, --each-line or a script cannot "
            "take it too. Leave one of them out."
        )
    submission, notes = submission_for(channel, words, IMPLIED | options)
    (spec,) = submission.specs
    template = submission.templates[spec.template]._replace(pty=True)
    check_interactive(template, spec)
    submission.templates[spec.template] = template
    of_empty_input = OwnInput().unread_note(words)
    for text in notes:
        if text != of_empty_input:
            note(text)
    return submission


def _see_through(channel: Channel, job: int) -> int:
    streams, ran = Streams(), None
    with ProgressDisplay(connect()) as follower:
        follower.watch.add([job])
        pause, notes = _FIRST_PAUSE, WaitNotes(channel.api, follower.note)
        while follower.watch.unended:
            place = _attend(channel, job)
            progress = follower.jobs.get(job)
            if ran is not None:
                if place.run != ran if place else _waits(channel, job):
                    raise Left(EXIT_FAILED, "The task was requeued, but --pty runs it only once.")
            elif place:
                follower.bar.clear()
                if _attach(channel, streams, place):
                    ran, pause = place.run, _FIRST_PAUSE
            elif progress:
                notes.update(progress, time.monotonic())
                follower.draw()
            follower.step(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
    return exit_code(outlasting(channel), follower.jobs[job], is_array=False)


def _attend(channel: Channel, job: int) -> Place | None:
    try:
        found = channel.api.attend(job)
    except ServerUnavailable:  # the follower says so
        return None
    return found and Place(*found)


def _waits(channel: Channel, job: int) -> bool:
    with contextlib.suppress(ServerUnavailable, Refused):
        return channel.api.jobs([str(job)], [], 0)["rows"][0]["state"] == WAITING
    return False


def _attach(channel: Channel, streams: Streams, place: Place) -> bool:
    """False if the command did not start. The task has then failed, or will be placed anew."""
    terminal = own_terminal.OwnTerminal(has_stderr=True)
    asked = talk.Open((), terminal.described(), is_own=True)
    result = Session(channel, streams, place, terminal).run(asked)
    if result.ended.message:  # the worker is out of reach
        raise Left(EXIT_FAILED, result.ended.message)
    return result.has_started
