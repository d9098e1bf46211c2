"""The worker's RPCs to the server. Each is repeated until a server answers it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pilot.model.errors import Refused
from pilot.protocol import wire
from pilot.protocol.connection import error_of
from pilot.version import __version__
from pilot.worker.io.event_loop import Timers

_PAUSE = 1.0  # after the server has said that it cannot answer now


class _Rpc(NamedTuple):
    method: str
    arguments: tuple[object, ...]
    then: Callable[[Any], object]
    asked: float


class ServerRpcs:
    """Its ids are negative, since relayed output uses those of jobs on the same connection."""

    def __init__(self, timers: Timers, send: Callable[..., object]) -> None:
        self._timers, self._send = timers, send
        self._open: dict[int, _Rpc] = {}
        self._last = 0

    def ask(
        self, method: str, arguments: tuple[object, ...], then: Callable[[Any], object]
    ) -> None:
        """`then` gets the answer, or a `Refused`."""
        self._last -= 1
        self._open[self._last] = _Rpc(method, arguments, then, self._timers.now())
        self._send_if_open(self._last)

    def connected(self) -> None:
        for number in self._open:
            self._send_if_open(number)

    def silence(self, now: float) -> float:
        """For how many seconds the oldest RPC has been waiting for its answer."""
        return now - next(iter(self._open.values())).asked if self._open else 0.0

    def is_own(self, number: object) -> bool:
        return type(number) is int and number < 0

    def answered(self, kind: str, fields: tuple[Any, ...]) -> None:
        answer = fields[1] if kind == wire.REPLY else error_of(fields)
        if kind == wire.ERROR and not isinstance(answer, Refused):
            self._timers.after(_PAUSE, partial(self._send_if_open, fields[0]))
        elif rpc := self._open.pop(fields[0], None):
            rpc.then(answer)

    def _send_if_open(self, number: int) -> None:
        if rpc := self._open.get(number):
            self._send(wire.RPC, number, rpc.method, rpc.arguments, __version__)
