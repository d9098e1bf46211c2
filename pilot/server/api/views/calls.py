"""The results of function calls, and what `pq why` says of an executor's job."""

from collections.abc import Iterator, Sequence

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import CANCELED, HANGUP, WAITING, TaskName
from pilot.protocol.calls import Packed
from pilot.protocol.views import CallResult, Explanation
from pilot.server.entities.job import Job
from pilot.server.jobs.lookup import position_or_refuse
from pilot.server.jobs.slices import Steps
from pilot.server.state import State

_PAGE_BYTES = 8 * limits.MIB


def ended_among(state: State, job: Job, tasks: Sequence[int]) -> Steps[list[CallResult]]:
    rows, size = [], 0
    for task in tasks:
        yield 1
        is_given_out = task < job.cursor or task in job.skipped
        if is_given_out and (row := state.lookup.call_result(job.id, task)):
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
        if (row := state.lookup.call_result(job_id, task)) is None:
            job = state.lookup.one(str(job_id))
            position_or_refuse(job, task)
            row = CallResult(task, WAITING, None, None, None)
        rows.append(row)
        size += 32 + len(row.value or b"")
        yield 1
    return rows


def executor_notes(job: Job) -> Iterator[str]:
    if job.is_open:
        yield "Its executor may add more, so it ends only once that is shut down."
    elif job.cut_short == HANGUP:
        yield (
            "Its program ended, or lost the server, before the executor was shut down. "
            "Calls may be missing, so it cannot count as finished."
        )
    elif job.cut_short:
        yield "It was closed before its executor was shut down. Any later calls are in a new job."


def cancel_cause(state: State, job: Job, task: int | None, answer: Explanation) -> str:
    """For a call, or for all of a job's, whose arguments never came."""
    own = None if task is None else state.lookup.call_result(job.id, task)
    if own is None:
        return "for a dependency: a call whose result was an argument did not finish"
    if own.value is None:
        return f"for its dependency. {own.message}"
    ((root_job, root_task),) = Packed.read(own.value).parents
    root = state.lookup.call_result(root_job, root_task)
    answer["hints"] += [f"See `pq why {root_job}.{root_task}`."] if root else []
    fate = "did not finish" if not root else "was canceled" if root.state == CANCELED else "failed"
    return f"for its dependency: it needs the result of call {root_job}.{root_task}, which {fate}"
