"""Function calls that take the results of others as arguments.

Such a call is an object from the start, and is *unready* until its parents have finished. Only its
entry names them, so a new server finds them there again.
"""

from collections import deque

from pilot.model.job import CANCELED, DEPENDENCY, FINISHED, TaskName
from pilot.protocol.calls import Packed
from pilot.protocol.views import CallResult
from pilot.server.entities.job import Job, Task
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.slices import Slicer
from pilot.server.store.records import Outcome


class CallParents:
    def __init__(self, lookup: JobLookup, lifecycle: Lifecycle, slicer: Slicer) -> None:
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._slicer = slicer
        self._children = lifecycle.task_news.call_children
        self._ended = lifecycle.task_news.ended_calls
        self._unreviewed: deque[tuple[Task, int]] = deque()  # from this parent of theirs on

    @property
    def is_busy(self) -> bool:
        return bool(self._ended or self._unreviewed)

    def follow(self, task: Task) -> None:
        """Takes on an unready call."""
        self._unreviewed.append((task, 0))

    def of(self, job: Job, task: int) -> tuple[TaskName, ...]:
        entry = self._lookup.entry(job, task)
        return Packed.read(entry).parents if job.lease and isinstance(entry, bytes) else ()

    def advance(self, now: float) -> None:
        """One slice."""
        left = self._slicer.units
        while left > 0 and self.is_busy:
            if self._unreviewed:
                left -= self._review(*self._unreviewed.popleft(), now)
            else:
                self._tell_next_child(now)
                left -= 1

    def _review(self, task: Task, first: int, now: float) -> int:
        """Looks up a slice's worth of its parents, and returns how many."""
        if not _is_waiting(task):
            return 1
        parents, stop = self.of(task.job, task.id), first + self._slicer.units
        if not first:
            task.unfinished_parents = len(parents)
        for parent in parents[first:stop]:
            if result := self._lookup.call_result(*parent):
                self._tell(task, parent[0], result, now)
            elif parent[0] in self._lookup.unended:
                self._children.setdefault(parent, []).append(task)
            elif _is_waiting(task):
                message = f"Job {parent[0]}, whose result it takes, has been forgotten"
                outcome = Outcome(CANCELED, DEPENDENCY, ended=now, message=message)
                self._lifecycle.finish(task, outcome, now)
        if stop < len(parents):
            self._unreviewed.append((task, stop))
        return 1 + len(parents[first:stop])

    def _tell_next_child(self, now: float) -> None:
        job, result, children = self._ended[0]
        task = children.pop()
        if not children:
            self._ended.popleft()
        self._tell(task, job, result, now)

    def _tell(self, task: Task, job: int, parent: CallResult, now: float) -> None:
        if not _is_waiting(task):
            return
        if parent.state == FINISHED:
            task.unfinished_parents -= 1
            if not task.unfinished_parents:
                task.is_unready = False
                self._lifecycle.let_wait(task)
            return
        # Its value names the call where the failure began, whose exception is the cause.
        is_passed_on = parent.reason == DEPENDENCY and parent.value
        value = parent.value if is_passed_on else Packed(b"", (), ((job, parent.task),)).to_bytes()
        self._lifecycle.finish(task, Outcome(CANCELED, DEPENDENCY, ended=now), now, value)


def _is_waiting(task: Task) -> bool:
    return task.id in task.job.tasks
