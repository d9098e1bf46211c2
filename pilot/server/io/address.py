"""Where the server listens."""

import errno
import os
from collections.abc import Sequence

from pilot.model.config import Config
from pilot.model.errors import Refused
from pilot.protocol.listener import Listener
from pilot.protocol.startup import ServerOptions


def chosen_host(config: Config, options: ServerOptions) -> str | None:
    return options.host or os.environ.get("PQ_HOST") or config.server.host


def listen(keys: dict[str, str], host: str | None, ports: Sequence[int]) -> Listener:
    """On the first of these ports that is free; 0 is any."""
    for port in ports:
        try:
            return Listener(keys["server_secret"], keys["client_public"], host, port)
        except OSError as error:
            failure = error
    place = (host or "this host") + (f", port {port}" if port else "")
    is_port = failure.errno in (errno.EADDRINUSE, errno.EACCES)
    advice = "another --port" if is_port else "an address of this host with --host or $PQ_HOST"
    raise Refused(f"Cannot listen on {place}: {failure.strerror}. Give {advice}.")
