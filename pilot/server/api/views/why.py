"""`pq why`: what became of a job or task. `waiting.py` explains those that have yet to start."""

from collections.abc import Iterator

from pilot.model.job import CANCELED, DEPENDENCY, FAILED, FINISHED, HANGUP, RUNNING, WAITING
from pilot.model.units import counted, format_duration
from pilot.protocol.views import Explanation
from pilot.server.api.views import calls as call_views
from pilot.server.api.views import dependencies, failures, held_back
from pilot.server.api.views.jobs import outcome_now
from pilot.server.api.views.waiting import explain_wait
from pilot.server.entities.job import Job, Task
from pilot.server.execution import bounces
from pilot.server.jobs.faults import BUG
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.state import State


def why(state: State, job: Job, task: int | None, now: float) -> Explanation:
    answer: Explanation = {
        "job": job.id,
        "task": task,
        "state": job.state,
        "summary": "",
        "queues": [],
        "details": [],
        "hints": [],
    }
    if task is not None:
        _explain_task(state, job, task, f"Task {job.id}.{task}", answer, now)
    elif job.count == 1 and not (job.is_open or job.cut_short):
        _explain_task(state, job, job.id_at(0), f"Job {job.id}", answer, now)
    else:
        _explain_array(state, job, answer, now)
    if task is None or task in job.tasks:
        one = job.id_at(0) if task is None and job.count == 1 else task
        answer["details"] += held_back.details(job, None if one is None else job.tasks.get(one))
    return answer


def _explain_array(state: State, job: Job, answer: Explanation, now: float) -> None:
    counts = (job.waiting, job.running, job.finished, job.failed, job.canceled)
    states = (WAITING, RUNNING, FINISHED, FAILED, CANCELED)
    tally = ", ".join(f"{n:,} {word}" for n, word in zip(counts, states, strict=True) if n)
    lines = [f"Job {job.id} has {counted(job.count, 'task')}: {tally}."]
    lines += call_views.executor_notes(job)
    if job.waiting:
        waiting = (task.id for task in job.tasks.values() if task.state != RUNNING)
        example = None if job.fresh else next(waiting, None)
        lines.append(f"Its next task {_wait(state, job, example, answer, now)}")
        if job.unready and (job.fresh or example is not None) and not job.rest_canceled:
            lines.append(f"{job.unready:,} wait for the task with the same id in an earlier job.")
    if bounced := max(job.tasks.values(), key=lambda task: task.bounces, default=None):
        answer["details"] += _bounces(bounced, f"Task {job.id}.{bounced.id}")
    if job.canceled:
        were = "was" if job.canceled == 1 else "were"
        cause = _cancel_cause(state, job, None, job.cancel_reason, answer)
        lines.append(f"{counted(job.canceled, 'task')} {were} canceled {cause}.")
    lines += failures.of_array(state, job, answer)
    answer["summary"] = "\n".join(lines)


def _explain_task(
    state: State, job: Job, task_id: int, subject: str, answer: Explanation, now: float
) -> None:
    position_or_refuse(job, task_id)
    task = job.tasks.get(task_id)
    outcome = outcome_now(state, job, task_id)
    answer["state"] = outcome.state
    if task and task.note:
        answer["details"].append(f"Its {task.note}.")
    if task:
        answer["details"] += _bounces(task, "It")
    if outcome.state == WAITING:
        told = _wait(state, job, task_id, answer, now)
    elif outcome.state == RUNNING:
        age = format_duration(now - (outcome.started or now))
        told = f"has been running{failures.where(outcome)} for {age}."
        for slot in task.run.slots if task and task.run else ():
            if slot.worker.state == "suspect":
                answer["details"].append(
                    f"The server has not heard from {slot.worker.label} lately."
                )
    elif outcome.state == FINISHED:
        took = format_duration(max((outcome.ended or 0.0) - (outcome.started or 0.0), 0.0))
        told = f"finished{failures.where(outcome)} after {took}."
        answer["details"] += [f"{outcome.message}."] if outcome.message else []
    elif outcome.state == FAILED:
        told = failures.of_task(state, job, task_id, outcome, answer)
    elif outcome.reason == "user" and outcome.message:
        told = f"canceled itself{failures.where(outcome)}, with scancel or qdel."
    else:
        told = f"was canceled {_cancel_cause(state, job, task_id, outcome.reason, answer)}."
    answer["summary"] = f"{subject} {told}"


def _wait(state: State, job: Job, task_id: int | None, answer: Explanation, now: float) -> str:
    """Without a task, it is about those that have no object."""
    task = None if task_id is None else job.tasks.get(task_id)
    if job.canceling:
        return "is being canceled."
    if task is None or not task.run:
        reason = (
            None
            if state.faults.of_job(job.id)
            else dependencies.reason_to_wait(state, job, task_id, answer, now)
        )
        if reason:
            return reason
    return explain_wait(state, job, task, answer, now)


def _bounces(task: Task, subject: str) -> Iterator[str]:
    if task.bounces:
        yield f"{subject} {bounces.described(task)}, and fails after {bounces.MOST_BOUNCES} times."


def _cancel_cause(
    state: State, job: Job, task: int | None, reason: str | None, answer: Explanation
) -> str:
    if reason == "max_fails":
        return f"because the job reached its --max-fails of {job.template.value.max_fails}"
    if reason == BUG:
        answer["hints"].append(f"After `pq server restart`, `pq retry {job.id}` tries again.")
        return "to get past a bug in pq; see server.log"
    if reason == HANGUP:
        return "because its `pq run --pty` was gone, or the server was stopped"
    if reason == DEPENDENCY and job.lease:
        return call_views.cancel_cause(state, job, task, answer)
    if reason == DEPENDENCY:
        return dependencies.cancel_cause(state, job, task, answer)
    return "by `pq cancel`"
