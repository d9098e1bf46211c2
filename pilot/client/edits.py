"""Changes submitted jobs, for the command and for Python. Each edit returns what to tell."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from pilot.client.keywords import Duration, Names
from pilot.client.retry import new_bodies
from pilot.model import values
from pilot.model.changes import NO_CHANGES, Changes
from pilot.model.errors import Refused
from pilot.model.options import spelled
from pilot.protocol.rpc import Api, resolved
from pilot.protocol.views import Edited

Target = tuple[str, int | None]


class Limits(TypedDict, total=False):
    alloc: Names | None
    cpus: int | None
    gpus: float | None
    mem: str | Sequence[str] | None
    time: Duration | Sequence[Duration] | None


class Modifications(Limits, total=False):
    priority: int | None
    max_parallel: int | None


def _allocs(value: Any) -> tuple[str, ...]:
    """Unlike at a submit there may be none, which unpins."""
    words = (word for item in values.several(value) for word in values.text(item).split(","))
    return values.names([word for word in words if word.strip()])


_READERS: dict[str, Callable[[Any], Any]] = {
    "alloc": _allocs,
    "cpus": values.whole,
    "gpus": values.gpus,
    "mem": values.sizes,
    "time": values.durations,
    "priority": values.priority,
    "max_parallel": values.whole,
}


LIMITS = tuple(Limits.__annotations__)


def read_changes(options: Mapping[str, Any], known: Collection[str] = _READERS) -> Changes:
    found: dict[str, Any] = {}
    for keyword, value in options.items():
        if keyword not in known:
            raise Refused(f"'{keyword}' cannot be changed here, only {', '.join(known)}.")
        try:
            if value is not None:
                found["allocs" if keyword == "alloc" else keyword] = _READERS[keyword](value)
        except Refused as error:
            raise Refused(f"{spelled(keyword)}: {error}") from None
    return Changes(**found)


def retry(
    server: Api, targets: Sequence[Target], changes: Changes, downstream: bool | None
) -> Edited:
    targets = [(job, task) for each, task in targets for job in resolved(server, [each])]
    bodies, notes = new_bodies(server, dict.fromkeys(job for job, _ in targets))
    is_plain = len(targets) == 1 and targets[0][1] is None and changes == NO_CHANGES
    with _unless_older("rerun", can_do_without=is_plain and not downstream):
        done = server.rerun(targets, changes, downstream, bodies)
        return {**done, "notes": [*notes, *done["notes"]]}
    selector = targets[0][0]
    count = server.retry(selector, bodies) if bodies else server.retry(selector)
    return {"tasks": count, "jobs": "", "downstream": 0, "notes": notes}


def modify(server: Api, selectors: Sequence[str], changes: Changes) -> Edited:
    if changes == NO_CHANGES:
        raise Refused(f"Nothing to change. Give any of {', '.join(map(spelled, _READERS))}.")
    selectors, time = resolved(server, selectors), changes.time or (None,)
    is_plain = changes._replace(allocs=None, priority=None, time=None) == NO_CHANGES
    with _unless_older("change", can_do_without=is_plain and len(selectors) == len(time) == 1):
        return server.change(selectors, changes)
    count = server.modify(selectors[0], changes.allocs, changes.priority, time[0])
    notes = ["The server is older than this pq, and changes no running task."] * bool(changes.time)
    return {"tasks": count, "jobs": "", "downstream": 0, "notes": notes}


@contextlib.contextmanager
def _unless_older(method: str, can_do_without: bool) -> Iterator[None]:
    """Passes over an older server's refusal, which names the request that it does not know."""
    try:
        yield
    except Refused as error:
        if not (can_do_without and f"'{method}'" in str(error)):
            raise
