"""The commands that change submitted jobs."""

from collections.abc import Callable

import click

from pilot.cli.arguments import DURATION, JOB, TARGET
from pilot.cli.base import command
from pilot.cli.connection import connect
from pilot.cli.render.terminal import note
from pilot.model.errors import Refused
from pilot.model.units import counted
from pilot.protocol.rpc import Api


@command("pq cancel 12", "pq cancel 12.3 14-20", "pq cancel all")
@click.argument("targets", metavar="JOB[.TASK]...", type=TARGET, nargs=-1, required=True)
def cancel(targets: tuple[tuple[str, int | None], ...]) -> None:
    """Cancel jobs or single tasks."""
    count = _edit(lambda server: server.cancel(targets))
    note(f"Canceled {counted(count, 'task')}." if count else "Nothing was waiting or running.")


@command("pq retry 12")
@click.argument("selector", metavar="JOB", type=JOB)
def retry(selector: str) -> None:
    """Run a job's failed and canceled tasks again."""
    from pilot.client.retry import retry as retry_jobs

    count, notes = retry_jobs(connect().api, selector)
    for text in notes:
        note(text)
    note(
        f"{counted(count, 'task')} will run again." if count else "No task failed or was canceled."
    )


@command("pq modify 12 --alloc gpu", "pq modify 3-7 --priority 10 --time 2h")
@click.argument("selector", metavar="JOB", type=JOB)
@click.option("--alloc", metavar="NAME[,NAME]", help="Move to these queues; '' unpins.")
@click.option("--priority", metavar="N", type=click.INT, help="Higher runs first.")
@click.option("--time", metavar="D", type=DURATION, help="The new time limit.")
def modify(selector: str, alloc: str | None, priority: int | None, time: float | None) -> None:
    """Change what still waits of a job."""
    if alloc is None and priority is None and time is None:
        raise Refused("Nothing to change. Give --alloc, --priority or --time.")
    if time == 0:
        raise Refused("--time must be longer than 0s.")
    allocs = None if alloc is None else tuple(filter(None, map(str.strip, alloc.split(","))))
    count = _edit(lambda server: server.modify(selector, allocs, priority, time))
    note(f"Changed {counted(count, 'task')}." if count else "No task was waiting.")


@command("pq forget 1-100", "pq forget all")
@click.argument("selectors", metavar="JOB...", type=JOB, nargs=-1, required=True)
def forget(selectors: tuple[str, ...]) -> None:
    """Drop ended jobs, and free their keys.

    Their output files stay.
    """
    count = _edit(lambda server: server.forget(selectors))
    note(f"Forgot {counted(count, 'job')}.")


def _edit(request: Callable[[Api], int]) -> int:
    channel = connect()
    count = request(channel.api)
    if channel.has_repeated_edit:
        note("The server went away in between, so the count may lack what was done before.")
    return count
