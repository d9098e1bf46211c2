"""`pq why`."""

import click

from pilot.cli.arguments import TARGET
from pilot.cli.base import command, json_option
from pilot.cli.calls import connect
from pilot.cli.display import print_json, say
from pilot.client.explanation import laid_out


@command("pq why last", "pq why 12.7")
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@json_option
def why(target: tuple[str, int | None], as_json: bool) -> None:
    """Say why a job waits or failed, and what would change that."""
    explanation = connect().call("why", *target)
    if as_json:
        print_json(explanation)
    else:
        say(laid_out(explanation))
