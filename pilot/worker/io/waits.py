"""What runs wait for on the user's file system, where any path can take long, or for ever.

A run that has waited for some seconds is *stalled*, which the server is told. After its patience,
the wait is given up with a `LaunchError`. A thread that it leaves behind stops at its next `touch`.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from pilot.protocol.messages import SHORT_OF_FILES, SHORT_ON_NODE
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import LaunchError

T = TypeVar("T")

PATIENCE = 30.0
STALL = 3.0
_TELLING = 4

_local = threading.local()
_left_behind: set["Wait"] = set()  # stalled, and then given up; their threads are still stuck


class _GivenUp(Exception):
    pass


class Wait:
    __slots__ = (
        "explain",
        "is_left",
        "is_over",
        "path",
        "patience",
        "run",
        "since",
        "then",
        "undo",
    )

    def __init__(
        self,
        run: int,
        then: Callable[[Any], object],
        undo: Callable[[Any], object] | None,
        patience: float,
    ) -> None:
        self.run, self.then, self.undo, self.patience = run, then, undo, patience
        self.path = ""
        self.since = time.monotonic()
        self.is_over = self.is_left = False  # the latter if it was dropped or given up
        self.explain: Callable[[], LaunchError] | None = None

    def restart(self) -> None:
        """There has been progress."""
        self.since = time.monotonic()

    def error(self) -> LaunchError:
        if self.explain:
            return self.explain()
        if self.path:
            return unanswered(self.path)
        return LaunchError("start a thread", "too many processes run there", SHORT_ON_NODE)


def unanswered(path: str) -> LaunchError:
    return LaunchError(f"reach {path}", "its file system does not answer", SHORT_OF_FILES)


def touch(path: str) -> None:
    """Call this before each step that may block, with its path. It acts within `Waits.work`."""
    wait: Wait | None = getattr(_local, "wait", None)
    if wait is None:
        return
    if wait.is_over:
        raise _GivenUp
    if _left_behind and _is_known_to_hang(path):
        raise unanswered(path)
    wait.path, wait.since = path, time.monotonic()


def _is_known_to_hang(path: str) -> bool:
    """One stuck thread is enough to tell when a path answers again.

    Several that got stuck lately speak for their common folder, or many jobs with a folder each
    would take turns at blocking all slots.
    """
    stuck, lately = tuple(_left_behind), time.monotonic() - 4 * PATIENCE
    recent = {wait.path for wait in stuck if wait.since > lately and wait.path.startswith("/")}
    if len(recent) >= _TELLING and path.startswith(os.path.commonpath(list(recent)) + "/"):
        return True
    return any(wait.path == path for wait in stuck)


class Waits:
    """`then` gets a wait's result or a `LaunchError`, once, unless the wait is dropped.

    `undo` gets the result or exception of a wait that was dropped or given up before.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._by_run: dict[int, list[Wait]] = {}

    @staticmethod
    @cache
    def of(loop: EventLoop) -> "Waits":
        return Waits(loop)

    def work(
        self,
        run: int,
        work: Callable[[], T],
        then: Callable[[T | LaunchError], object],
        undo: Callable[[T | Exception], object] | None = None,
    ) -> Wait:
        """Waits for `work`, which runs outside the loop and may raise `LaunchError`."""
        wait = self.begin(run, then, undo)
        self._loop.in_thread(partial(_do, wait, work), partial(self.finish, wait))
        return wait

    def begin(
        self,
        run: int,
        then: Callable[[Any], object],
        undo: Callable[[Any], object] | None = None,
        patience: float = PATIENCE,
    ) -> Wait:
        """Waits for a call of `finish`. Set the wait's `path` or `explain`."""
        wait = Wait(run, then, undo, patience)
        self._by_run.setdefault(run, []).append(wait)
        return wait

    def finish(self, wait: Wait, result: object = None) -> None:
        if wait.is_over:
            _left_behind.discard(wait)
            if wait.undo:
                wait.undo(result)
            return
        self._remove(wait)
        if isinstance(result, OSError):
            result = LaunchError(f"use {result.filename or wait.path or 'its files'}", result)
        elif isinstance(result, Exception) and not isinstance(result, LaunchError):
            raise result
        then = wait.then
        del wait.then  # it may refer to the wait, and such a cycle would hold on to the whole run
        then(result)

    def drop(self, run: int) -> None:
        for wait in tuple(self._by_run.get(run, ())):
            self._abandon(wait)

    def hurry(self, run: int) -> None:
        """The run is being ended, so its present waits get only a few more seconds."""
        for wait in self._by_run.get(run, ()):
            wait.patience = min(wait.patience, time.monotonic() - wait.since + STALL)

    def postpone(self, seconds: float) -> None:
        """The worker itself has not run for so long."""
        for waits in self._by_run.values():
            for wait in waits:
                wait.since += seconds

    def review(self, now: float) -> dict[int, str]:
        """Gives up the waits that are overdue. Returns what each stalled run waits for."""
        stalled = {}
        for wait in [w for waits in self._by_run.values() for w in waits if now - w.since > STALL]:
            if wait.is_over:
                continue
            if now - wait.since > wait.patience:
                self._abandon(wait)
                wait.then(wait.error())
            else:
                stalled[wait.run] = str(wait.error())
        return stalled

    def _abandon(self, wait: Wait) -> None:
        self._remove(wait)
        wait.is_left = True
        if wait.path and time.monotonic() - wait.since > STALL:
            _left_behind.add(wait)

    def _remove(self, wait: Wait) -> None:
        wait.is_over = True
        waits = self._by_run[wait.run]
        waits.remove(wait)
        if not waits:
            del self._by_run[wait.run]


def _do(wait: Wait, work: Callable[[], T]) -> T:
    if wait.is_over:
        raise _GivenUp
    _local.wait = wait
    try:
        return work()
    finally:
        _local.wait = None
