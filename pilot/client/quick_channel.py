"""The RPCs of one submit command, without importing pyzmq, which would take a quarter of its time.

This only serves a server on this host that answers. Whatever else happens, a `Channel` takes over.
"""

import contextlib
import math
import os
import time
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from pilot.model.errors import PilotError
from pilot.protocol import features, rpc, wire
from pilot.protocol.access import Access, find_server
from pilot.protocol.folder import Folder
from pilot.protocol.process_limit import has_room_for
from pilot.protocol.schema import Malformed
from pilot.version import __version__

if TYPE_CHECKING:
    from pilot.client.bare_socket import BareSocket
    from pilot.client.channel import Channel

_REPEATABLE = ("submit", "recipes", "workers", "settings")  # so a `Channel` may send them again
_MOST_BYTES = 1 << 18  # of a request
_PING_PATIENCE = 1.0


class _HandOver(Exception):
    """This is for a `Channel` to do, or to explain."""


_REASONS_TO_HAND_OVER = (
    *(_HandOver, PilotError, Malformed, wire.Incompatible),
    *(ImportError, OSError, AttributeError),
)


class QuickChannel:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._socket: BareSocket | None = None
        self._access: Access | None = None
        self._is_greeted = self._is_handed_over = False

    def __enter__(self) -> "QuickChannel":
        """The handshake goes on in ZeroMQ's thread while the caller prepares its job."""
        try:
            self._dial()
        except _REASONS_TO_HAND_OVER:
            self._close_socket()
        return self

    def __exit__(self, *_: object) -> None:
        self._close_socket()
        if self._is_handed_over:
            self.channel.close()

    @cached_property
    def channel(self) -> "Channel":
        """It makes all further RPCs."""
        self._close_socket()
        from pilot.client.channel import Channel

        self._is_handed_over = True
        return Channel(self.folder)

    @property
    def starting_api(self) -> rpc.Api:
        return rpc.api(partial(self.call, start=True))

    def call(self, method: str, *arguments: object, start: bool = False) -> Any:
        """As `Channel.call`."""
        if self._socket and method in _REPEATABLE:
            with contextlib.suppress(*_REASONS_TO_HAND_OVER):
                return self._call_quickly(self._socket, method, arguments)
        return self.channel.call(method, *arguments, start=start)

    def _dial(self) -> None:
        from pilot.client.bare_socket import BareSocket  # Python may lack ctypes

        access = self._access = find_server(self.folder)
        if access.host != os.uname().nodename or ":" in access.addresses[0] or not has_room_for(2):
            raise _HandOver
        self._socket = BareSocket()
        self._socket.connect(access)
        self._socket.send(wire.encode(wire.RPC, 0, "ping", ()))

    def _call_quickly(self, socket: "BareSocket", method: str, arguments: object) -> Any:
        if not self._is_greeted:
            known = self._answer(socket, _PING_PATIENCE).get("features", ())
            if not features.OF_OPTIONS.issubset(known):
                raise _HandOver
            self._is_greeted = True
        request = wire.encode(wire.RPC, 1, method, arguments, __version__)
        if len(request) > _MOST_BYTES:
            raise _HandOver
        socket.send(request)
        return self._answer(socket, math.inf)

    def _answer(self, socket: "BareSocket", patience: float) -> Any:
        deadline = time.monotonic() + patience
        while (frame := socket.receive()) is None:
            if time.monotonic() > deadline or find_server(self.folder) != self._access:
                raise _HandOver
        kind, fields = wire.decode(frame)
        if kind != wire.REPLY:
            raise _HandOver
        return fields[1]

    def _close_socket(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            socket.close()
