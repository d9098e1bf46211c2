"""The RPCs of one submit command, without importing pyzmq, which would take a quarter of its time.

It makes the usual encrypted connection, with the ZeroMQ library that pyzmq has brought. That only
serves a server on this host that answers. Whatever else happens, a `Channel` takes over.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from functools import cached_property, partial
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from pilot.model.errors import PilotError
from pilot.protocol import features, rpc, wire
from pilot.protocol.access import Access, find_server
from pilot.protocol.folder import Folder
from pilot.protocol.process_limit import has_room_for
from pilot.protocol.schema import Malformed
from pilot.version import __version__

if TYPE_CHECKING:
    from pilot.client.channel import Channel

_REPEATABLE = ("submit", "recipes", "workers", "settings")  # so a `Channel` may send them again
_MOST_BYTES = 1 << 18  # of a request
_PING_PATIENCE, _PATIENCE = 1.0, 10.0
_LOOK_INTERVAL_MS = 100
# From zmq.h.
_DEALER, _LINGER, _RCVTIMEO, _PUBLIC_KEY, _SECRET_KEY, _SERVER_KEY = 5, 17, 27, 48, 49, 50
_Message = ctypes.c_uint64 * 8


class _Unsuited(Exception):
    """This is for a `Channel` to do, or to explain."""


_TROUBLES = (_Unsuited, OSError, AttributeError, PilotError, Malformed, wire.Incompatible)


class QuickChannel:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._socket: _Socket | None = None
        self._is_handed_over = False

    def __enter__(self) -> "QuickChannel":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_socket()
        if self._is_handed_over:
            self.channel.close()

    @cached_property
    def channel(self) -> "Channel":
        """It makes all further RPCs."""
        from pilot.client.channel import Channel

        self._is_handed_over = True
        self._close_socket()
        return Channel(self.folder)

    @property
    def starting_api(self) -> rpc.Api:
        return rpc.api(partial(self.call, start=True))

    def call(self, method: str, *arguments: object, start: bool = False) -> Any:
        """As `Channel.call`."""
        if method in _REPEATABLE and not self._is_handed_over:
            with contextlib.suppress(*_TROUBLES):
                request = wire.encode(wire.RPC, 1, method, arguments, __version__)
                if len(request) <= _MOST_BYTES:
                    return self._connected().ask(request, _PATIENCE)
        return self.channel.call(method, *arguments, start=start)

    def _connected(self) -> "_Socket":
        if self._socket is None:
            self._socket = _Socket(self.folder, find_server(self.folder))
            info = self._socket.ask(wire.encode(wire.RPC, 0, "ping", ()), _PING_PATIENCE)
            if not features.OF_OPTIONS.issubset(info.get("features", ())):
                raise _Unsuited
        return self._socket

    def _close_socket(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            socket.close()


class _Socket:
    def __init__(self, folder: Folder, access: Access) -> None:
        address = access.addresses[0]
        if access.host != os.uname().nodename or ":" in address or not has_room_for(2):
            raise _Unsuited
        self._folder, self._access = folder, access
        self._zmq = zmq = _library()
        self._context = ctypes.c_void_p(zmq.zmq_ctx_new())
        self._handle = ctypes.c_void_p(zmq.zmq_socket(self._context, _DEALER))
        for option, value in (
            (_LINGER, bytes(ctypes.c_int(0))),
            (_RCVTIMEO, bytes(ctypes.c_int(_LOOK_INTERVAL_MS))),
            (_SERVER_KEY, access.server_public.encode()),
            (_PUBLIC_KEY, access.client_public.encode()),
            (_SECRET_KEY, access.client_secret.encode()),
        ):
            _check(zmq.zmq_setsockopt(self._handle, option, value, ctypes.c_size_t(len(value))))
        _check(zmq.zmq_connect(self._handle, f"tcp://{address}:{access.port}".encode()))

    def ask(self, request: bytes, patience: float) -> Any:
        _check(self._zmq.zmq_send(self._handle, request, ctypes.c_size_t(len(request)), 0))
        deadline = time.monotonic() + patience
        while (frame := self._receive()) is None:
            if time.monotonic() > deadline or find_server(self._folder) != self._access:
                raise _Unsuited
        kind, fields = wire.decode(frame)
        if kind != wire.REPLY:
            raise _Unsuited
        return fields[1]

    def close(self) -> None:
        """Ending the context too frees its threads, for a user who may have few."""
        self._zmq.zmq_close(self._handle)
        self._zmq.zmq_ctx_term(self._context)

    def _receive(self) -> bytes | None:
        zmq, message = self._zmq, _Message()
        zmq.zmq_msg_init(message)
        try:
            size = zmq.zmq_msg_recv(message, self._handle, 0)
            return None if size < 0 else ctypes.string_at(zmq.zmq_msg_data(message), size)
        finally:
            zmq.zmq_msg_close(message)


def _library() -> ctypes.CDLL:
    """pyzmq's compiled module, through which the library's functions are found."""
    spec = PathFinder.find_spec("zmq.backend.cython._zmq", list(_backend_folders()))
    if spec is None or spec.origin is None:
        raise _Unsuited
    library = ctypes.CDLL(spec.origin)
    for name in ("zmq_ctx_new", "zmq_socket", "zmq_msg_data"):
        getattr(library, name).restype = ctypes.c_void_p
    return library


def _backend_folders() -> Iterator[str]:
    package = PathFinder.find_spec("zmq")
    for folder in (package and package.submodule_search_locations) or ():
        yield f"{folder}/backend/cython"


def _check(result: int) -> None:
    if result < 0:
        raise _Unsuited
