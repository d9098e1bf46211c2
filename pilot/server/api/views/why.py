"""`pq why`: what became of a job or task. `waiting.py` explains those that have yet to start."""

from collections.abc import Iterator

from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING
from pilot.model.units import counted, format_duration
from pilot.protocol.views import Explanation
from pilot.server.api.views import failures, held_back
from pilot.server.api.views.jobs import so_far, stored_outcomes, untouched, waits_for
from pilot.server.api.views.waiting import explain_wait
from pilot.server.entities.job import Job, Task
from pilot.server.execution import bounces
from pilot.server.execution.job_edits import position_or_refuse
from pilot.server.jobs.faults import BUG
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
    elif job.count == 1:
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
    lines = [f"Job {job.id} has {job.count:,} tasks: {tally}."]
    if job.waiting:
        example = None if job.fresh else next(t for t in job.tasks.values() if t.state != RUNNING)
        lines.append(f"Its next task {_wait(state, job, example, answer, now)}")
    if bounced := max(job.tasks.values(), key=lambda task: task.bounces, default=None):
        answer["details"] += _bounces(bounced, f"Task {job.id}.{bounced.id}")
    if job.canceled:
        were = "was" if job.canceled == 1 else "were"
        cause = _cancel_cause(state, job, job.cancel_reason, answer)
        lines.append(f"{counted(job.canceled, 'task')} {were} canceled {cause}.")
    lines += failures.of_array(state, job, answer)
    answer["summary"] = "\n".join(lines)


def _explain_task(
    state: State, job: Job, task_id: int, subject: str, answer: Explanation, now: float
) -> None:
    position_or_refuse(job, task_id)
    task = job.tasks.get(task_id)
    outcomes = {task_id: so_far(task)} if task else stored_outcomes(state, job, task_id, task_id)
    outcome = outcomes.get(task_id) or untouched(job)
    answer["state"] = outcome.state
    if task and task.note:
        answer["details"].append(f"Its {task.note}.")
    if task:
        answer["details"] += _bounces(task, "It")
    if outcome.state == WAITING:
        told = _wait(state, job, task, answer, now)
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
        told = f"was canceled {_cancel_cause(state, job, outcome.reason, answer)}."
    answer["summary"] = f"{subject} {told}"


def _wait(state: State, job: Job, task: Task | None, answer: Explanation, now: float) -> str:
    if job.canceling:
        return "is being canceled."
    if job.blockers and not waits_for(state, job):
        for parent in filter(state.lifecycle.ending_runs.__contains__, job.record.after_any):
            return f"waits until the processes of job {parent}, which was canceled, are gone."
        return (
            "is being taken in."
            if state.lifecycle.is_opening
            else "comes after jobs that have just ended."
        )
    return explain_wait(state, job, task, answer, now)


def _bounces(task: Task, subject: str) -> Iterator[str]:
    if task.bounces:
        yield f"{subject} {bounces.described(task)}, and fails after {bounces.MOST_BOUNCES} times."


def _cancel_cause(state: State, job: Job, reason: str | None, answer: Explanation) -> str:
    if reason == "max_fails":
        return f"because the job reached its --max-fails of {job.template.value.max_fails}"
    if reason == BUG:
        answer["hints"].append(f"After `pq server restart`, `pq retry {job.id}` tries again.")
        return "to get past a bug in pq; see server.log"
    if reason != "dependency":
        return "by `pq cancel`"
    for parent in filter(
        None, map(state.lookup.find, state.reader.unfinished_among(job.record.after))
    ):
        if parent.state in (FAILED, CANCELED):
            answer["hints"].append(
                f"See `pq why {parent.id}`. To run both again: "
                f"`pq retry {parent.id}`, then `pq retry {job.id}`."
            )
            fate = "failed" if parent.state == FAILED else "was canceled"
            return f"for its dependency: it comes after job {parent.id}, which {fate}"
    answer["hints"].append(f"`pq retry {job.id}` lets it wait again.")
    return "for its dependency: a job that it comes after did not finish"
