"""The results of function calls."""

from collections.abc import Sequence

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import WAITING, TaskName
from pilot.protocol.views import CallResult
from pilot.server.entities.job import Job
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.jobs.slices import Steps
from pilot.server.state import State

_PAGE_BYTES = 8 * limits.MIB


def ended_among(state: State, job: Job, tasks: Sequence[int]) -> Steps[list[CallResult]]:
    rows, size = [], 0
    for task in tasks:
        yield 1
        if (task < job.cursor or task in job.skipped) and (row := _result(state, job.id, task)):
            rows.append(row)
            size += len(row.value or b"")
            if size > limits.MESSAGE_BYTES:
                raise Refused("These results are too large for one message. Ask for fewer.")
    return rows


def results_by_name(state: State, calls: Sequence[TaskName]) -> Steps[list[CallResult]]:
    rows: list[CallResult] = []
    size = 0
    for job_id, task in calls:
        if size > _PAGE_BYTES:
            break
        if (row := _result(state, job_id, task)) is None:
            job = state.lookup.one(str(job_id))
            position_or_refuse(job, task)
            row = CallResult(task, WAITING, None, None, None)
        rows.append(row)
        size += 32 + len(row.value or b"")
        yield 1
    return rows


def _result(state: State, job: int, task: int) -> CallResult | None:
    outcome, value = state.reader.result(job, task) or (None, None)
    return outcome and CallResult(task, outcome.state, outcome.reason, outcome.message, value)
