"""Words for work that a shortage, a file system or a doubtful node holds back."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from pilot.model.units import counted, format_duration
from pilot.server.entities.job import Job, Task
from pilot.server.entities.throttle import Throttle
from pilot.server.state import State

_MOST_SHOWN = 5
_MOST_EXAMINED = 1000


def warnings(state: State) -> Iterator[str]:
    by_reason: dict[str, list[Job]] = defaultdict(list)
    for job in state.throttles.jobs:
        if job.throttle and job.waiting:
            by_reason[job.throttle.reason].append(job)
    for reason, jobs in islice(by_reason.items(), _MOST_SHOWN):
        others = f" and {counted(len(jobs) - 1, 'other')} are" if len(jobs) > 1 else " is"
        yield f"Job {jobs[0].id}{others} held back. {reason} pq keeps trying."
    for worker in islice(state.throttles.workers, _MOST_SHOWN):
        if worker.throttle and not worker.is_gone:
            yield f"Worker {worker.id} is {slowed(worker.throttle)}"
    stalled = (
        (run, cause)
        for worker in state.registry.workers.values()
        for number, cause in islice(worker.stalled.items(), 1)
        if (run := worker.runs.get(number))
    )
    for run, cause in islice(stalled, _MOST_SHOWN):
        yield f"Job {run.task.job.id} is stalled. {cause} See `pq why {run.task.job.id}`."


def slowed(throttle: Throttle) -> str:
    return f"held back to {counted(throttle.most, 'task')} at a time. {throttle.reason}"


def details(job: Job, task: Task | None) -> Iterator[str]:
    """Of one task, or else of the whole job."""
    tasks = [task] if task else islice(job.tasks.values(), _MOST_EXAMINED)
    stalled = [(each, each.run.stall) for each in tasks if each.run and each.run.stall]
    for each, cause in stalled[:1]:
        more = f" and {counted(len(stalled) - 1, 'other')} are" if len(stalled) > 1 else " is"
        subject = "It is" if task else f"Task {job.id}.{each.id}{more}"
        yield f"{subject} stalled, which does not count against --time. {cause}"


def reason_to_wait(state: State, job: Job, task: Task | None, now: float) -> str | None:
    """The summary of `pq why` without its subject, if the task is held back."""
    if task and task.doubt:
        host = task.doubt.outcome.nodes[0]
        return f"failed on {host}. That is not final until pq knows whether the node is to blame."
    if task and not task.run and state.lifecycle.ending_runs.has(task):
        return "waits until the processes of its canceled attempt are gone."
    if throttle := job.throttle:
        left = throttle.next_raise - now
        when = f" in {format_duration(round(left))}" if left >= 1 else ""
        return (
            f"is held back. {throttle.reason} pq tries again{when}, and goes on once that passes."
        )
    return None
