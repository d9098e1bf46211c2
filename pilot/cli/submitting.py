"""Sends the job of a command line. Engines call `pq submit` in loops, so this needs no click."""

import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pilot.cli.job_options import read_plain
from pilot.cli.render.terminal import note
from pilot.protocol.folder import Folder

if TYPE_CHECKING:
    from pilot.client.submission import Caller, Submission


def submit_if_plain(arguments: Sequence[str]) -> bool:
    """Carries out `pq submit`. False if these arguments are for click to read."""
    if (plain := read_plain(arguments)) is None:
        return False
    gc.disable()  # the imports make many objects, and the process ends soon
    from pilot.client.quick_channel import QuickChannel

    with QuickChannel(Folder()) as channel:
        print(send(prepared(channel, *plain)))
    return True


def prepared(caller: "Caller", words: tuple[str, ...], options: dict[str, Any]) -> "Submission":
    from pilot.client.command import submission_for

    submission, notes = submission_for(caller, words, options)
    for text in notes:
        note(text)
    return submission


def send(submission: "Submission") -> int:
    done = submission.send()
    for text in done["notes"]:
        note(text)
    return done["jobs"][0]
