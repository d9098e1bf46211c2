"""Counters: resources such as licences, which the server counts over all nodes.

One task's worth of each is kept for the first class in line that needs it. Otherwise small tasks
could starve a large one, or take what an allocation has been bought to use.
"""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from pilot.model.matching import Request

if TYPE_CHECKING:
    from pilot.server.entities.task_class import TaskClass


class Counters:
    def __init__(self, could_run: Callable[["TaskClass"], bool]) -> None:
        """Nothing is kept for a class unless it `could_run`."""
        self.totals: dict[str, int] = {}  # in parts
        self.used: Counter[str] = Counter()
        self.classes: dict[TaskClass, None] = {}  # those that need any
        self.unprovided: set[TaskClass] = set()  # the last plan gave what is free to others
        self._could_run = could_run
        self._first: dict[str, TaskClass] | None = None

    def adjust(self, request: Request, sign: int) -> None:
        """A run begins (1) or ends (-1). Its other resources may become counters meanwhile."""
        for name, amount in (*request.counters, *request.resources):
            self.used[name] += sign * amount
        self.reorder()

    def reorder(self) -> None:
        """Another class may be first in line now."""
        self._first = None

    def free(self, name: str) -> int:
        return self.totals.get(name, 0) - self.used[name]

    def kept_for(self, name: str, other_than: "TaskClass") -> "TaskClass | None":
        if self._first is None:
            self._first = {}
            waiting = (each for each in self.classes if each.own_headroom > 0)
            for each in sorted(filter(self._could_run, waiting), key=place_in_line):
                for needed, _ in each.request.counters:
                    self._first.setdefault(needed, each)
        first = self._first.get(name)
        return None if first is None or first.first is other_than.first else first

    def available(self, name: str, task_class: "TaskClass") -> int:
        first = self.kept_for(name, other_than=task_class)
        return self.free(name) - (dict(first.request.counters)[name] if first else 0)

    def room(self, task_class: "TaskClass") -> int:
        """How many more tasks of the class they allow."""
        needs = task_class.request.counters
        return min(self.available(name, task_class) // amount for name, amount in needs)


def place_in_line(task_class: "TaskClass") -> tuple[int, int, int]:
    return -task_class.priority, task_class.first_job, task_class.request.alternative
