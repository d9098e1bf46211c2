"""`pq logs`."""

import sys
from collections.abc import Iterable

import click

from pilot.cli.arguments import TARGET
from pilot.cli.base import command, json_option
from pilot.cli.connection import connect, each_job, names_several, outlasting
from pilot.cli.render.log_notes import discard_note, origin_mark
from pilot.cli.render.terminal import note, print_json
from pilot.model.errors import Refused
from pilot.output.attempt_reader import Marked, is_shared, read_attempts
from pilot.protocol.views import OutputView


@command("pq logs last", "pq logs 12.7 --stderr --follow", "pq logs 12.7 --attempt 1")
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@click.option("--stderr", is_flag=True, help="Print standard error instead.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until it has ended.")
@click.option("--attempt", metavar="N", type=int, help="Only this attempt, counted from 1.")
@json_option
def logs(
    target: tuple[str, int | None], stderr: bool, follow: bool, attempt: int | None, as_json: bool
) -> None:
    """Print a task's output, or a whole job's, byte for byte.

    If a task ran more than once, stderr marks where each attempt begins.
    """
    if as_json and follow:
        raise Refused("--json prints all at once, so it cannot --follow. Give one of them.")
    selector, task = target
    channel = connect()
    server = outlasting(channel) if follow else channel.api
    texts = []
    for job in each_job(channel, selector, task):
        view = channel.api.output(job)
        pattern = view["stderr"] if stderr else view["stdout"]
        is_mixed = is_shared(view, stderr) and "{attempt}" not in (pattern or "")
        if discarded := discard_note(view, stderr):
            note(discarded)
        elif is_mixed and view.get("has_reruns") and not attempt:
            note(f"Some tasks of job {view['job']} ran again. {pattern} mixes their attempts.")
        pieces = read_attempts(server, view, task, stderr=stderr, follow=follow, attempt=attempt)
        if as_json:
            text = b"".join(data for _, data in pieces).decode(errors="replace")
            chosen = {"attempt": attempt} if attempt else {}
            texts.append({"job": view["job"], "task": task, "text": text} | chosen)
        else:
            _print(view, pieces, follow, has_marks=not attempt)
    if as_json:
        print_json(texts if names_several(selector) else texts[0])


def _print(view: OutputView, pieces: Iterable[Marked], follow: bool, has_marks: bool) -> None:
    marked, at_line_start = None, True
    for origin, data in pieces:
        if has_marks and origin != marked:
            sys.stdout.buffer.flush()  # both streams may go to one place
            note("\n" * (not at_line_start) + origin_mark(view, origin))
            marked = origin
        sys.stdout.buffer.write(data)
        at_line_start = data.endswith(b"\n")
        if follow:
            sys.stdout.buffer.flush()
