"""The future of one function call."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from pilot.client.background import log
from pilot.client.packing import Parent
from pilot.client.results import Unread
from pilot.model.errors import ServerUnavailable
from pilot.model.job import TaskName

if TYPE_CHECKING:
    from pilot.client.dispatcher import Dispatcher

T = TypeVar("T")

THREAD_NAME = "pq-executor"  # of the threads that settle futures


class _Condition(threading.Condition):
    """Ctrl-C in the Python code of the standard `with` leaves it locked, and the executor stuck."""

    if not TYPE_CHECKING:
        __enter__ = property(attrgetter("_lock.__enter__"))
        __exit__ = property(attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[T], Parent):
    """`cancel` and `running` ask the server, which knows if the call has started."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        super().__init__()
        self._condition.__class__ = _Condition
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
        self._check_wait(timeout)
        value: Any = super().result(timeout)
        if self._exception is not None:  # before Python 3.13, one that is false is not raised
            raise self._exception
        return value.read() if type(value) is Unread else value  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait(timeout)
        return super().exception(timeout)

    def cancel(self) -> bool:
        if not self.done():
            with contextlib.suppress(ServerUnavailable):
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

    def _check_wait(self, timeout: float | None) -> None:
        if timeout is None and not self.done():
            self._dispatcher.refuse_endless_wait()

    def _settle_as_canceled(self) -> None:
        """Both the thread that cancels a call and the executor's own do this."""
        try:
            super().cancel()
        finally:
            with self._condition:
                if self._state == concurrent.futures._base.CANCELLED:
                    self.set_running_or_notify_cancel()  # this wakes `wait` and `as_completed`

    def _settle_as_failed(self, error: BaseException) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # it was just canceled
            self.set_exception(error)


def _call_back(callback: Callable[[Any], object], future: object) -> None:
    """The standard future lets `SystemExit` through, which would end all other calls too."""
    try:
        callback(future)
    except BaseException:
        if threading.current_thread().name != THREAD_NAME:
            raise
        log.exception("pq: The callback of a future failed.")
