"""The calls that clients make, and what they get back.

A call is a method name and a tuple of arguments. Times are seconds since the epoch, and lists
arrive as tuples. A *selector* is `"3"`, `"3-7"`, `"last"` or `"all"`: a single id that does not
exist is refused, while a range skips its gaps. Every call but `retry` is safe to repeat.

| Method | Arguments | Value |
|---|---|---|
| `ping` | | `ServerInfo` |
| `submit` | nonce, templates, job specs | `Submitted`; all or nothing; one nonce, one submission |
| `extend` | job, first task id, calls | None; adds to a job of function calls, ended or not |
| `watch` | selectors | `Progress` rows; then pushes `PROGRESS` for these until they end |
| `watch_calls` | job, task ids | `CallResult` rows of those ended; then pushes `RESULTS` |
| `unwatch_calls` | job | None |
| `jobs` | selectors, states, cursor | `Page` of `JobView`; no states means any |
| `tasks` | selector, task id or None, states, cursor | `Page` of `TaskView` |
| `output` | selector | `OutputView` |
| `why` | selector, task id or None | `Explanation` |
| `cancel` | (selector, task id or None) pairs | how many tasks were canceled |
| `withdraw` | job, task ids | the ids canceled: those that no worker holds |
| `retry` | selector | how many tasks wait again |
| `modify` | selector, allocs, priority, time (None keeps each) | how many tasks were changed |
| `forget` | selectors | how many jobs were dropped |
| `status` | | `Status` |
| `report` | | `Report` |
| `events` | cursor (-1: from now), wait | `Page` of events; may wait 5 s for one |
| `workers` | all | `WorkerView` rows |
| `stop_workers` | ids, or None for all | how many were told to stop |
| `queues` | all (ended allocations beyond the last few too) | `QueueView` rows |
| `recipes` | | `Recipe` rows, in file order |
| `load_queues` | text, its absolute path or None | the queues' names |
| `pause_queue`, `resume_queue` | name | None |
| `test_queue` | name | the `AllocationView` of a short allocation; pin a job to its id |
| `cancel_allocations` | `NAME` or `NAME.N` | the ids canceled |
| `allocation_logs` | `NAME` (its latest) or `NAME.N` | (id, text) |
| `relay_output` | one value for `pilot.output.relay.receive` | what that returns |
| `stop` | force | None; the server then ends everything and gives up its claim |
| `leave` | | None; the server gives up its claim and disturbs nothing |

A cursor starts at 0. Pushes stop when the connection is lost, or `ServerInfo.dropped`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

PROGRESS = "progress"  # `Progress` rows: at once when a job ends, else a few times a second
RESULTS = "results"  # (job, `CallResult` rows)


class Progress(NamedTuple):
    job: int
    state: str
    waiting: int
    running: int
    finished: int
    failed: int
    canceled: int
    stuck: str | None  # why nothing known can ever run what waits


class CallResult(NamedTuple):
    task: int
    state: str
    reason: str | None
    message: str | None
    value: bytes | None


class ServerInfo(TypedDict):
    host: str
    pid: int
    version: str
    epoch: int
    port: int
    started: float
    dropped: bool  # this connection has missed a frame, and gets no more pushes


class Submitted(TypedDict):
    jobs: Sequence[int]
    notes: Sequence[str]


class Page(TypedDict):
    rows: Sequence[Any]
    cursor: int | None  # None after the last page; events always have one


class JobView(TypedDict):
    id: int
    name: str
    state: str
    reason: str | None  # of a job that failed or was canceled: that of its first such task
    tasks: dict[str, int]  # by state
    command: Sequence[str]
    cwd: str
    alloc: Sequence[str]
    priority: int
    key: str | None
    submitted: float
    started: float | None
    ended: float | None
    waits_for: Sequence[int]  # the unended jobs that it comes after
    stuck: str | None


class TaskView(TypedDict):
    job: int
    task: int
    state: str
    reason: str | None
    exit_code: int | None
    signal: int | None
    attempt: int  # 0 before the first
    alloc: str | None  # the queue's name
    batch_id: str | None
    nodes: Sequence[str]
    started: float | None
    ended: float | None
    cpu_time: float | None
    peak_mem: int | None
    message: str | None


class OutputView(TypedDict):
    """All that is needed to find a job's output."""

    job: int
    name: str
    cwd: str
    stdout: str | None
    stderr: str | None
    array: bool
    store: str  # as in `Welcome`
    submitted: float


class QueueVerdict(TypedDict):
    name: str
    reason: str


class Explanation(TypedDict):
    job: int
    task: int | None
    state: str
    summary: str
    queues: list[QueueVerdict]
    details: list[str]  # each may have several lines
    hints: list[str]


class WorkerView(TypedDict):
    id: int
    host: str
    pid: int
    state: str  # running, suspect, stopping, set_aside; lost or stopped
    reason: str | None
    allocs: Sequence[str]
    allocation: str | None
    batch_id: str | None
    group: str | None
    cpus: int
    gpus: int
    gpu_ids: Sequence[str]
    mem: int
    tags: Sequence[str]
    resources: dict[str, float]
    tasks: int  # running now
    cpus_used: int
    gpus_used: float
    time_left: float | None


class AllocationView(TypedDict):
    id: str
    batch_id: str | None
    nodes: int
    state: str  # submitting, unknown, pending, running, ending; ended or failed
    reason: str | None
    hopeless: bool  # it pends for a reason that waiting does not cure
    workers: int
    submitted: float
    estimated_start: float | None
    started: float | None
    ended: float | None


class QueueView(TypedDict):
    name: str
    state: str  # active or paused; removed, while allocations of a dropped queue live on
    reason: str | None
    backend: str
    allocations: Sequence[AllocationView]


class Recipe(TypedDict):
    """What a client needs to find the queues that a batch script means."""

    name: str
    partition: str | None
    constraint: str | None
    gpu_type: str | None
    sizes: Sequence[int]
    offer: Sequence[Any]  # the fields of an `Offer`, for its largest size


class Status(TypedDict):
    server: ServerInfo
    jobs: dict[str, int]  # by state
    tasks: dict[str, int]  # by state
    workers: dict[str, float]  # count, cpus, cpus_used, gpus, gpus_used
    queues: Sequence[QueueView]  # with live allocations only
    recent: Sequence[JobView]  # up to 40: the oldest unended jobs, then the latest ended
    warnings: Sequence[str]


class Hours(TypedDict):
    paid: float
    used: float
    idle: float


def total_hours(parts: Iterable[Hours]) -> Hours:
    listed = list(parts)
    return Hours(
        paid=sum(hours["paid"] for hours in listed),
        used=sum(hours["used"] for hours in listed),
        idle=sum(hours["idle"] for hours in listed),
    )


class AllocationUse(AllocationView):
    node_hours: Hours
    gpu_hours: Hours
    timeline: Sequence[tuple[float, float, float]]  # from, to, and the share in use


class QueueUse(TypedDict):
    name: str
    node_hours: Hours
    gpu_hours: Hours
    budget: float | None
    allocations: Sequence[AllocationUse]  # those that started


class Report(TypedDict):
    time: float
    queues: Sequence[QueueUse]
    jobs: dict[str, int]
    tasks: dict[str, int]
