"""Jobs and tasks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from pilot.model import limits, placeholders
from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING
from pilot.protocol.views import (
    JobPage,
    JobView,
    OutputView,
    Progress,
    TaskPage,
    TaskView,
)
from pilot.server.api.views.outcomes import outcome_view, use_of_job, use_of_task
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import placed
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.jobs.slices import Steps
from pilot.server.state import State
from pilot.server.store.records import Outcome

_PAGE = 2000  # rows examined per page, including those that a filter leaves out
_MOST_EXAMINED = 256  # of a job's tasks
_PAGE_BYTES = 16 * limits.MIB


def stuck(state: State, job: Job, now: float) -> str | None:
    if job.ended is not None or not job.waiting:
        return None
    if fault := state.faults.of_job(job.id):
        return fault
    if job.task_class and (verdict := state.router.class_stuck(job.task_class, now)):
        return verdict
    tasks = list(islice(job.tasks.values(), _MOST_EXAMINED))
    for task_class in {task.task_class: None for task in tasks if task.own and task.task_class}:
        if verdict := state.router.class_stuck(task_class, now):
            return verdict
    if job.task_class or not (job.waiting_rest or any(not task.own for task in tasks)):
        return None
    return state.router.all_stuck(job.template.value.requests, now)


def waits_for(state: State, job: Job) -> list[int]:
    if job.ended is not None:
        return []
    parents = {parent for parent, *_ in job.awaited}
    if job.blockers:
        parents.update(*(state.lifecycle.job_parents.awaited(job, each) for each in (True, False)))
    if job.record.after_each and not (job.running or job.fresh):
        parents.update(job.record.after_each)
    return sorted(state.lookup.unended.keys() & parents)


def progress(state: State, job: Job, now: float) -> Progress:
    return Progress(
        job=job.id,
        state=job.state,
        waiting=job.waiting,
        running=job.running,
        finished=job.finished,
        failed=job.failed,
        canceled=job.canceled,
        stuck=stuck(state, job, now),
    )


def watched(
    state: State, selectors: Sequence[str], subscribe: Callable[[Iterable[Job]], None]
) -> Steps[list[Progress]]:
    """How the jobs stand. It subscribes in the last slice, since clients drop earlier pushes."""
    rows: list[Progress] = []
    unended: dict[int, Job] = {}  # by row
    for job in state.lookup.within((yield from state.lookup.resolve(selectors))):
        if job.ended is None:
            unended[len(rows)] = job
        rows.append(progress(state, job, state.slicer.now))
        yield 1
    for index, job in unended.items():
        row = rows[index]
        if job.ended is not None or job.running != row.running or job.waiting != row.waiting:
            job = unended[index] = state.lookup.unended.get(job.id, job)
            rows[index] = progress(state, job, state.slicer.now)
    subscribe(unended.values())
    return rows


def job_view(state: State, job: Job, now: float) -> JobView:
    record, template = job.record, job.template.value
    return {
        "id": job.id,
        "name": record.name,
        "state": job.state,
        "reason": job.reason,
        "tasks": {
            WAITING: job.waiting,
            RUNNING: job.running,
            FINISHED: job.finished,
            FAILED: job.failed,
            CANCELED: job.canceled,
        },
        "command": record.command,
        "cwd": template.cwd,
        "alloc": template.request.allocs,
        "priority": template.priority,
        "key": record.key,
        "submitted": record.submitted,
        "started": job.started,
        "ended": job.ended,
        "waits_for": waits_for(state, job),
        "stuck": stuck(state, job, now),
        "campaign": record.campaign,
        "run_time": job.time_run(now),
        "on_hold": job.on_hold and job.ended is None,
        "begin": record.begin,
        "use": use_of_job(job),
        "open": job.is_open,
    }


def jobs_page(
    state: State, selectors: Sequence[str], states: Sequence[str], cursor: int, now: float
) -> JobPage:
    if states and set(states) <= {WAITING, RUNNING}:  # frequent, so skip the store
        jobs = state.lookup.select_unended(selectors, cursor)
    else:
        jobs = state.lookup.select(selectors, cursor)
    rows: list[JobView] = []
    size = 0
    for job in islice(jobs, _PAGE):
        if size > _PAGE_BYTES:
            return {"rows": rows, "cursor": job.id}
        if not states or job.state in states:
            rows.append(job_view(state, job, now))
            size += sum(map(len, job.record.command)) + 9 * job.blockers
    following = next(jobs, None)
    return {"rows": rows, "cursor": following.id if following else None}


def tasks_page(
    state: State, job: Job, task: int | None, states: Sequence[str], cursor: int
) -> TaskPage:
    if task is None:
        first, stop = max(cursor, 0), job.count
        if states and not job.skipped and untouched(job).state not in states:
            stop = job.cursor
    else:
        first = position_or_refuse(job, task)
        stop = first + 1
    ids = [job.id_at(position) for position in range(first, min(first + _PAGE, stop))]
    outcomes = stored_outcomes(state, job, ids[0], ids[-1]) if ids else {}
    rest, rows, size = untouched(job), list[TaskView](), 0
    for position, task_id in enumerate(ids, first):
        if size > _PAGE_BYTES:
            return {"rows": rows, "cursor": position}
        live = job.tasks.get(task_id)
        outcome = so_far(live) if live else outcomes.get(task_id, rest)
        if not states or outcome.state in states:
            entry = text_entry(state, job, position)
            rows.append(task_view(job, task_id, outcome, entry))
            size += len(entry or "")
    return {"rows": rows, "cursor": first + _PAGE if first + _PAGE < stop else None}


def stored_outcomes(state: State, job: Job, first: int, last: int) -> dict[int, Outcome]:
    outcomes = state.reader.outcomes(job.id, first, last)
    if job.retried:
        rest = untouched(job)
        for task, outcome in state.reader.retried(job.id, job.round, first, last).items():
            outcomes[task] = rest._replace(attempt=outcome.attempt)
    return outcomes


def outcome_now(state: State, job: Job, task: int) -> Outcome:
    """How the task has ended, or else how it stands."""
    if live := job.tasks.get(task):
        return so_far(live)
    return stored_outcomes(state, job, task, task).get(task) or untouched(job)


def untouched(job: Job) -> Outcome:
    """The state shared by the job's tasks that no worker has had since the last retry."""
    if job.rest_canceled:
        return Outcome(CANCELED, job.rest_canceled[0], ended=job.rest_canceled[1])
    return Outcome(WAITING)


