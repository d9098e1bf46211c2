"""`pq why`."""

import click

from pilot.cli.arguments import TARGET
from pilot.cli.base import command, json_option
from pilot.cli.connection import connect, each_job, names_several
from pilot.cli.render.terminal import print_json, say
from pilot.client.explanation import laid_out


@command("pq why last", "pq why 12.7")
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@json_option
def why(target: tuple[str, int | None], as_json: bool) -> None:
    """Say why a job waits or failed, and what would change that."""
    selector, task = target
    channel = connect()
    answers = (channel.api.why(job, task) for job in each_job(channel, selector, task))
    if as_json:
        print_json(list(answers) if names_several(selector) else next(answers))
        return
    for number, answer in enumerate(answers):
        say("\n" * bool(number) + laid_out(answer))
