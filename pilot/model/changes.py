"""How a task's requests change: by `pq retry` and `pq modify`, and by limits that grow.

A task has one request, and one more for each `--or`.
"""

from typing import Any, NamedTuple

from pilot.model.errors import Refused
from pilot.model.job import Template
from pilot.model.matching import Request
from pilot.model.units import PARTS, counted, format_duration

Requests = tuple[Request, ...]


class Changes(NamedTuple):
    """None keeps an option as it is."""

    allocs: tuple[str, ...] | None = None
    cpus: int | None = None
    gpus: int | None = None
    mem: tuple[int, ...] | None = None  # rising, as in `--mem 2G,8G`
    time: tuple[float, ...] | None = None
    priority: int | None = None  # these two are the whole job's
    max_parallel: int | None = None


NO_CHANGES = Changes()


def changed_template(template: Template, changes: Changes) -> Template:
    first, *others = changed_requests(template.requests, changes)
    return template._replace(
        request=first,
        alternatives=tuple(others),
        priority=template.priority if changes.priority is None else changes.priority,
        max_parallel=changes.max_parallel or template.max_parallel,
    )


def changed_requests(requests: Requests, changes: Changes) -> Requests:
    """An alternative changes with the first request, except where it differs from that.

    Where it has less memory or time than the new limit, it gets that limit even so.
    """
    first = requests[0]
    return tuple(_changed(each, _applying(changes, each, first)) for each in requests)


def check_changed(template: Template, requests: Requests, changes: Changes) -> None:
    """Refuses what a submit would refuse."""
    if template.dialect and (changes.cpus is not None or changes.gpus is not None):
        raise Refused(
            "its script's directives set its ranks and variables by its CPUs and GPUs. "
            "Submit it anew to change those."
        )
    for request in requests:
        if changes.cpus is not None:
            check_ranks(request, template.ranks_per_node)
        if changes.time:
            check_min_time(request)


def check_ranks(request: Request, ranks: int | None) -> None:
    if ranks and ranks > request.cpus:
        raise Refused(
            f"--ranks-per-node {ranks} cannot share {counted(request.cpus, 'CPU')}. "
            f"--cpus counts per node: give {ranks} or more, or leave it out."
        )


def check_min_time(request: Request) -> None:
    if request.time and request.min_time and request.min_time > request.time:
        raise Refused(
            f"--min-time {format_duration(request.min_time)} is longer than "
            f"--time {format_duration(request.time)}. Shorten the one, or lengthen the other."
        )


def grown(requests: Requests, ran: Request, limit: str) -> Requests | None:
    """For the attempt after one that went over its `limit`, "mem" or "time"; None if none is left.

    The request that ran takes its next value, and so does each that has the same values.
    """
    used, *planned = _values(ran, limit)
    before = _values(requests[ran.alternative], limit)
    higher = tuple(value for value in before if planned and value and value > used)
    if not higher:
        return None
    return tuple(
        _with_values(each, limit, higher) if _values(each, limit) == before else each
        for each in requests
    )


def later_values(request: Request) -> list[Request]:
    """The request as it would be with each of its later limits."""
    return [
        *(request._replace(mem=mem) for mem in request.more_mem),
        *(request._replace(time=time) for time in request.more_time),
    ]


def _applying(changes: Changes, request: Request, first: Request) -> Changes:
    kept: dict[str, Any] = {}
    for name in ("allocs", "cpus", "gpus"):
        if getattr(request, name) != getattr(first, name):
            kept[name] = None
    for limit in ("mem", "time"):
        own, of_first, new = _values(request, limit), _values(first, limit), getattr(changes, limit)
        is_overtaken = new and own[0] and own[0] < new[0]
        if own != of_first and not is_overtaken:
            kept[limit] = None
    return changes._replace(**kept)


def _changed(request: Request, changes: Changes) -> Request:
    if changes.allocs is not None:
        request = request._replace(allocs=changes.allocs)
    if changes.gpus is not None:
        has_one_each = not request.all_cpus and request.cpus == max(request.gpus // PARTS, 1)
        cpus = max(request.cpus, changes.gpus // PARTS) if has_one_each else request.cpus
        request = request._replace(gpus=changes.gpus, all_gpus=False, cpus=cpus)
    if changes.cpus is not None:
        request = request._replace(cpus=changes.cpus, all_cpus=False, all_gpus=False)
    for limit in ("mem", "time"):
        if values := getattr(changes, limit):
            request = _with_values(request, limit, values)
    return request


def _values(request: Request, limit: str) -> tuple[Any, ...]:
    return (
        (request.mem, *request.more_mem) if limit == "mem" else (request.time, *request.more_time)
    )


def _with_values(request: Request, limit: str, values: tuple[Any, ...]) -> Request:
    if limit == "mem":
        return request._replace(mem=values[0], more_mem=values[1:])
    return request._replace(time=values[0], more_time=values[1:])