def so_far(task: Task) -> Outcome:
    outcome = Outcome(WAITING, attempt=task.attempts_started, message=task.note)
    if task.run and task.state == RUNNING:
        return placed(outcome._replace(state=RUNNING), task.run)
    return outcome


def text_entry(state: State, job: Job, position: int) -> str | None:
    """A function call's is left out."""
    entry = None if job.template.value.interpreter else state.lookup.entry(job, position)
    return entry if isinstance(entry, str) else None


def folder(job: Job, task: int, entry: str | None) -> str:
    template = job.template.value
    return placeholders.folder(template.cwd, task, entry) if template.placeholders else template.cwd


def task_view(job: Job, task: int, outcome: Outcome, entry: str | None) -> TaskView:
    view = outcome_view(outcome, use_of_task(job.tasks.get(task)))
    return {"job": job.id, "task": task, **view, "cwd": folder(job, task, entry), "entry": entry}


def output_view(state: State, job: Job) -> OutputView:
    template = job.template.value
    return {
        "job": job.id,
        "name": job.record.name,
        "cwd": template.cwd,
        "stdout": template.stdout,
        "stderr": template.stderr,
        "array": job.is_array,
        "store": state.store_id,
        "submitted": job.record.submitted,
        "placeholders": template.placeholders,
        "open_mode": template.script.open_mode if template.script else None,
        "has_reruns": bool(job.round) or state.reader.has_attempts(job.id),
        "serial": job.record.serial,
        "spans": job.spans if template.as_slurm else None,
    }
