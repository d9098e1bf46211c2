"""The connection to the server, which is redialled in the background whenever it breaks."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import zmq

from pilot.model.errors import PilotError, ServerUnavailable
from pilot.protocol.access import Access
from pilot.protocol.connection import Connection, Crowded, dial
from pilot.worker.io.connection import LoopConnection
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.log import log
from pilot.worker.io.unreachable import NO_SERVER, explain

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_FIRST_PATIENCE, _LONGEST_PATIENCE = 2.0, 10.0
_EXPLAIN_EVERY = 60.0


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
        self.complaint = ""  # why there is no connection, as last logged
        self._dialled: Access | None = None
        self._reached: Access | None = None
        self._explained: tuple[Access, float] | None = None

    def adopt(self, connection: Connection) -> None:
        self._connection = LoopConnection(self._loop, connection, self._owner.received, self.redial)
        self._dialling = False
        self._pause, self._patience = _FIRST_PAUSE, _FIRST_PATIENCE
        self.complaint, self._explained, self._reached = "", None, self._dialled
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
        def work() -> Connection:
            self._dialled = None
            self._dialled = self._locate()
            return dial(self._dialled, self._patience)

        self._loop.in_thread(work, self._tried, True)

    def _tried(self, result: Connection | Exception) -> None:
        if isinstance(result, Connection):
            try:
                self.adopt(result)
                return
            except zmq.ZMQError as error:  # no descriptor is free
                result = error
        if not isinstance(result, PilotError | OSError | zmq.ZMQError):
            raise result
        if not isinstance(result, ServerUnavailable) or isinstance(result, Crowded):
            self._explained = None
            self._complain(str(result))
        elif self._dialled:
            self._explain(self._dialled)
        else:
            self._explained = None
            self._complain(f"{NO_SERVER}: none runs at present.")
        self._loop.after(self._pause, self._try)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        self._patience = min(self._patience + 1, _LONGEST_PATIENCE)

    def _explain(self, access: Access) -> None:
        """Looks for the causes beside the next dials, so as not to delay them."""
        now, last = time.monotonic(), self._explained
        if last and last[0] == access and now - last[1] < _EXPLAIN_EVERY:
            return
        self._explained = asked = access, now
        was_reached = self._reached is not None and access == self._reached._replace(
            epoch=access.epoch
        )

        def found(text: str | Exception) -> None:
            if self._explained is asked:
                self._complain(text if isinstance(text, str) else f"{NO_SERVER}.")

        self._loop.in_thread(lambda: explain(access, was_reached), found, True)

    def _complain(self, text: str) -> None:
        if text != self.complaint:
            self.complaint = text
            log(f"{text} This worker keeps looking, and any tasks carry on.")
