"""What `Lifecycle` leaves for `TaskParents` and `CallParents` to follow up."""

from collections import deque

from pilot.model.job import TaskName
from pilot.protocol.views import CallResult
from pilot.server.entities.job import Job, Task


class TaskNews:
    def __init__(self) -> None:
        # By job and task, the jobs that come after it. Those under None come `--after-each`.
        self.children: dict[int, dict[int | None, set[int]]] = {}
        self.jobs: deque[Job] = deque()  # that come after tasks, and have been opened or have ended
        self.ended: dict[int, list[int] | None] = {}  # tasks by job; None if they are too many
        self.call_children: dict[TaskName, list[Task]] = {}  # the calls that take its result
        self.ended_calls: deque[tuple[int, CallResult, list[Task]]] = deque()  # with job and those

    def add_call(self, job: int, result: CallResult) -> None:
        if children := self.call_children.pop((job, result.task), None):
            self.ended_calls.append((job, result, children))

    def add(self, job: int, task: int | None) -> None:
        """This task of a job in `children` has ended. None stands for any number."""
        if task is None:
            self.ended[job] = None
        elif (tasks := self.ended.setdefault(job, [])) is not None:
            tasks.append(task)
