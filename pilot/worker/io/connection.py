"""A connection within the event loop, which tells when it breaks."""

import os
from collections.abc import Callable
from typing import Any

import zmq

from pilot.model.errors import PilotError
from pilot.protocol.connection import Connection
from pilot.worker.io.event_loop import EventLoop

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class LoopConnection:
    """Delivers frames in order and without gaps. If it breaks, it closes and runs `on_broken`."""

    def __init__(
        self,
        loop: EventLoop,
        connection: Connection,
        on_frame: Callable[[str, tuple[Any, ...]], object],
        on_broken: Callable[[], object],
    ) -> None:
        self._loop, self._connection, self._socket = loop, connection, connection.socket
        self._on_frame, self._on_broken = on_frame, on_broken
        try:
            self._monitor = self._socket.get_monitor_socket(
                zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED,
                f"inproc://monitor-{os.urandom(8).hex()}",
            )
        except zmq.ZMQError:
            self._socket.disable_monitor()
            self._socket.close(0)
            raise
        self._open = True
        loop.watch(self._socket.fileno(), self._drain)
        loop.watch(self._monitor.fileno(), self._check)
        loop.soon(self._drain)
        loop.soon(self._check)

    def send(self, kind: str, *fields: object) -> None:
        if self._open:
            self._connection.send(kind, *fields)
            # ZeroMQ's descriptor is edge-triggered, and a send can swallow an incoming edge.
            if self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                self._loop.soon(self._drain)

    def close(self, linger: float = 0) -> None:
        if self._open:
            self._open = False
            self._loop.unwatch(self._socket.fileno())
            self._loop.unwatch(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(int(linger * 1000))

    def _drain(self) -> None:
        while self._open and self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            try:
                frame = self._connection.receive()
            except PilotError:  # an unreadable frame; the next dial reports the cause
                self._break()
                return
            if frame:
                self._on_frame(*frame)

    def _check(self) -> None:
        if self._open and self._monitor.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            self._drain()
            self._break()

    def _break(self) -> None:
        if self._open:
            self.close()
            self._on_broken()
