"""How many waiting tasks the busy slots of live workers will take within a horizon."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from pilot.server.entities.pace import Pace
from pilot.server.entities.run import Slot
from pilot.server.entities.task_class import TaskClass
from pilot.server.queueing.eligibility import can_serve
from pilot.server.queueing.lending import is_worth_lending

_FIRST_LOOK = 2.0  # seconds in which tasks of unknown length may yet prove short
_SHORTEST = 0.001
_SAMPLED_SLOTS = 64


class Openings:
    """Those of the classes that differ in their pace alone, and so follow each other on a slot."""

    def __init__(
        self, classes: Sequence[TaskClass], horizon: float, idle_timeout: float, now: float
    ) -> None:
        self._now, self._until = now, now + horizon
        self._horizon = horizon
        self._weight = max(sum(len(each.slots) for each in classes) / _SAMPLED_SLOTS, 1.0)
        sample = list(_sample(classes, self._weight))
        ages: dict[Pace | None, list[float]] = defaultdict(list)
        for slot in sample:
            ages[self._pace_on(slot)].append(now - (slot.runs[0].started or now))
        self._ages = {pace: sum(each) / len(each) for pace, each in ages.items()}
        self._busy = {slot: self._length(self._pace_on(slot), slot.task_class) for slot in sample}
        first_look = min(_FIRST_LOOK, idle_timeout / 20)
        self._too_early_until = now + first_look - max(ages.get(None, [math.inf]))
        self._left = 1.0  # the part that earlier classes have not taken

    def too_early_until(self, task_class: TaskClass) -> float:
        """Until when its tasks get the benefit of the doubt, as none has run for long."""
        return self._too_early_until if self._pace_in(task_class) is None else -math.inf

    def length(self, task_class: TaskClass) -> float:
        """How long one of its waiting tasks will take. It may be infinite."""
        return self._length(self._pace_in(task_class), task_class)

    def take(self, task_class: TaskClass) -> float:
        """How many of the class's tasks will start. Ask in the order in which classes start."""
        length, most = self.length(task_class), 0.0
        for slot, busy in self._busy.items() if self._left else ():
            if self._will_serve(slot, task_class):
                in_time = min(self._horizon / busy, 1.0)
                most += self._weight * (in_time + max(self._horizon - busy, 0.0) / length)
        taken = min(most * self._left, task_class.waiting)
        self._left = max(self._left - taken / most, 0.0) if taken else self._left
        return taken

    def _will_serve(self, slot: Slot, task_class: TaskClass) -> bool:
        worker = slot.worker
        if not (worker.is_usable and can_serve(task_class, worker, self._until)):
            return False
        is_lent = task_class.is_smaller_than(worker.kind)
        return not is_lent or is_worth_lending(task_class, worker.group, self._now)

    def _pace_on(self, slot: Slot) -> Pace | None:
        return slot.runs[0].task.job.pace or self._pace_in(slot.task_class)

    def _pace_in(self, task_class: TaskClass) -> Pace | None:
        """A line of jobs without a pace counts at its own speed, while it keeps that up."""
        line = task_class.turnover
        return task_class.pace or (line if line.explains(self._now - line.noted) else None)

    def _length(self, pace: Pace | None, task_class: TaskClass) -> float:
        age = self._ages.get(pace, 0.0)
        if pace and pace.explains(age):
            return max(pace.mean, age, _SHORTEST)
        return max(task_class.request.time or math.inf, _SHORTEST)


def _sample(classes: Sequence[TaskClass], weight: float) -> Iterator[Slot]:
    """One slot for every `weight`, and from each class its share."""
    passed = 0
    for task_class in classes:
        before, passed = passed, passed + len(task_class.slots)
        yield from islice(task_class.slots, round(passed / weight) - round(before / weight))
