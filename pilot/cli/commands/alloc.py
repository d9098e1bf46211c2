"""The `pq alloc` commands that make one RPC each."""

import os
from collections.abc import Iterator

import click

from pilot.cli.base import command, json_option
from pilot.cli.connection import connect
from pilot.cli.render.allocations import ALLOCATION_HEADERS, allocation_row
from pilot.cli.render.rows import first_line
from pilot.cli.render.table import BOLD, Styled, print_table, state_cell
from pilot.cli.render.terminal import note, print_json, print_json_rows, say
from pilot.model.units import counted
from pilot.protocol.views import QueueView


@command("pq alloc load queues.yaml")
@click.argument("file", type=click.Path(), required=False)
def load(file: str | None) -> None:
    """Apply a queue file, and remember its path.

    Live allocations carry on. Without FILE, the current queue file is read again.
    """
    from pilot.protocol.access import NoServer
    from pilot.queuefile.parse import parse_config
    from pilot.queuefile.source import queue_file_path, read_queue_file, remember

    channel = connect()
    path = queue_file_path(channel.folder) if file is None else os.path.abspath(file)
    text = read_queue_file(path)
    parse_config(text, file or path)  # so that a bad file starts no server
    try:
        names = channel.api.load_queues(text, path)
    except NoServer:
        channel.folder.create()
        remember(channel.folder, text, path)  # the file before it may be gone, or broken
        names = channel.starting_api.load_queues(text, path)
    note(f"Loaded {counted(len(names), 'queue')}" + (f": {', '.join(names)}." if names else "."))


@command("pq alloc list", "pq alloc list --all --json", name="list")
@click.option("--all", "everything", is_flag=True, help="Include every ended allocation.")
@json_option
def list_queues(everything: bool, as_json: bool) -> None:
    """List queues with their allocations."""
    queues = connect().api.queues(everything)
    if as_json:
        print_json_rows(queues)
    else:
        print_table(ALLOCATION_HEADERS, (row for queue in queues for row in _rows(queue)))


def _rows(queue: QueueView) -> Iterator[list[object]]:
    blanks = [" "] * 4
    name = Styled(queue["name"], BOLD)
    yield [name, state_cell(queue["state"]), *blanks, first_line(queue["reason"])]
    yield from map(allocation_row, queue["allocations"])


@command("pq alloc pause gpu")
@click.argument("name")
def pause(name: str) -> None:
    """Stop a queue from buying allocations."""
    connect().api.pause_queue(name)
    note(f"Paused {name}. `pq alloc resume {name}` lets it buy again.")


@command("pq alloc resume gpu")
@click.argument("name")
def resume(name: str) -> None:
    """Let a paused queue buy again."""
    connect().api.resume_queue(name)
    note(f"Resumed {name}.")


@command("pq alloc logs gpu", "pq alloc logs gpu.3")
@click.argument("name", metavar="NAME[.N]")
@json_option
def logs(name: str, as_json: bool) -> None:
    """Show an allocation's own output; by default a queue's latest."""
    allocation, text = connect().api.allocation_logs(name)
    if as_json:
        print_json({"id": allocation, "text": text})
    elif text:
        say(text.rstrip("\n"))
    else:
        note(f"{allocation} has written nothing.")


@command("pq alloc cancel gpu.3", "pq alloc cancel gpu")
@click.argument("name", metavar="NAME[.N]")
def cancel(name: str) -> None:
    """Cancel an allocation, or all of a queue's.

    Their tasks wait again, and the queue buys anew for them unless it is paused.
    """
    ids = connect().api.cancel_allocations(name)
    note(f"Canceled {', '.join(ids)}." if ids else f"{name} has no live allocation.")
