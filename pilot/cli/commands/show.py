"""`pq show`."""

import click

from pilot.cli.arguments import TARGET
from pilot.cli.base import command, json_option
from pilot.cli.connection import connect, each_job, names_several
from pilot.cli.render.terminal import print_json, with_iso_times


@command("pq show last", "pq show 12.7", "pq show @scan --json")
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@json_option
def show(target: tuple[str, int | None], as_json: bool) -> None:
    """Show what a job or task runs and asks for, and each attempt."""
    selector, task = target
    channel = connect()
    views = (channel.api.show(job, task) for job in each_job(channel, selector, task))
    if as_json:
        found = list(map(with_iso_times, views))
        print_json(found if names_several(selector) else found[0])
        return
    from pilot.cli.render.details import details_lines
    from pilot.cli.render.table import print_lines

    for number, view in enumerate(views):
        print_lines([*[[]] * bool(number), *details_lines(view)])
