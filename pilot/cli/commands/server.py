"""The `pq server` commands."""

import os
import time
from typing import Any

import click

from pilot.cli.base import command, json_option
from pilot.cli.connection import connect
from pilot.cli.render.terminal import local_time, note, print_json, say, with_iso_times
from pilot.client.channel import Channel, restarting
from pilot.client.launch import start_server
from pilot.model.errors import PilotError, Refused, ServerUnavailable
from pilot.protocol.access import Access, find_server, is_loopback
from pilot.protocol.claims import Claim, standing_claim
from pilot.protocol.connection import Crowded, OtherProtocol
from pilot.protocol.folder import Folder
from pilot.protocol.startup import IN_NOTIFY, ServerOptions
from pilot.protocol.views import ServerInfo, ServerSummary

_LONGEST_STOP = 150.0
_LOOK_INTERVAL = 0.02


class _Unseen(click.Path):
    """A path that click does not look at, since that could hang."""

    def convert(self, value: Any, *_: object, **__: object) -> Any:
        return value


@command("pq server start", "pq server start --config queues.yaml --port 7700")
@click.option("--config", metavar="FILE", type=_Unseen(), help="The queue file; remembered.")
@click.option("--foreground", is_flag=True, help="Stay in this process.")
@click.option("--host", metavar="ADDRESS", help="The one address to listen on.  [default: all]")
@click.option("--port", metavar="N", type=click.IntRange(1, 65535), help="[default: a free one]")
@click.option("--takeover", is_flag=True, help="Replace a server that does not answer.")
def start(
    config: str | None, foreground: bool, host: str | None, port: int | None, takeover: bool
) -> None:
    """Start the server, which runs on past logout."""
    if config == "" or host == "":
        raise Refused(f"--{'host' if host == '' else 'config'} is empty. Give a value.")
    options = ServerOptions(config and os.path.abspath(config), host, port, takeover)
    channel = connect()
    if foreground:
        from pilot.server.main import serve

        if serve(channel.folder, options, lambda: note("The server is listening.")):
            return
    elif start_server(channel.folder, options):
        _tell_start("Started", channel.connect())
        return
    note(f"A server is already running {_place(channel.connect())}.")
    if config:
        note(f"Its queues are unchanged: `pq alloc load {config}` applies that file.")
    if host or port:
        note("To move it to another address, stop it first.")


def _tell_start(verb: str, server: ServerInfo) -> None:
    note(f"{verb} the server {_place(server)}.")
    for loss in server.get("losses", ()):
        note(loss)


def _place(server: ServerInfo) -> str:
    return f"on {server['host']} (pid {server['pid']})"


@command("pq server status", "pq server status --json")
@json_option
def status(as_json: bool) -> None:
    """Say where the server runs; exit 3 without one."""
    server = connect().connect()
    if as_json:
        shown = {
            key: value for key, value in server.items() if key in ServerSummary.__required_keys__
        }
        print_json(with_iso_times(shown))
    else:
        since = local_time(server["started"])
        say(f"pq {server['version']} {_place(server)}, port {server['port']}, since {since}")


@command("pq server stop", "pq server stop --force")
@click.option("--force", is_flag=True, help="Also if tasks are running; they will run again.")
def stop(force: bool) -> None:
    """End the server, its workers and its allocations.

    Unfinished jobs are kept for the next start.
    """
    _refuse_in_notify_line("stop")
    channel = connect()
    channel.connect()
    claim = standing_claim(channel.folder)
    channel.api.stop(force)
    _await_exit(channel, claim)
    note("Stopped the server.")


@command("pq server restart")
def restart() -> None:
    """Replace the server, disturbing no task.

    Do this after an upgrade. The old server runs on unless a new one is able to start.
    """
    _refuse_in_notify_line("restart")
    channel = connect()
    folder = channel.folder
    try:
        channel.connect()
        can_ask = True
    except (OtherProtocol, Crowded):
        can_ask = False
    claim, options = standing_claim(folder), _same_address(find_server(folder))
    try:
        start_server(folder, options._replace(trial=True))
    except PilotError as error:
        raise type(error)(f"{error} The server runs on as it was.") from None
    with restarting(folder):
        if can_ask:
            channel.api.leave()
        if can_ask or (claim and claim.terminate()):
            _await_exit(channel, claim)
        else:  # it is out of reach, and ends when it sees that the folder has been taken
            options = options._replace(takeover=True, port=None)
        start_server(folder, options)
    _tell_start("Restarted", channel.connect())


def _refuse_in_notify_line(verb: str) -> None:
    if os.environ.get(IN_NOTIFY) == Folder().path:
        raise Refused(
            f"The notify line cannot {verb} its own server, since each later one would run the "
            f"line again. Use `pq wait JOB; pq server {verb}` in a script instead."
        )


def _same_address(access: Access) -> ServerOptions:
    """A server that was told to listen on one address must not come back on all of them."""
    if access.host != os.uname().nodename:
        return ServerOptions()
    host = access.addresses[0] if len(access.addresses) == 1 else None
    return ServerOptions(host=host, port=access.port)


def _await_exit(channel: Channel, claim: Claim | None) -> None:
    channel.close()
    deadline = time.monotonic() + _LONGEST_STOP
    while claim and standing_claim(channel.folder) == claim:
        if time.monotonic() > deadline:
            raise ServerUnavailable(
                f"The server on {claim.host} (pid {claim.pid}) has not ended yet. "
                f"See {channel.folder.log}."
            )
        time.sleep(_LOOK_INTERVAL)


@command("(umask 077; pq server access > access.json)")
def access() -> None:
    """Print the file that a worker without the shared folder needs.

    Keep it secret: whoever has it can run commands as you.
    """
    channel = connect()
    channel.connect()
    found = find_server(channel.folder)
    print(found.to_text(), end="")
    if all(map(is_loopback, found.addresses)):
        note("The server listens on loopback alone, so only this host can reach it.")
