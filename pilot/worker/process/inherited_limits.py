"""Lends the worker's own resource limits to a process that it is starting.

`posix_spawn` cannot set a child's limits, so the worker has them itself until the child exists.
They belong to the whole process, so threads take turns. One whose child then hangs in loading its
program no longer needs its turn, and loses it to the next.
"""

import resource
import threading
from collections.abc import Sequence
from typing import NamedTuple

from pilot.worker.process import procfs
from pilot.worker.process.limits import Change
from pilot.worker.wrappers.calling import RLIMIT_LOCKS

_LOOK_INTERVAL = 0.001


class Turn(NamedTuple):
    thread: int
    mark: int
    changes: Sequence[Change]


class InheritedLimits:
    def __init__(self) -> None:
        self._own_mark = resource.getrlimit(RLIMIT_LOCKS)
        self._can_mark = self._own_mark[1] == resource.RLIM_INFINITY
        self._line, self._taken, self._guard = (threading.Lock() for _ in range(3))
        self._turn: Turn | None = None

    def take(self, turn: Turn) -> None:
        """Waits for the turn, and sets its limits. `give_back` must follow, even if this raises."""
        with self._line:
            while not self._taken.acquire(timeout=_LOOK_INTERVAL):
                self.take_from_hung_thread()
        self._turn = turn
        for change in turn.changes:
            resource.setrlimit(change.resource, change.task)
        if self._can_mark:
            resource.setrlimit(RLIMIT_LOCKS, (turn.mark, resource.RLIM_INFINITY))

    def give_back(self, turn: Turn) -> None:
        with self._guard:
            if self._turn is turn:
                self._turn = None
                resource.setrlimit(RLIMIT_LOCKS, self._own_mark)
                for change in turn.changes:
                    resource.setrlimit(change.resource, change.worker)
                self._taken.release()

    def take_from_hung_thread(self) -> None:
        if (turn := self._turn) and self.unloaded_child(turn.thread, turn.mark):
            self.give_back(turn)

    def unloaded_child(self, thread: int, mark: int) -> int | None:
        """The process that this thread is starting, if it exists and has not loaded its program."""
        for pid in procfs.latest_children(thread):
            if procfs.is_unloaded(pid) and (not self._can_mark or procfs.mark_of(pid) == mark):
                return pid
        return None
