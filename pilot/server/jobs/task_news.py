"""What `Lifecycle` leaves for `TaskParents` to follow up."""

from collections import deque

from pilot.server.entities.job import Job


class TaskNews:
    def __init__(self) -> None:
        # By job and task, the jobs that come after it. Those under None come `--after-each`.
        self.children: dict[int, dict[int | None, set[int]]] = {}
        self.jobs: deque[Job] = deque()  # that come after tasks, and have been opened or have ended
        self.ended: dict[int, list[int] | None] = {}  # tasks by job; None if they are too many

    def add(self, job: int, task: int | None) -> None:
        """This task of a job in `children` has ended. None stands for any number."""
        if task is None:
            self.ended[job] = None
        elif (tasks := self.ended.setdefault(job, [])) is not None:
            tasks.append(task)
