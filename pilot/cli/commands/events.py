"""`pq events`."""

import json
import sys

import click

from pilot.cli.base import command
from pilot.cli.connection import connect, outlasting
from pilot.cli.render.terminal import with_iso_times


@command("pq events", "pq events --follow | grep failed")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until interrupted.")
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing: always JSON.")
def events(follow: bool) -> None:
    """Print what has happened, as a JSON object per line."""
    channel = connect()
    server = outlasting(channel) if follow else channel.api
    page = channel.api.events(0, False)
    while page["rows"] or follow:
        sys.stdout.writelines(json.dumps(with_iso_times(row)) + "\n" for row in page["rows"])
        sys.stdout.flush()
        page = server.events(page["cursor"], follow)
