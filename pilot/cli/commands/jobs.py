"""`pq jobs` and `pq tasks`."""

import sys

import click

from pilot.cli.arguments import JOB, TARGET, state_option
from pilot.cli.base import command, json_option
from pilot.cli.connection import connect, each_job
from pilot.cli.render.terminal import is_terminal, print_json_rows
from pilot.protocol.rpc import list_jobs, list_tasks


@command("pq jobs", "pq jobs 3-7 last", "pq jobs @scan", "pq jobs --state waiting,running --json")
@click.argument("selectors", metavar="[JOB]...", type=JOB, nargs=-1)
@state_option
@json_option
def jobs(selectors: tuple[str, ...], states: tuple[str, ...], as_json: bool) -> None:
    """List jobs.

    JOB is an id, a range such as 3-7, last, all, @CAMPAIGN or name:PATTERN.
    """
    rows = list_jobs(connect().api, selectors or ("all",), states)
    if as_json:
        print_json_rows(rows)
        return
    from pilot.cli.render.rows import job_headers, job_row
    from pilot.cli.render.table import print_table

    bars = is_terminal(sys.stdout)
    *headers, notes = job_headers(bars)
    cells = ((job_row(job, bars), job.get("campaign")) for job in rows)
    print_table(
        [*headers, "CAMPAIGN?", notes], ([*row[:-1], campaign, row[-1]] for row, campaign in cells)
    )


@command("pq tasks 12", "pq tasks last --state failed")
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@state_option
@json_option
def tasks(target: tuple[str, int | None], states: tuple[str, ...], as_json: bool) -> None:
    """List a job's tasks."""
    selector, task = target
    channel = connect()
    chosen = each_job(channel, selector, task)
    rows = (row for job in chosen for row in list_tasks(channel.api, job, task, states))
    if as_json:
        print_json_rows(rows)
        return
    from pilot.cli.render.rows import TASK_HEADERS, task_row
    from pilot.cli.render.table import print_table

    print_table(TASK_HEADERS, map(task_row, rows))
