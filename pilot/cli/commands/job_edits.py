"""The commands that change submitted jobs."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from pilot.cli.arguments import JOB, TARGET
from pilot.cli.base import command
from pilot.cli.connection import connect
from pilot.cli.render.terminal import note
from pilot.model.job import ENDED_STATES, RUNNING, WAITING
from pilot.model.selectors import is_pattern, named
from pilot.model.units import counted
from pilot.protocol.rpc import Api, matched, resolved
from pilot.protocol.views import Edited

T = TypeVar("T")
Targets = tuple[tuple[str, int | None], ...]

_jobs = click.argument("selectors", metavar="JOB...", type=JOB, nargs=-1, required=True)
_targets = click.argument("targets", metavar="JOB[.TASK]...", type=TARGET, nargs=-1, required=True)


def _limits(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--alloc", metavar="NAME[,NAME]", help="Move to these queues; '' unpins."),
        click.option("--gpus", metavar="N", help="GPUs per node."),
        click.option("--cpus", metavar="N", help="CPUs per node."),
        click.option("--time", metavar="D[,D]", help="The new time limit, and later ones."),
        click.option("--mem", metavar="SIZE[,SIZE]", help="The new memory limit, and later ones."),
    ):
        function = option(function)
    return function


@command("pq cancel 12", "pq cancel 12.3 14-20", "pq cancel @scan", "pq cancel all")
@_targets
def cancel(targets: Targets) -> None:
    """Cancel jobs or single tasks."""
    whole = [job for job, task in targets if task is None]

    def request(server: Api) -> tuple[int, list[int]]:
        selectors, jobs = matched(server, whole, (WAITING, RUNNING))
        singles = [each for each in targets if each[1] is not None]
        return server.cancel([*singles, *((each, None) for each in selectors)]), jobs

    count, jobs = _edit(request)
    told = f"Canceled {counted(count, 'task')}{_among([job for job, _ in targets], jobs)}."
    note(told if count else "Nothing was waiting or running.")


@command("pq retry 12", "pq retry 12.3 12.7 --mem 8G", "pq retry @scan --downstream")
@_targets
@_limits
@click.option("--downstream", is_flag=True, help="Also revive what was canceled because of them.")
def retry(targets: Targets, downstream: bool, **limits: Any) -> None:
    """Run failed and canceled tasks again.

    New limits apply to these tasks alone.
    """
    from pilot.client import edits

    changes = edits.read_changes(limits)
    done = edits.retry(connect().api, targets, changes, downstream)
    told = f"{counted(done['tasks'], 'task')} will run again{_of(done, [n for n, _ in targets])}"
    if downstream and done["downstream"]:
        told += f", {done['downstream']:,} of them downstream"
    _tell(done, f"{told}." if done["tasks"] else "No task failed or was canceled.")
    if done["downstream"] and not downstream:
        typed = (job if task is None else f"{job}.{task}" for job, task in targets)
        count = done["downstream"]
        stay, them = ("stays", "it") if count == 1 else ("stay", "them")
        note(
            f"{counted(count, 'task')} downstream {stay} canceled. "
            f"To revive {them}: `pq retry {shlex.join(typed)} --downstream`."
        )


@command("pq modify 12 --alloc gpu", "pq modify 3-7 --priority 10 --time 2h")
@_jobs
@_limits
@click.option("--priority", metavar="N", help="Higher runs first.")
@click.option("--max-parallel", metavar="N", help="At most N of a job's tasks at once.")
def modify(selectors: tuple[str, ...], **options: Any) -> None:
    """Change jobs, for all attempts that have yet to start.

    --time reaches running tasks too.
    """
    from pilot.client import edits

    changes = edits.read_changes(options)
    done = _edit(lambda server: edits.modify(server, selectors, changes))
    if done["tasks"]:
        _tell(done, f"Changed {counted(done['tasks'], 'task')}{_of(done, selectors)}.")
    else:
        changed = f" Changed {done['jobs']} for later attempts." if done["jobs"] else ""
        _tell(done, f"No task was waiting.{changed}")


@command("pq hold 12", "pq hold @scan")
@_jobs
def hold(selectors: tuple[str, ...]) -> None:
    """Start nothing more of these jobs.

    What runs goes on, and what waits buys nothing.
    """
    done = _edit(lambda server: server.hold(resolved(server, selectors), True))
    told = f"Put {done['jobs']} on hold, with {counted(done['tasks'], 'waiting task')}."
    _tell(done, told if done["jobs"] else "Each of these jobs has finished or is on hold already.")


@command("pq release 12", "pq release @scan")
@_jobs
def release(selectors: tuple[str, ...]) -> None:
    """Let jobs that are on hold go on."""
    done = _edit(lambda server: server.hold(resolved(server, selectors), False))
    told = f"Released {done['jobs']}, with {counted(done['tasks'], 'waiting task')}."
    _tell(done, told if done["jobs"] else "None of these jobs was on hold.")


@command("pq forget 1-100", "pq forget @scan", "pq forget all")
@_jobs
def forget(selectors: tuple[str, ...]) -> None:
    """Drop ended jobs, and free their keys.

    Their output files stay.
    """

    def request(server: Api) -> tuple[int, list[int]]:
        plain, jobs = matched(server, selectors, ENDED_STATES)
        return server.forget(plain), jobs

    count, jobs = _edit(request)
    note(f"Forgot {counted(count, 'job')}{_among(selectors, jobs)}.")


def _edit(request: Callable[[Api], T]) -> T:
    channel = connect()
    result = request(channel.api)
    if channel.has_repeated_edit:
        note("The server went away in between, so the count may lack what was done before.")
    return result


def _tell(done: Edited, summary: str) -> None:
    for text in (summary, *done["notes"]):
        note(text)


def _of(done: Edited, selectors: Sequence[str]) -> str:
    """Names the changed jobs, unless the user has named the one by its id."""
    return f" ({done['jobs']})" if done["jobs"] not in ("", f"job {selectors[0]}") else ""


def _among(selectors: Sequence[str], jobs: Sequence[int]) -> str:
    """Names the jobs that patterns have chosen."""
    if not jobs:
        return ""
    return f" ({named(jobs)})" if all(map(is_pattern, selectors)) else f" (with {named(jobs)})"
