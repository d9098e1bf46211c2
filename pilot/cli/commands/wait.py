"""`pq wait`."""

import math
import sys
import time
from collections.abc import Iterable

import click

from pilot.cli.arguments import DURATION, JOB
from pilot.cli.base import command
from pilot.cli.connection import connect
from pilot.cli.exit_codes import EXIT_FAILED, EXIT_TIMEOUT
from pilot.cli.follow import ProgressDisplay
from pilot.cli.render.terminal import note
from pilot.model.job import CANCELED, ENDED_STATES, FAILED, FINISHED
from pilot.model.units import counted
from pilot.protocol.rpc import resolved
from pilot.protocol.views import Progress

_TICK = 0.5  # the bar's clock runs on while nothing happens
_MOST_NAMED = 5


@command("pq wait last", "pq wait 3-7 12 --timeout 2h")
@click.argument("selectors", metavar="JOB...", type=JOB, nargs=-1, required=True)
@click.option("--timeout", metavar="D", type=DURATION, help="Give up after D, with exit 124.")
def wait(selectors: tuple[str, ...], timeout: float | None) -> None:
    """Wait until jobs have ended; exit 1 unless all finished.

    Once begun, it outlasts the server's absence. Ctrl-C leaves the jobs alone.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    channel = connect()
    with ProgressDisplay(channel) as follower:
        follower.begin(resolved(channel.api, selectors))
        while follower.watch.unended and (left := deadline - time.monotonic()) > 0:
            follower.draw()
            follower.step(min(left, _TICK))
    if unended := follower.watch.unended:
        note(f"Timed out with {counted(len(unended), 'job')} to go. See `pq why {min(unended)}`.")
        sys.exit(EXIT_TIMEOUT)
    if report_failures(follower.jobs.values()):
        sys.exit(EXIT_FAILED)


def report_failures(jobs: Iterable[Progress]) -> bool:
    """Names those of these ended jobs that did not finish, and says whether there were any."""
    unfinished = sorted(job for job in jobs if job.state != FINISHED)
    for job in unfinished[:_MOST_NAMED]:
        note(_ending(job))
    if len(unfinished) > _MOST_NAMED:
        more = len(unfinished) - _MOST_NAMED
        note(f"And {more:,} more: see `pq jobs --state failed,canceled`.")
    return bool(unfinished)


def _ending(job: Progress) -> str:
    if job.state not in ENDED_STATES:
        return f"Job {job.job} was forgotten, so how it ended is unknown."
    counts = {FINISHED: job.finished, FAILED: job.failed, CANCELED: job.canceled}
    tally = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    verb = "failed" if job.state == FAILED else "was canceled"
    detail = f" (tasks: {tally})" if sum(counts.values()) > 1 else ""
    return f"Job {job.job} {verb}{detail}. See `pq why {job.job}`."
