"""The way to the server of this command's folder."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from pilot.cli.render.terminal import note
from pilot.model.errors import ServerUnavailable
from pilot.model.selectors import is_pattern
from pilot.protocol import rpc
from pilot.protocol.folder import Folder

if TYPE_CHECKING:
    from pilot.client.channel import Channel

_LOOK_INTERVAL = 0.25


def connect() -> "Channel":
    """Closed when the command ends. Help and completion do without ZeroMQ's import."""
    from pilot.client.channel import Channel

    return click.get_current_context().with_resource(Channel(Folder()))


def each_job(channel: "Channel", selector: str, task: int | None) -> Iterable[str]:
    """A selector per job, for the RPCs that take one job. JOB.TASK is always of one."""
    if task is not None or not names_several(selector):
        return [selector]
    return [str(row["id"]) for row in rpc.list_jobs(channel.api, (selector,))]


def names_several(selector: str) -> bool:
    return selector == "all" or "-" in selector or is_pattern(selector)


def absence_note(error: ServerUnavailable | None) -> str:
    return f"The server is away; waiting for it. {error}" if error else "The server is back."


def outlasting(channel: "Channel") -> rpc.Api:
    """`channel.api`, but it waits for a server that is away, and says so."""

    def call(method: str, *arguments: object) -> Any:
        away = False
        while True:
            try:
                value = channel.call(method, *arguments)
            except ServerUnavailable as error:
                if not away:
                    note(absence_note(error))
                away = True
                time.sleep(_LOOK_INTERVAL)
            else:
                if away:
                    note(absence_note(None))
                return value

    return rpc.api(call)
