"""The calls that an executor has sent, and whose results it has yet to get.

It holds their futures weakly. So a call whose future the program has dropped costs one byte.
"""

import threading
from typing import Any
from weakref import WeakValueDictionary

from pilot.client.future import Future
from pilot.model.job import TaskName


class Awaited:
    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock
        self._marks: dict[int, bytearray] = {}  # by job; 1 at the place of each awaited task
        self._futures: WeakValueDictionary[TaskName, Future[Any]] = WeakValueDictionary()
        self._count = 0

    def __bool__(self) -> bool:
        return self._count > 0

    def __contains__(self, name: TaskName) -> bool:
        job, task = name
        return self._marks.get(job, b"")[task : task + 1] == b"\1"

    def add(self, name: TaskName, future: Future[Any]) -> None:
        job, task = future._name = name
        with self._lock:
            marks = self._marks.setdefault(job, bytearray())
            marks += bytes(max(task + 1 - len(marks), 0))
            self._futures[name] = future
            self._count += not marks[task]
            marks[task] = 1

    def future(self, name: TaskName) -> Future[Any] | None:
        return self._futures.get(name)

    def take(self, name: TaskName) -> tuple[bool, Future[Any] | None]:
        """Whether the call was awaited, and its future if that lives. The taker must settle it."""
        with self._lock:
            if name not in self:
                return False, None
            self._marks[name[0]][name[1]] = 0
            self._count -= 1
            return True, self._futures.pop(name, None)

    def jobs(self) -> list[int]:
        """Also those of which no call is awaited at present."""
        return list(self._marks)

    def tasks(self, job: int) -> list[int]:
        return [task for task, mark in enumerate(bytes(self._marks.get(job, b""))) if mark]

    def take_job(self, job: int) -> list[Future[Any]]:
        with self._lock:
            taken = [self.take((job, task))[1] for task in self.tasks(job)]
            self._marks.pop(job, None)
        return [future for future in taken if future is not None]
