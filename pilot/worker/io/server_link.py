"""The connection to the server, which is redialled in the background whenever it breaks."""

from collections.abc import Callable
from typing import Any, Protocol

import zmq

from pilot.model.errors import PilotError, ServerUnavailable
from pilot.protocol.access import Access
from pilot.protocol.connection import Connection, Crowded, dial
from pilot.worker.io.connection import LoopConnection
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.log import log

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_FIRST_PATIENCE, _LONGEST_PATIENCE = 2.0, 10.0


class LinkHandler(Protocol):
    def connected(self) -> None: ...
    def disconnected(self) -> None: ...
    def received(self, kind: str, fields: tuple[Any, ...]) -> None: ...


class ServerLink:
    def __init__(self, loop: EventLoop, locate: Callable[[], Access], owner: LinkHandler) -> None:
        """`locate` finds the server before each dial, since a new one may be anywhere."""
        self._loop, self._locate, self._owner = loop, locate, owner
        self._connection: LoopConnection | None = None
        self._dialling = False
        self._pause, self._patience = _FIRST_PAUSE, _FIRST_PATIENCE
        self._complaint = ""

    def adopt(self, connection: Connection) -> None:
        self._connection = LoopConnection(self._loop, connection, self._owner.received, self.redial)
        self._dialling = False
        self._pause, self._patience = _FIRST_PAUSE, _FIRST_PATIENCE
        self._complaint = ""
        self._owner.connected()

    def redial(self) -> None:
        """Drops the connection, and with it whatever stale orders it may still hold."""
        if self._connection:
            self.close()
            self._owner.disconnected()
        if not self._dialling:
            self._dialling = True
            self._try()

    def send(self, kind: str, *fields: object) -> None:
        if self._connection:
            self._connection.send(kind, *fields)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _try(self) -> None:
        self._loop.in_thread(lambda: dial(self._locate(), self._patience), self._tried, True)

    def _tried(self, result: Connection | Exception) -> None:
        if isinstance(result, Connection):
            try:
                self.adopt(result)
                return
            except zmq.ZMQError as error:  # no descriptor is free
                result = error
        if not isinstance(result, PilotError | OSError | zmq.ZMQError):
            raise result
        is_silence = isinstance(result, ServerUnavailable) and not isinstance(result, Crowded)
        complaint = "No server answers." if is_silence else str(result)
        if complaint != self._complaint:
            self._complaint = complaint
            log(f"{complaint} Tasks carry on while this worker keeps looking.")
        self._loop.after(self._pause, self._try)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        self._patience = min(self._patience + 1, _LONGEST_PATIENCE)
