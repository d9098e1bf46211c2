"""Threads for work that may hang, on a host that may refuse to start one."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from pilot.protocol.process_limit import start_thread

_IDLE = 30.0  # seconds after which a thread ends, unless it is the last


class Threads(ThreadPoolExecutor):  # the one type that asyncio accepts
    """Work for which no thread can be started waits for a free one, or for `start_missing`.

    A thread that hangs does not hold up the process's exit.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self.is_starved = False
        self._most = most
        self._change = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._alive = self._busy = 0

    def submit(self, work: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._change:
            self._waiting.append((future, partial(work, *args, **keywords)))
            self._change.notify()
        self.start_missing()
        return future

    def start_missing(self) -> None:
        with self._change:
            while self._alive < min(self._busy + len(self._waiting), self._most):
                if not start_thread(self._serve):
                    self.is_starved = True
                    return
                self._alive += 1
            self.is_starved = False

    def _serve(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        with self._change:
            while not self._change.wait_for(lambda: self._waiting, _IDLE):
                if self._alive > 1:
                    self._alive -= 1
                    return False
            future, work = self._waiting.popleft()
            if not future.set_running_or_notify_cancel():
                return True
            self._busy += 1
        try:
            tell = partial(future.set_result, work())
        except Exception as error:
            tell = partial(future.set_exception, error)
        with self._change:
            self._busy -= 1
        tell()
        return True
