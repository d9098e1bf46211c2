"""Keeps connections from taking the last descriptors, without which the server would be mute."""

import errno
import math
import os
import resource

from pilot.protocol import wire
from pilot.protocol.connection import CROWDED
from pilot.protocol.listener import Listener

_SPARE = 40  # for files, batch commands, and the connections that are told of the shortage
_REMEMBERED = 300.0


class Descriptors:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._last_shortage = -math.inf

    def turns_away(self, peer: bytes, now: float) -> bool:
        """For a connection's first ping, just received. The peer then closes the connection."""
        limit = _limit()
        if self._listener.pinger_descriptor < limit - min(_SPARE, limit // 4):
            return False
        self._last_shortage = now
        self._listener.send(peer, wire.encode(wire.ERROR, 0, CROWDED, _message("takes no")))
        return True

    def warning(self, now: float) -> str | None:
        try:
            os.close(os.dup(2))
        except OSError as error:  # connections that never pinged, or a limit that was lowered
            if error.errno == errno.EMFILE:
                self._last_shortage = now
        return _message("lately took no") if now - self._last_shortage < _REMEMBERED else None


def _limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _message(verb: str) -> str:
    return (
        f"The server {verb} new connections: each client and worker needs one of its "
        f"{_limit():,} open files. End some, or raise `ulimit -Hn` and run `pq server restart`."
    )
