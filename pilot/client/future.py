"""The future of one function call."""

import concurrent.futures
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from pilot.client.background import log
from pilot.client.packing import Parent
from pilot.client.results import Unread
from pilot.model.job import TaskName

if TYPE_CHECKING:
    from pilot.client.dispatcher import Dispatcher

T = TypeVar("T")

THREAD_NAME = "pq-executor"  # of the threads that settle futures


class Future(concurrent.futures.Future[T], Parent):
    """`cancel` and `running` ask the server, which knows if the call has started."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._name: TaskName | None = None
        self._identity = b""  # if its executor has a key
        self._why_unsent: BaseException | None = None  # what the calls that take it fail with
        self._is_argument = False

    @property
    def task(self) -> str | None:
        """Its task, such as `"12.1"`. None if it failed or was canceled before it was sent."""
        name = self._dispatcher.name_of(self)
        return name and f"{name[0]}.{name[1]}"

    def result(self, timeout: float | None = None) -> T:
        value: Any = super().result(timeout)
        return value.read() if type(value) is Unread else value  # type: ignore[no-any-return]

    def cancel(self) -> bool:
        if not self.done():
            self._dispatcher.withdraw((self,))
        return self.cancelled()

    def running(self) -> bool:
        return not self.done() and self._dispatcher.is_running(self)

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        kept = self._dispatcher.with_callbacks
        if self not in kept:
            kept.add(self)
            super().add_done_callback(kept.discard)
        super().add_done_callback(partial(_call_back, fn))

    def _settle_as_canceled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # this wakes `wait` and `as_completed`


def _call_back(callback: Callable[[Any], object], future: object) -> None:
    """The standard future lets `SystemExit` through, which would end all other calls too."""
    try:
        callback(future)
    except BaseException:
        if threading.current_thread().name != THREAD_NAME:
            raise
        log.exception("pq: The callback of a future failed.")
