"""What `--after`, `--after-any` and `--after-each` name, as the ids that a `JobSpec` holds."""

from typing import Any, NamedTuple

from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.options import Parent, spelled
from pilot.model.selectors import read_target
from pilot.protocol import rpc


class Earlier(NamedTuple):
    """A job of the same submission, or one of its tasks."""

    position: int
    task: int | None = None


def read_parents(server: rpc.Api, keyword: str, given: Any) -> tuple[Parent, ...]:
    """From jobs, ids, `Task` records, `Earlier` jobs and text, where commas separate too."""
    try:
        named = [target for each in values.several(given) for target in _targets(each)]
        if keyword == "after_each" and any(task is not None for _, task in named):
            raise Refused("it takes whole arrays. For one task, use --after JOB.TASK.")
    except Refused as error:
        raise Refused(f"{spelled(keyword)}: {error}") from None
    parents: list[Parent] = []
    for job, task in named:
        if isinstance(job, str):
            parents += [(row["id"], task) for row in rpc.list_jobs(server, (job,))]
        else:
            parents.append((job, task))
    return tuple(parents)


def _targets(given: Any) -> list[tuple[int | str, int | None]]:
    """Each has an id, or a selector that the server must resolve."""
    if type(given) is Earlier:
        return [(-1 - given.position, given.task)]
    if isinstance(given, str):
        return [read_target(word.strip()) for word in given.split(",")]
    if hasattr(given, "job") and hasattr(given, "task"):
        return [(values.job_id(given.job), values.task_id(given.task))]
    if isinstance(given, float) and not given.is_integer():
        raise Refused(f"{given} is a number, in which .1 equals .10. Write a task as '{given}'.")
    return [(values.job_id(given), None)]
