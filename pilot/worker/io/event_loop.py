"""A small event loop. asyncio's would cost more per task than all the rest of the worker."""

import contextlib
import heapq
import itertools
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")
Callback = Callable[[], object]


class Timers(Protocol):
    """The part of the loop that tells the time and runs callbacks later."""

    def now(self) -> float: ...
    def soon(self, callback: Callback) -> None: ...
    def after(self, seconds: float, callback: Callback) -> None: ...


class EventLoop:
    """Runs callbacks for descriptors, timers and signals, all in the main thread."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watchers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._ready: deque[Callback] = deque()
        self._handlers: dict[int, Callback] = {}
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)
        self.watch(self._wake_reader, self._woken)

    def watch(self, descriptor: int, callback: Callback, writable: bool = False) -> None:
        """Runs `callback` when the descriptor is ready, or spuriously, so it must not block."""
        events = select.EPOLLIN | select.EPOLLOUT if writable else select.EPOLLIN
        if descriptor in self._watchers:
            self._epoll.modify(descriptor, events)
        else:
            self._epoll.register(descriptor, events)
        self._watchers[descriptor] = callback

    def unwatch(self, descriptor: int) -> None:
        if self._watchers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def now(self) -> float:
        return time.monotonic()

    def soon(self, callback: Callback) -> None:
        self._ready.append(callback)

    def after(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def on_signal(self, number: int, callback: Callback) -> None:
        self._handlers[number] = callback
        signal.signal(number, lambda *_: None)  # the number arrives through the wake-up pipe

    def in_thread(self, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None:
        """Runs `work` in a new thread, and gives its result or exception to `then` in the loop.

        `work` must use absolute paths: starting a task changes the whole process's folder.
        """

        def run() -> None:
            result: T | Exception
            try:
                result = work()
            except Exception as error:
                result = error
            self._ready.append(lambda: then(result))
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"\0")

        threading.Thread(target=run, daemon=True).start()

    def turn(self) -> None:
        """Waits for something to happen, and handles all that has. Needs a timer to be set."""
        timers, ready = self._timers, self._ready
        events = self._epoll.poll(0 if ready else max(timers[0][0] - time.monotonic(), 0))
        # Timers go first, so that after a stall the worker redials before it reads stale orders.
        now = time.monotonic()
        while timers and timers[0][0] <= now:
            heapq.heappop(timers)[2]()
        for descriptor, _ in events:
            if callback := self._watchers.get(descriptor):
                callback()
        for _ in range(len(ready)):
            ready.popleft()()

    def _woken(self) -> None:
        for number in set(os.read(self._wake_reader, 65536)):
            if handler := self._handlers.get(number):
                handler()
