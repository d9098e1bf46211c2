"""`pq exec`."""

import contextlib
import os
import shlex
import sys
from itertools import islice

import click

from pilot.cli.arguments import TARGET
from pilot.cli.base import command
from pilot.cli.connection import connect, names_several
from pilot.cli.exit_codes import EXIT_FAILED
from pilot.cli.render.terminal import complain
from pilot.model.errors import Refused
from pilot.model.job import RUNNING
from pilot.model.options import read_command
from pilot.protocol.rpc import Api, Place, list_jobs

_MOST_LISTED = 10


class _ExecCommand(click.Command):
    """pq's options end at the user's command, which has its own, even without `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_target = False
        for index, word in enumerate(args):
            if word == "--":
                break
            if word.startswith("-") or (index and args[index - 1] == "--node"):
                continue
            if has_target:
                args = [*args[:index], "--", *args[index:]]
                break
            has_target = True
        return super().parse_args(ctx, args)


@command(
    "pq exec 12",
    "pq exec 12.7 -- nvidia-smi",
    "pq exec last --node 1 -- top",
    name="exec",
    cls=_ExecCommand,
)
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@click.option(
    "--node", metavar="N", type=int, default=0, help="Which of the task's nodes, counted from 0."
)
@click.argument("words", metavar="[-- COMMAND [ARG]...]", nargs=-1, type=click.Path(readable=False))
def exec_(target: tuple[str, int | None], node: int, words: tuple[str, ...]) -> None:
    """Run a command, by default a shell, inside a running task.

    It gets the task's node, folder, environment, CPUs and GPUs, and ends with the task at the
    latest. It has a terminal if pq's input and output are one. pq exits with its code.
    """
    from pilot.cli.interactive import own_terminal
    from pilot.cli.interactive.session import Left, Session
    from pilot.cli.interactive.streams import Streams
    from pilot.protocol import interactive as talk

    words = read_command(words) if words else ()
    with connect() as channel:
        selector, task = target
        selector = _one_job(channel.api, selector)
        place = Place(*channel.api.locate(selector, task, node))
        terminal = None
        if own_terminal.is_ours() and os.isatty(talk.STDOUT):
            terminal = own_terminal.OwnTerminal(has_stderr=os.isatty(talk.STDERR))
        described = terminal.described() if terminal else None
        asked = talk.Open(words, described, os.environ.get("SHELL", ""))
        try:
            (code, message), has_started = Session(channel, Streams(), place, terminal).run(asked)
        except Left as left:
            code, message = left.code, left.message
    if code is None and message is None:
        fate = "so the command was cut short" if has_started else "before the command could start"
        subject = f"{'Task' if '.' in place.name else 'Job'} {place.name}"
        message = f"{subject} has stopped running, {fate}. See `pq why {place.name}`."
    if message:
        with contextlib.suppress(OSError):  # the terminal may be gone
            complain(message)
    sys.exit(EXIT_FAILED if code is None else code)


def _one_job(server: Api, selector: str) -> str:
    """Of the jobs that a pattern or a range names, the only one that runs."""
    if not names_several(selector):
        return selector
    running = islice(list_jobs(server, [selector], [RUNNING]), _MOST_LISTED + 1)
    ids = [str(row["id"]) for row in running]
    if len(ids) == 1:
        return ids[0]
    if not ids:
        raise Refused(f"No job in '{selector}' is running. See `pq jobs {shlex.quote(selector)}`.")
    listed = ", ".join(ids[:_MOST_LISTED]) + (" and more" if len(ids) > _MOST_LISTED else "")
    raise Refused(
        f"Several jobs in '{selector}' are running: {listed}. Name one, as in `pq exec {ids[0]}`."
    )
