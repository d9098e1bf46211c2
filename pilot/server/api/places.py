"""Finds where a task runs, for `pq exec` and `pq run --pty`, or says why it does not."""

from pilot.model.errors import Refused
from pilot.model.job import RUNNING, WAITING
from pilot.model.units import counted
from pilot.protocol import features
from pilot.protocol.rpc import Place
from pilot.server.entities.job import Job, Task
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.state import State

_MOST_LISTED = 10


def locate(state: State, job: Job, task_id: int | None, node: int) -> Place:
    task = _only_running(job) if task_id is None else _running(state, job, task_id)
    assert task.run
    name, slots = _name(job, task.id), task.run.slots
    if not 0 <= node < len(slots):
        hosts = [f"{n} is {slot.worker.profile.host}" for n, slot in enumerate(slots)]
        raise Refused(
            f"There is no node {node}: {name} has {counted(len(slots), 'node')}, counted from 0. "
            f"Give --node one of them: {_listed(hosts)}."
        )
    worker = slots[node].worker
    if features.EXEC not in worker.features:
        raise Refused(
            f"The worker on {worker.profile.host}, which runs {name}, is older than this pq and "
            "cannot do this. Tasks on workers started since the upgrade can. See `pq worker list`."
        )
    return _place(state, task, node)


def place_of_terminal(state: State, job: Job) -> Place | None:
    """Where the task of a job with `--pty` runs, if it does."""
    return next((_place(state, task, 0) for task in _running_tasks(job)), None)


def _place(state: State, task: Task, node: int) -> Place:
    assert task.run
    worker = task.run.slots[node].worker
    return Place(
        job=task.job.id,
        task=task.id,
        attempt=task.run.attempt,
        run=task.run.id,
        worker=worker.id,
        host=worker.profile.host,
        name=_target(task.job, task.id),
        patience=state.sessions.worker_timeout,
    )


def _running_tasks(job: Job) -> list[Task]:
    return [task for task in job.tasks.values() if task.state == RUNNING and task.run]


def _only_running(job: Job) -> Task:
    running = _running_tasks(job)
    if not running:
        raise _not_running(f"Job {job.id}", str(job.id), job.state)
    if len(running) > 1:
        choices = [f"{job.id}.{task}" for task in sorted(each.id for each in running)]
        raise Refused(
            f"Job {job.id} has {counted(len(running), 'running task')}: {_listed(choices)}. "
            f"Name one, as in `pq exec {choices[0]}`; see `pq tasks {job.id} --state running`."
        )
    return running[0]


def _running(state: State, job: Job, task_id: int) -> Task:
    position_or_refuse(job, task_id)
    task = job.tasks.get(task_id)
    if task and task.state == RUNNING and task.run:
        return task
    found = state.lookup.task_states(job.id, [task_id])[task_id]
    raise _not_running(_name(job, task_id).capitalize(), _target(job, task_id), found)


def _not_running(subject: str, target: str, state: str) -> Refused:
    if state == WAITING:
        return Refused(f"{subject} is still waiting, so it has no node yet. See `pq why {target}`.")
    return Refused(f"{subject} has ended ({state}). See `pq logs {target}` and `pq show {target}`.")


def _target(job: Job, task: int) -> str:
    return f"{job.id}.{task}" if job.is_array else str(job.id)


def _name(job: Job, task: int) -> str:
    return f"{'task' if job.is_array else 'job'} {_target(job, task)}"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more
