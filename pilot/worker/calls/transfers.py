"""Carries out transfers of values: their file work in threads, and their RPCs in the loop."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from pilot.model.errors import Refused
from pilot.values.relay import Operation, Transfer
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.server_rpcs import ServerRpcs
from pilot.worker.io.waits import PATIENCE, Waits

_MOST_PIECES = 2  # on their way, so that heartbeats get through and the server's memory stays low


class Transfers:
    def __init__(self, waits: Waits, rpcs: ServerRpcs) -> None:
        self._waits, self._rpcs = waits, rpcs
        self._in_line: deque[tuple[Operation, Callable[[Any], object]]] = deque()
        self._on_their_way = 0

    def start(
        self,
        run: int,
        transfer: Transfer[Any],
        then: Callable[[Any], object],
        is_wanted: Callable[[], bool] = lambda: True,
        patience: float = PATIENCE,
    ) -> None:
        """`then` gets the transfer's result, or a `LaunchError`."""

        def step(answer: object) -> None:
            self._waits.work(run, partial(_step, transfer, answer), stepped).patience = patience

        def go_on(answer: object) -> None:
            step(answer if is_wanted() else Refused("it is no longer wanted"))

        def stepped(result: object) -> None:
            if isinstance(result, Operation):
                self._in_line.append((result, go_on))
                self._send()
            else:
                then(result)

        step(None)

    def _send(self) -> None:
        while self._in_line and self._on_their_way < _MOST_PIECES:
            operation, then = self._in_line.popleft()
            self._on_their_way += 1
            self._rpcs.ask("relay_values", (operation,), partial(self._answered, then))

    def _answered(self, then: Callable[[Any], object], answer: object) -> None:
        self._on_their_way -= 1
        self._send()
        then(answer)


def _step(transfer: Transfer[Any], answer: object) -> Any:
    try:
        return transfer.throw(answer) if isinstance(answer, Refused) else transfer.send(answer)
    except StopIteration as stop:
        return stop.value
    except Refused as error:
        raise LaunchError("relay a value", str(error).rstrip(".")) from None
