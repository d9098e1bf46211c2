"""`pq show`."""

from collections.abc import Iterator
from typing import Any

from pilot.model import placeholders
from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING, Template
from pilot.model.matching import Request
from pilot.model.ranges import format_array
from pilot.model.units import from_parts
from pilot.protocol.views import AttemptView, Details, ParentView, RequestView, UseView
from pilot.server.api.views.jobs import folder, outcome_now, text_entry
from pilot.server.api.views.outcomes import outcome_view, use_of_job, use_of_task
from pilot.server.entities.job import Job
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.state import State
from pilot.server.store.records import Outcome

_MOST_ATTEMPTS = _MOST_PARENTS = 1000
_OPTIONS = (
    *("priority", "ranks_per_node", "each_node", "tmpdir", "stdin", "stdout", "stderr", "grace"),
    *("retries", "max_restarts", "max_parallel", "max_per_node", "max_fails", "pty"),
)


def details(state: State, job: Job, task: int | None) -> Details:
    record, template = job.record, job.template.value
    first, *others = map(_request, template.requests)
    counts = (job.waiting, job.running, job.finished, job.failed, job.canceled)
    task = job.id_at(0) if task is None and job.count == 1 else task
    if task is not None:
        position_or_refuse(job, task)
    found: Details = {
        "job": job.id,
        "task": task,
        "name": record.name,
        "campaign": record.campaign,
        "state": job.state,
        "reason": job.reason,
        "on_hold": job.on_hold,
        "begin": record.begin,
        "submitted": record.submitted,
        "command": record.command,
        "cwd": placeholders.as_given(template.cwd),
        "array": format_array(job.spans) if job.is_array else None,
        "tasks": dict(zip((WAITING, RUNNING, FINISHED, FAILED, CANCELED), counts, strict=True)),
        "entry": None,
        "request": first,
        "alternatives": others,
        "options": _options(job),
        "parents": list(_parents(state, job, task)),
        "attempts": [],
        "use": use_of_job(job) if task is None else None,
    }
    if task is not None:
        _add_task(state, job, task, found)
    return found


def _add_task(state: State, job: Job, task: int, found: Details) -> None:
    outcome, live = outcome_now(state, job, task), job.tasks.get(task)
    entry = text_entry(state, job, position_or_refuse(job, task))
    found["state"], found["reason"] = outcome.state, outcome.reason
    found["entry"], found["cwd"] = entry, folder(job, task, entry)
    if requests := live.own if live else outcome.own:
        found["request"], *found["alternatives"] = map(_request, requests)
    # A retried task that has yet to be given out again still has its last outcome in the store.
    stored = state.reader.outcomes(job.id, task, task).values()
    attempts = (*state.reader.attempts(job.id, task, _MOST_ATTEMPTS), *stored, outcome)
    by_number = {each.attempt: each for each in attempts if each.started is not None}
    use = found["use"] = use_of_task(live)
    found["attempts"] = [_attempt(by_number[number], use) for number in sorted(by_number)]


def _options(job: Job) -> dict[str, Any]:
    template = job.template.value
    values = ((name, getattr(template, name)) for name in _OPTIONS)
    found = {name: value for name, value in values if value != Template._field_defaults[name]}
    others = {"env": dict(template.env), "key": job.record.key, "notify": job.record.notify}
    return found | {name: value for name, value in others.items() if value}


def _parents(state: State, job: Job, task: int | None) -> Iterator[ParentView]:
    record = job.record
    of_call = () if task is None else state.call_parents.of(job, task)
    parents: list[tuple[str, int, int | None]] = [
        *(("after", *each) for each in of_call[:_MOST_PARENTS]),
        *(("after", parent, None) for parent in record.after[:_MOST_PARENTS]),
        *(("after", *each) for each in record.after_tasks[:_MOST_PARENTS]),
        *(("after_any", parent, None) for parent in record.after_any[:_MOST_PARENTS]),
        *(("after_any", *each) for each in record.after_any_tasks[:_MOST_PARENTS]),
        *(("after_each", parent, task) for parent in record.after_each[:_MOST_PARENTS]),
    ]
    for kind, parent_id, its_task in parents:
        word = "forgotten"
        if parent := state.lookup.find(parent_id):
            word = parent.state if its_task is None else outcome_now(state, parent, its_task).state
        yield {"kind": kind, "job": parent_id, "task": its_task, "state": word}


def _request(request: Request) -> RequestView:
    resources = sorted((*request.resources, *request.counters))
    return {
        "alloc": request.allocs,
        "nodes": request.nodes,
        "cpus": None if request.all_cpus else request.cpus,
        "gpus": None if request.all_gpus else from_parts(request.gpus),
        "mem": request.mem or None,
        "time": request.time,
        "min_time": request.min_time,
        "later_mem": request.more_mem,
        "later_time": request.more_time,
        "resources": {name: from_parts(amount) for name, amount in resources},
        "tags": request.tags,
        "not_tags": request.not_tags,
        "alternative": request.alternative,
    }


def _attempt(outcome: Outcome, use: UseView | None) -> AttemptView:
    if outcome.state == RUNNING:
        outcome = outcome._replace(message=None)  # it tells of the attempt before
    view = outcome_view(outcome, use if outcome.state == RUNNING else None)
    return {**view, "request": outcome.request and _request(outcome.request)}
