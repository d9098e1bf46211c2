"""Confines a bug in the server to the job that triggers it, or else to one step of the turn.

None of this is stored, so a restart tries everything again, with whichever release is installed.
"""

import sqlite3
import traceback
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass

from pilot.protocol.schema import Malformed
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import Run
from pilot.server.entities.task_class import TaskClass

_WHOLE_CLASS_AFTER = 3  # of its jobs; each costs a rebuild of the state
_FIRST_DELAY, _LONGEST_DELAY = 2.0, 60.0
_REPORT = "Please report it, with the traceback from server.log."


@dataclass
class _SetAside:
    error: str
    source: Hashable  # the step or the RPC that met the bug
    drops_runs: bool = False


@dataclass
class _Postponed:
    error: str
    delay: float
    until: float


class Faults:
    """It outlasts the rebuilds of the state."""

    def __init__(self) -> None:
        self.set_aside: dict[int, _SetAside] = {}  # by job; none of these jobs' tasks starts
        self._postponed: dict[Hashable, _Postponed] = {}
        self._blamed_classes: Counter[Hashable] = Counter()

    def blame_job(self, error: Exception, source: Hashable, may_drop_runs: bool) -> bool:
        """Sets aside the job that was being handled. False if that would change nothing.

        If it is set aside already, the bug must lie in its running tasks, which are given up.
        """
        ids, has_changed = self._culprits(error), False
        for job in ids:
            known = self.set_aside.get(job)
            if known is None:
                self.set_aside[job] = _SetAside(_brief(error), source)
                has_changed = True
            elif may_drop_runs and not known.drops_runs:
                known.drops_runs = has_changed = True
        return has_changed

    def acquit(self, source: Hashable) -> None:
        """Frees the jobs that were set aside for the sake of an RPC that has failed even so."""
        for job in [job for job, known in self.set_aside.items() if known.source == source]:
            del self.set_aside[job]

    def forget_jobs_after(self, last_job: int) -> None:
        """Their submission was rolled back, so their ids will go to other jobs."""
        for job in [job for job in self.set_aside if job > last_job]:
            del self.set_aside[job]

    def drops_runs(self, job: int) -> bool:
        return job in self.set_aside and self.set_aside[job].drops_runs

    def postpone(self, step: Hashable, error: Exception, now: float) -> None:
        """For a bug that no job explains: the step is left out, for longer each time."""
        earlier = self._postponed.get(step)
        delay = min(2 * earlier.delay, _LONGEST_DELAY) if earlier else _FIRST_DELAY
        self._postponed[step] = _Postponed(_brief(error), delay, now + delay)

    def resumes_at(self, step: Hashable) -> float:
        return self._postponed[step].until if step in self._postponed else 0.0

    def of_job(self, job: int) -> str | None:
        """Why the job is set aside, if it is."""
        if job not in self.set_aside:
            return None
        return (
            f"it is set aside, as it triggered a bug in pq ({self.set_aside[job].error}). "
            f"`pq server restart` tries it again, and `pq cancel {job}` ends it. {_REPORT}"
        )

    def warnings(self, unended: Container[int], now: float) -> Iterator[str]:
        for job in self.set_aside:
            if job in unended:
                yield f"Job {job} is set aside, as it triggered a bug in pq. See `pq why {job}`."
        for step, postponed in self._postponed.items():
            if now < postponed.until:
                what = step if isinstance(step, str) else "hearing one worker"
                yield f"A bug in pq is holding up {what} ({postponed.error}). {_REPORT}"

    def _culprits(self, error: Exception) -> list[int]:
        """The job that the innermost function was working on, going by its variables.

        Reading the traceback costs nothing until a bug strikes, and covers all of the code.
        """
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for name in ("task", "run", "job", "task_class", "self"):
                match frame.f_locals.get(name):
                    case Job(id=job) | Task(job=Job(id=job)) | Run(task=Task(job=Job(id=job))):
                        return [job]
                    case TaskClass() as task_class if task_class.first_job:
                        return self._jobs_of(task_class)
        return []

    def _jobs_of(self, task_class: TaskClass) -> list[int]:
        key = (task_class.request, task_class.priority)
        self._blamed_classes[key] += 1
        if self._blamed_classes[key] > _WHOLE_CLASS_AFTER:
            return task_class.waiting_jobs()
        return [task_class.first_job]


def is_bug(error: Exception) -> bool:
    """False for a failure of the store or the machine, for which no job is to blame."""
    return not isinstance(error, sqlite3.Error | MemoryError | Malformed)


def _brief(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
