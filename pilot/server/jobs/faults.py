"""Confines a bug in the server to the job that triggers it, or else to one step of the turn.

None of this is stored, so a restart tries everything again, with whichever release is installed.
"""

import sqlite3
import traceback
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field

from pilot.protocol.schema import Malformed
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import Run
from pilot.server.entities.task_class import TaskClass

BUG = "bug"  # the reason of a task that was canceled because of one

_ONE_BY_ONE = 3  # jobs of a class, or tasks of a job; each costs a rebuild of the state
_FIRST_DELAY, _LONGEST_DELAY = 2.0, 60.0
_REPORT = "Please report it, with the traceback from server.log."


@dataclass
class SetAside:
    """A job none of whose tasks may start. If the bug recurs, its running tasks are ended."""

    error: str
    source: Hashable  # the step or the RPC that met the bug
    ends_tasks: set[int] = field(default_factory=set)  # first those in which the bug was met
    ends_all: bool = False  # then all of them
    drops_runs: bool = False  # and if that fails too, their runs are not even loaded
    resists_cancel: bool = False

    def escalate(self, task: int | None) -> bool:
        """Goes one step further than before. False if there is none left."""
        if self.ends_all:
            was_dropping, self.drops_runs = self.drops_runs, True
            return not was_dropping
        if task is None or task in self.ends_tasks or len(self.ends_tasks) >= _ONE_BY_ONE:
            self.ends_all = True
        else:
            self.ends_tasks.add(task)
        return True


@dataclass
class _Postponed:
    error: str
    delay: float
    until: float


class Faults:
    """It outlasts the rebuilds of the state."""

    def __init__(self) -> None:
        self.set_aside: dict[int, SetAside] = {}  # by job
        self._postponed: dict[Hashable, _Postponed] = {}
        self._blamed_classes: Counter[Hashable] = Counter()

    def blame_step(self, error: Exception, step: Hashable) -> bool:
        """Sets aside the job that was being handled. False if that would change nothing."""
        jobs, task = self._culprits(error)
        if self._set_aside(jobs, error, step):
            return True
        return sum(self.set_aside[job].escalate(task) for job in jobs) > 0

    def blame_rpc(self, error: Exception, rpc: Hashable, is_cancel: bool) -> bool:
        """Like `blame_step`, but it ends no task. A `cancel` goes on without the job."""
        jobs, _ = self._culprits(error)
        if self._set_aside(jobs, error, rpc):
            return True
        newly = [job for job in jobs if is_cancel and not self.set_aside[job].resists_cancel]
        for job in newly:
            self.set_aside[job].resists_cancel = True
        return bool(newly)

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

    def resists_cancel(self, job: int) -> bool:
        return job in self.set_aside and self.set_aside[job].resists_cancel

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
        known = self.set_aside[job]
        killed = "Its running tasks were killed. " if known.drops_runs else ""
        cancel = "" if known.resists_cancel else f", and `pq cancel {job}` ends it"
        return (
            f"it is set aside, as it triggered a bug in pq ({known.error}). {killed}"
            f"`pq server restart` tries it again{cancel}. {_REPORT}"
        )

    def warnings(self, unended: Container[int], now: float) -> Iterator[str]:
        for job in self.set_aside:
            if job in unended:
                yield f"Job {job} is set aside, as it triggered a bug in pq. See `pq why {job}`."
        for step, postponed in self._postponed.items():
            if now < postponed.until:
                what = step if isinstance(step, str) else "hearing one worker"
                yield f"A bug in pq is holding up {what} ({postponed.error}). {_REPORT}"

    def _set_aside(self, jobs: list[int], error: Exception, source: Hashable) -> bool:
        """Whether any of them was not set aside yet."""
        new = {job: SetAside(_brief(error), source) for job in jobs if job not in self.set_aside}
        self.set_aside.update(new)
        return bool(new)

    def _culprits(self, error: Exception) -> tuple[list[int], int | None]:
        """The jobs, and maybe the task, that the innermost function was working on.

        They are found among its variables. That costs nothing until a bug strikes, and covers
        all of the server's code.
        """
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for name in ("task", "run", "job", "way", "task_class", "self"):
                match frame.f_locals.get(name):
                    case (Task() as task) | Run(task=task):
                        return [task.job.id], task.id
                    case Job(id=job):
                        return [job], None
                    case TaskClass() as task_class if task_class.first_job:
                        return self._jobs_of(task_class), None
        return [], None

    def _jobs_of(self, task_class: TaskClass) -> list[int]:
        key = (task_class.request, task_class.priority)
        self._blamed_classes[key] += 1
        if self._blamed_classes[key] > _ONE_BY_ONE:
            return task_class.waiting_jobs()
        return [task_class.first_job]


def is_bug(error: Exception) -> bool:
    """False for a failure of the store or the machine, for which no job is to blame."""
    return not isinstance(error, sqlite3.Error | MemoryError | Malformed)


def _brief(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
