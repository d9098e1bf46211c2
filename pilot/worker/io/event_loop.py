"""A small event loop. asyncio's would cost more per task than all the rest of the worker.

Work that may block runs in a pool of threads. Handing each piece to a thread would slow short tasks
down, though. So while that work is quick, the main thread *lends* the loop to one of the pool's,
which does the work between two callbacks. If a piece takes long, the main thread takes the loop
back and goes on without that thread. Only one thread runs callbacks at any time.
"""

import contextlib
import heapq
import itertools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol, TypeVar

from pilot.worker.io.signal_file import SignalFile
from pilot.worker.io.thread_pool import ThreadPool

T = TypeVar("T")
Callback = Callable[[], object]

_LOOK_INTERVAL = 0.02  # a piece of work holds up the loop for twice this at most
_SLOW = 0.003  # seconds for the mean piece, beyond which threads get more done
_LOAN_PAUSE = 1.0  # after slow work, and before a loan without work ends
_GROW_INTERVAL = 0.005
_MOST_IN_A_ROW = 64


class Timers(Protocol):
    """The part of the loop that tells the time and runs callbacks later."""

    def now(self) -> float: ...

    def soon(self, callback: Callback) -> None: ...

    def after(self, seconds: float, callback: Callback) -> None: ...


class _Loan:
    """Whoever holds `lock` may run the loop. The borrower lets go of it for each piece of work."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()
        self.pieces = 0
        self.returned = threading.Event()
        self.error: BaseException | None = None


class EventLoop:
    """Runs callbacks for descriptors, timers and signals, one at a time."""

    def __init__(self, signals: Collection[int]) -> None:
        """Each of the `signals` needs an `on_signal` before `run`."""
        self._signals = SignalFile(signals)
        self._epoll = select.epoll()
        self._watchers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._ready: deque[Callback] = deque()
        self._handlers: dict[int, Callback] = {}
        self._pool = ThreadPool()
        self._work: deque[tuple[Callable[[], Any], Callable[[Any], object]]] = deque()
        self._next_loan = 0.0
        self._is_done = False
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake_reader, partial(os.read, self._wake_reader, 65536))
        self.watch(self._signals.descriptor, self._signalled)

    def watch(self, descriptor: int, callback: Callback, writable: bool = False) -> None:
        """Runs `callback` when the descriptor is ready, or spuriously, so it must not block."""
        events = select.EPOLLIN | select.EPOLLOUT if writable else select.EPOLLIN
        if descriptor in self._watchers:
            self._epoll.modify(descriptor, events)
        else:
            self._epoll.register(descriptor, events)
        self._watchers[descriptor] = callback

    def watch_for_room(self, descriptor: int, callback: Callback) -> None:
        """Like `watch`, but only for writing, and only if it is not watched yet."""
        if descriptor not in self._watchers:
            self._epoll.register(descriptor, select.EPOLLOUT)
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

    def in_thread(
        self, work: Callable[[], T], then: Callable[[T | Exception], object], is_long: bool = False
    ) -> None:
        """Runs `work` later, and gives its result or exception to `then` in the loop.

        `is_long` says that it will surely block.
        """
        self._work.append((work, then))
        if is_long:
            self._next_loan = time.monotonic() + _LOAN_PAUSE

    def run(self, after_turn: Callable[[], bool]) -> None:
        """Runs callbacks, and `after_turn` after each batch of them, until that returns True.

        A timer must be set at all times.
        """
        pool, self._is_done = self._pool, after_turn()
        while not self._is_done:
            if self._work and pool.has_idle_thread and time.monotonic() >= self._next_loan:
                self._lend(after_turn)
                self._is_done = self._is_done or after_turn()
                continue
            while self._work:
                pool.put(partial(self._do_and_post, *self._work.popleft()))
            pool.grow()
            self._turn(_GROW_INTERVAL if pool.has_waiting_work else None)
            self._is_done = after_turn()

    def _lend(self, after_turn: Callable[[], bool]) -> None:
        loan, seen = _Loan(), -1
        self._pool.put(partial(self._borrow, loan, after_turn))
        while not loan.returned.wait(_LOOK_INTERVAL):
            self._pool.grow()  # other work may have taken the idle thread
            if loan.pieces == seen and loan.lock.acquire(blocking=False):
                self._next_loan = time.monotonic() + _LOAN_PAUSE
                return
            seen = loan.pieces
        if loan.error:
            raise loan.error

    def _borrow(self, loan: _Loan, after_turn: Callable[[], bool]) -> None:
        try:
            if not self._run_borrowed(loan, after_turn):
                return
        except BaseException as error:
            loan.error = error
        loan.returned.set()

    def _run_borrowed(self, loan: _Loan, after_turn: Callable[[], bool]) -> bool:
        """False if the main thread has taken the loop back."""
        clock, mean = time.monotonic, 0.0
        last_work = clock()
        while not self._is_done and self._next_loan <= clock() < last_work + _LOAN_PAUSE:
            if not self._work:
                self._turn()
                self._is_done = after_turn()
                continue
            for _ in range(_MOST_IN_A_ROW):
                began = clock()
                if not self._work or began < self._next_loan:
                    break
                work, then = self._work.popleft()
                loan.pieces += 1
                loan.lock.release()
                result = _result_of(work)
                if not loan.lock.acquire(blocking=False):
                    self._post(partial(then, result))
                    return False
                last_work = clock()
                mean += (last_work - began - mean) / 16
                if mean > _SLOW:
                    self._next_loan = last_work + _LOAN_PAUSE
                self._ready.append(partial(then, result))
            self._run_ready()  # in a row, since each start of a process empties the CPU's caches
            if self._work:
                self._turn(0)
            self._is_done = after_turn()
        return True

    def _do_and_post(self, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None:
        self._post(partial(then, _result_of(work)))

    def _post(self, callback: Callback) -> None:
        """From any thread."""
        self._ready.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"\0")

    def _turn(self, longest: float | None = None) -> None:
        """Waits for something to happen, and handles all that has."""
        timers, ready = self._timers, self._ready
        seconds = 0 if ready else max(timers[0][0] - time.monotonic(), 0)
        events = self._epoll.poll(seconds if longest is None else min(seconds, longest))
        # Timers go first, so that after a stall the worker redials before it reads stale orders.
        now = time.monotonic()
        while timers and timers[0][0] <= now:
            heapq.heappop(timers)[2]()
        for descriptor, _ in events:
            if callback := self._watchers.get(descriptor):
                callback()
        self._run_ready()

    def _run_ready(self) -> None:
        for _ in range(len(self._ready)):
            self._ready.popleft()()

    def _signalled(self) -> None:
        for number in self._signals.take():
            self._handlers[number]()


def _result_of(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except Exception as error:
        return error
