"""`pq top`."""

import sys

from pilot.cli.base import command
from pilot.cli.commands.status import print_overview
from pilot.cli.connection import connect
from pilot.cli.render.terminal import is_terminal


@command("pq top")
def top() -> None:
    """Watch jobs, tasks, workers and queues, with what they use.

    Open a task for its log and its `why`, filter, cancel or retry. ? lists the keys, and q quits.
    Without a terminal, it prints the status screen once.
    """
    channel = connect()
    view = channel.api.status()
    if not is_terminal(sys.stdout):
        print_overview(view)
        return
    from pilot.cli.top.app import run

    channel.close()
    run(channel.folder, view)
