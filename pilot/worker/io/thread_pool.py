"""Threads for work that may block. They count against `ulimit -u`, so they are kept few."""

import resource
import threading
import time
from collections import deque
from collections.abc import Callable

from pilot.protocol.process_limit import start_thread

_FEWEST = 2
_MOST = 512
_SHARE_OF_THE_LIMIT = 8  # an eighth; the rest is for tasks
_IDLE_SECONDS = 2.0
_WAIT_TO_GROW = 0.004
_WAIT_BEYOND_MOST = 1.0  # all threads may be stuck for good


class ThreadPool:
    """Work that finds no thread waits for one. Call `grow` every few milliseconds meanwhile."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[float, Callable[[], object]]] = deque()
        self._idle: list[threading.Lock] = []  # each thread's bell; the latest is woken first
        self._count = 0
        self._last_taken = 0.0
        limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        is_limited = limit != resource.RLIM_INFINITY
        self._most = min(limit // _SHARE_OF_THE_LIMIT, _MOST) if is_limited else _MOST
        self._add(_FEWEST)

    @property
    def has_idle_thread(self) -> bool:
        return len(self._idle) > len(self._queue)

    @property
    def has_waiting_work(self) -> bool:
        return bool(self._queue)

    def put(self, work: Callable[[], object]) -> None:
        with self._lock:
            self._queue.append((time.monotonic(), work))
            if self._idle:
                self._idle.pop().release()

    def grow(self) -> None:
        """Doubles the threads at most, if work has been waiting."""
        now = time.monotonic()
        with self._lock:
            if not self._queue or now - self._queue[0][0] < _WAIT_TO_GROW:
                return
            waited = now - max(self._last_taken, self._queue[0][0])
            room = max(self._most - self._count, waited > _WAIT_BEYOND_MOST)
            wanted = min(len(self._queue), max(self._count, 1), room)
        self._add(wanted)

    def _add(self, count: int) -> None:
        for _ in range(count):
            if not start_thread(self._serve):
                return
            with self._lock:
                self._count += 1

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while work := self._next(bell):
            work()
            del work  # or an idle thread would keep all that it refers to

    def _next(self, bell: threading.Lock) -> Callable[[], object] | None:
        while True:
            with self._lock:
                if self._queue:
                    self._last_taken = time.monotonic()
                    return self._queue.popleft()[1]
                self._idle.append(bell)
            while not bell.acquire(timeout=_IDLE_SECONDS):
                if self._count > _FEWEST and not _may_have_children():
                    with self._lock:
                        if bell in self._idle and self._count > _FEWEST:
                            self._idle.remove(bell)
                            self._count -= 1
                            return None


def _may_have_children() -> bool:
    """A thread must outlive its children, since some, as Apptainer, ask to be killed with it."""
    try:
        with open("/proc/thread-self/children", "rb", buffering=0) as file:
            return bool(file.read(1))
    except OSError:
        return True
