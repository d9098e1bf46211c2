"""What the bodies of rows hold.

A record is stored as a list of its fields, so a new field goes last and has a default. Readers
ignore fields that they do not know. A field that changes what a task does also needs a new format
version, so that an older release refuses the store and does not run the task without it.
"""

import zlib
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar, cast

from autoalloc.allocation import Account, Allocation, Usage
from autoalloc.backends.base import Order
from autoalloc.queue import Queue
from pilot.model.job import TaskName
from pilot.model.matching import Request
from pilot.model.ranges import Span
from pilot.protocol.messages import Ended, Measured, Profile
from pilot.protocol.wire import unpack

T = TypeVar("T")

FORGOTTEN_COSTS = "forgotten_costs "  # with an hour's number, the key in `meta` of such a list

_COMPRESSED_FROM = 8192  # bytes of events: bulk calls write that much in a turn, and tasks seldom
_ZLIB_MARK = b"x"  # with which no msgpack list begins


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
    serial: int = 0  # of its first task, if it has a stored script; see `Run.serial`
    after_each: tuple[int, ...] = ()
    after_tasks: tuple[TaskName, ...] = ()
    after_any_tasks: tuple[TaskName, ...] = ()
    campaign: str | None = None
    hold: bool = False  # how it was submitted; its progress has the present
    begin: float | None = None
    notify: bool = False


class Reopening(NamedTuple):
    """When a job ceased to be ended. It holds no time, since servers' clocks may differ."""

    number: int  # counted over the whole store
    last_job: int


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
    round: int = 0  # how often it was retried
    retried: int = 0  # unfinished outcomes of earlier rounds, which stand for waiting tasks
    canceling: str | None = None  # the reason, while its function calls are canceled in slices
    unready: int = 0  # tasks without an object or a row, whose own parents have yet to finish
    on_hold: bool = False
    reopened: Reopening | None = None  # the latest
    passed: tuple[TaskName, ...] = ()  # those of `after_any_tasks` that have ended
    has_own_requests: bool = False  # some unfinished outcome may have them
    ran: float | None = None  # for how long any task ran, apart from `stretch`; None if unknown
    stretch: tuple[float, float] | None = None  # of the ended attempts since nothing last ran
    is_open: bool = False  # its executor may add calls
    cut_short: str | None = None  # the reason, if it was closed before its executor was shut down
    reads: tuple[int, ...] = ()  # the other jobs whose results its calls take


class SlotRecord(NamedTuple):
    id: int
    worker: int
    cpus: int
    gpus: tuple[int, ...]  # places in the worker's list
    is_guest: bool
    pool: str | None = None
    zones: tuple[int, ...] = ()


class NodeReport(NamedTuple):
    worker: int
    ended: Ended


class RunRecord(NamedTuple):
    id: int
    assigned: float
    slots: tuple[SlotRecord, ...]
    reports: tuple[NodeReport, ...]  # from those nodes of a multi-node run that have ended
    request: Request  # the job's may have been modified since
    has_new_time: bool = False  # its `time` was changed after it was sent
    counted: float = 0.0  # of a lost run: the seconds that its allocation has counted as used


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
    request: Request | None = None  # of the last attempt; format version 1 did not keep it
    stdout_tail: str | None = None
    own: tuple[Request, ...] | None = None  # as in `TaskRecord`, for a retry
    extents: tuple[tuple[int | None, int | None], ...] = ()  # these two are as in `Ended`
    checksums: tuple[int | None, ...] = ()
    measured: Measured | None = None
    cpus: int | None = None  # these two were reserved for it, over all nodes
    gpus: float | None = None


class Doubt(NamedTuple):
    """A failure that is not final yet, since its node may be to blame."""

    worker: int
    outcome: Outcome
    has_begun: bool


class LostRun(NamedTuple):
    """A run whose workers were all lost. They may come back with it."""

    run: RunRecord
    restarts: int  # the task's, before the loss


class TaskRecord(NamedTuple):
    """A task that has been given out, and has not ended."""

    attempt: int
    failures: int
    restarts: int
    avoid: tuple[int, str] | None
    min_time: float | None
    note: str | None
    run: RunRecord | None
    bounces: int = 0
    doubt: Doubt | None = None
    lost_run: LostRun | None = None
    victim_of: tuple[tuple[int, str], ...] = ()
    own: tuple[Request, ...] | None = None  # its requests, if they are not its job's
    is_unready: bool = False


class EndingRun(NamedTuple):
    """The run of a canceled task, whose processes may still live."""

    job: int
    task: int
    workers: tuple[int, ...]
    counters: tuple[tuple[str, int], ...] = ()  # which it holds until it is gone


class WorkerRecord(NamedTuple):
    profile: Profile
    session: int
    joined: float
    deadline: float | None = None
    allocation: str | None = None  # its id
    stop_reason: str | None = None  # why it has been told to stop
    set_aside: str | None = None
    state: str | None = None  # once it is gone: lost or stopped
    reason: str | None = None
    set_aside_until: float | None = None
    left: float | None = None  # once it is gone: when it was last heard. Older releases lack it


class ForgottenCost(NamedTuple):
    """Some attempts of forgotten jobs; see `jobs/costs.py`."""

    alloc: str | None
    is_by_hand: bool
    start: float
    end: float
    amounts: tuple[float, ...]


_ALLOCATION_FIELDS = (
    *("submitted", "is_test", "state", "batch_id", "reason", "hopeless", "estimated_start"),
    *("started", "ended", "released", "joined", "worked", "at_fault"),
    *("suspended_since", "seconds_suspended"),
)
_ACCOUNT_FIELDS = (
    *("name", "last_number", "spent", "paused", "paused_by_user", "strikes", "cpus", "mem"),
    "excluded",
)


def events_body(packed: bytes) -> bytes:
    return zlib.compress(packed, 1) if len(packed) >= _COMPRESSED_FROM else packed


def read_events(body: bytes) -> Any:
    return unpack(zlib.decompress(body) if body.startswith(_ZLIB_MARK) else body)


def allocation_body(allocation: Allocation) -> dict[str, Any]:
    return {name: getattr(allocation, name) for name in _ALLOCATION_FIELDS} | {
        "order": _by_name(allocation.order) | {"queue": _by_name(allocation.queue)},
        "usage": _by_name(allocation.usage),
    }


def read_allocation(body: dict[str, Any]) -> Allocation:
    order = _from_names(Order, body["order"], queue=_from_names(Queue, body["order"]["queue"]))
    usage = _from_names(Usage, body["usage"], samples=list(body["usage"]["samples"]))
    return _from_names(Allocation, body, order=order, usage=usage)


def account_body(account: Account) -> dict[str, Any]:
    recipe = account.recipe and _by_name(account.recipe)
    return {name: getattr(account, name) for name in _ACCOUNT_FIELDS} | {"recipe": recipe}


def read_account(body: dict[str, Any]) -> Account:
    return _from_names(Account, body, recipe=body["recipe"] and _from_names(Queue, body["recipe"]))


def _from_names(kind: type[T], body: dict[str, Any], **converted: object) -> T:
    """The inverse of `_by_name`, less the fields that this release does not know."""
    known = {field.name for field in fields(cast(Any, kind))}
    return kind(**{name: value for name, value in body.items() if name in known} | converted)


def _by_name(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}
