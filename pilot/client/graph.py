"""From the arguments of `submit_many` to one submission."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pilot.client.keywords import Command
from pilot.client.parents import Earlier
from pilot.client.submission import Caller, Submission
from pilot.client.unread_directives import warn_of_unread_directives
from pilot.model import options as model
from pilot.model import values
from pilot.model.errors import Refused

Description = Command | Mapping[str, Any]


def gather(caller: Caller, jobs: Iterable[Description], common: model.Options) -> Submission:
    if isinstance(jobs, str | bytes | Mapping) or not isinstance(jobs, Iterable):
        raise Refused(f"{values.shown(jobs)} is not a list of jobs. For one job, use submit.")
    submission = Submission(caller, common)
    # Holding each mapping keeps its `id` from being reused.
    positions: dict[int, tuple[int, object]] = {}
    for position, job in enumerate(jobs):
        try:
            if type(job) is dict or (type(job) is not list and isinstance(job, Mapping)):
                submission.add(*_unpacked(job, positions))
                positions[id(job)] = (position, job)
            else:
                submission.add(job, {})
        except Refused as error:
            raise Refused(f"Item {position}: {error}") from None
    warn_of_unread_directives(submission)
    return submission


def _unpacked(
    job: Mapping[str, Any], positions: Mapping[int, tuple[int, object]]
) -> tuple[Command, model.Options]:
    if len(job) == 1 and "command" in job:
        return job["command"], {}
    options = dict(job)
    if "command" not in options:
        raise Refused("it has no 'command'. Write it like {'command': ['./run'], 'gpus': 1}.")
    for keyword in model.PARENT_OPTIONS:
        if (given := options.get(keyword)) is not None:
            others = [given] if isinstance(given, dict) else values.several(given)
            options[keyword] = [_resolved(other, positions) for other in others]
    return options.pop("command"), options


def _resolved(other: object, positions: Mapping[int, tuple[int, object]]) -> object:
    if found := positions.get(id(other)):
        return Earlier(found[0])
    if isinstance(other, Mapping):
        raise Refused("it comes after a job that is not earlier in the list. Put that one first.")
    return other


@contextmanager
def collector_paused(wanted: bool = True) -> Iterator[None]:
    """Pauses the garbage collector, which would cost more than making many small objects does."""
    pause = wanted and gc.isenabled()
    if pause:
        gc.disable()
    try:
        yield
    finally:
        if pause:
            gc.enable()
