"""`pq status`."""

import sys

from pilot.cli.base import command, json_option
from pilot.cli.connection import connect
from pilot.cli.render.overview import overview
from pilot.cli.render.table import print_lines
from pilot.cli.render.terminal import is_terminal, print_json, terminal_size, with_iso_times
from pilot.protocol.views import Status

_PIPED_HEIGHT = 24
_PROMPT_LINES = 2


@command("pq status")
@json_option
def status(as_json: bool) -> None:
    """Show jobs, workers and queues on one screen.

    Jobs that are stuck or have failed come first, until they are retried or forgotten.
    """
    view = connect().api.status()
    if as_json:
        print_json(with_iso_times(view))
    else:
        print_overview(view)


def print_overview(view: Status) -> None:
    if is_terminal(sys.stdout):
        width, height = terminal_size(sys.stdout)
        print_lines(overview(view, height - _PROMPT_LINES, width))
    else:
        print_lines(overview(view, _PIPED_HEIGHT, None))
