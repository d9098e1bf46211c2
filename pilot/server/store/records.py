"""What the bodies of rows hold. New fields go last and have defaults, so old rows still read."""

from dataclasses import fields
from typing import Any, NamedTuple

from autoalloc.allocation import Account, Allocation, Usage
from autoalloc.backends.base import Order
from autoalloc.queue import Queue
from pilot.model.ranges import Span
from pilot.protocol.messages import Profile


class JobRecord(NamedTuple):
    """The part of a job that never changes."""

    command: tuple[str, ...]
    name: str
    array: tuple[Span, ...] | None
    entries: int | None  # how many it was submitted with
    after: tuple[int, ...]
    after_any: tuple[int, ...]
    key: str | None
    submitted: float


class ProgressRecord(NamedTuple):
    count: int  # type: ignore[assignment]
    cursor: int
    skipped: tuple[int, ...]
    rest_canceled: tuple[str, float] | None
    finished: int
    failed: int
    canceled: int
    fail_reason: str | None
    cancel_reason: str | None
    started: float | None
    ended: float | None


class SlotRecord(NamedTuple):
    id: int
    worker: int
    cpus: int
    gpus: tuple[int, ...]  # places in the worker's list
    is_guest: bool


class RunRecord(NamedTuple):
    id: int
    assigned: float
    slots: tuple[SlotRecord, ...]
    reports: tuple[tuple[int, tuple[Any, ...]], ...]  # of a multi-node run: worker and `Ended`


class TaskRecord(NamedTuple):
    """A task that has been given out, and has not ended."""

    attempt: int
    failures: int
    restarts: int
    avoid: tuple[int, str] | None
    min_time: float | None
    note: str | None
    run: RunRecord | None


class Outcome(NamedTuple):
    state: str
    reason: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    attempt: int = 0
    alloc: str | None = None
    batch_id: str | None = None
    nodes: tuple[str, ...] = ()
    started: float | None = None
    ended: float | None = None
    cpu_time: float | None = None
    peak_mem: int | None = None
    message: str | None = None
    stderr_tail: str | None = None


class WorkerRecord(NamedTuple):
    profile: Profile
    session: int
    joined: float
    deadline: float | None
    allocation: str | None  # its id
    stop_reason: str | None  # why it has been told to stop
    set_aside: str | None
    state: str | None = None  # once it is gone: lost or stopped
    reason: str | None = None


_ALLOCATION_FIELDS = (
    *("submitted", "is_test", "state", "batch_id", "reason", "hopeless", "estimated_start"),
    *("started", "ended", "released", "joined", "worked", "at_fault"),
)
_ACCOUNT_FIELDS = (
    *("name", "last_number", "spent", "paused", "paused_by_user", "strikes", "cpus", "mem"),
    "excluded",
)


def allocation_body(allocation: Allocation) -> dict[str, Any]:
    return {name: getattr(allocation, name) for name in _ALLOCATION_FIELDS} | {
        "order": _by_name(allocation.order) | {"queue": _by_name(allocation.queue)},
        "usage": _by_name(allocation.usage),
    }


def read_allocation(body: dict[str, Any]) -> Allocation:
    order = Order(**body["order"] | {"queue": Queue(**body["order"]["queue"])})
    usage = Usage(**body["usage"] | {"samples": list(body["usage"]["samples"])})
    body.update(order=order, usage=usage)
    return Allocation(**body)


def account_body(account: Account) -> dict[str, Any]:
    recipe = account.recipe and _by_name(account.recipe)
    return {name: getattr(account, name) for name in _ACCOUNT_FIELDS} | {"recipe": recipe}


def read_account(body: dict[str, Any]) -> Account:
    body.update(recipe=body["recipe"] and Queue(**body["recipe"]))
    return Account(**body)


def _by_name(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}
