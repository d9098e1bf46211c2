"""Which jobs share a pace: those with the same command, name and options."""

import math
from collections import OrderedDict

from pilot.server.entities.job import Job
from pilot.server.entities.pace import Pace

_REMEMBERED = 4096
_STEP = 1.15


class Paces:
    """It remembers the latest commands, and a job keeps its own pace for as long as it lives."""

    def __init__(self) -> None:
        self._by_command: OrderedDict[int, Pace] = OrderedDict()
        self._rounded: dict[int, Pace] = {}

    def of(self, job: Job) -> Pace | None:
        if job.pace is None and self._by_command:
            job.pace = self._by_command.get(_command(job))
        return job.pace

    def rounded(self, pace: Pace) -> Pace:
        """One of a few that stand for all, so that many commands can share a class."""
        step = math.ceil(math.log(pace.mean, _STEP))
        if step not in self._rounded:
            self._rounded[step] = Pace()
            self._rounded[step].note(_STEP**step, pace.noted)
        return self._rounded[step]

    def note(self, job: Job, seconds: float, now: float) -> None:
        if job.pace is None:
            job.pace = self._by_command.setdefault(_command(job), Pace())
            if len(self._by_command) > _REMEMBERED:
                self._by_command.popitem(last=False)
        job.pace.note(seconds, now)


def _command(job: Job) -> int:
    """A hash, as commands may be long. What a job with entries runs is known to itself alone."""
    record = job.record
    return hash((job.template.id, record.name, record.command, record.entries and job.id))
