"""What the server answers to clients. Times are seconds since the epoch."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict


class Progress(NamedTuple):
    job: int
    state: str
    waiting: int = 0
    running: int = 0
    finished: int = 0
    failed: int = 0
    canceled: int = 0
    stuck: str | None = None  # why nothing known can ever run what waits


class CallResult(NamedTuple):
    task: int
    state: str
    reason: str | None
    message: str | None
    value: bytes | None


class ServerSummary(TypedDict):
    host: str
    pid: int
    version: str
    port: int
    started: float


class ServerInfo(ServerSummary):
    epoch: int
    features: Sequence[str]  # see `pilot.protocol.features`
    warnings: Sequence[str]  # what its host denies it at present; older servers lack both
    losses: Sequence[str]  # what its store has lost, or nearly
    dropped: bool  # this connection has missed a frame, and gets no more pushes


class Submitted(TypedDict):
    jobs: Sequence[int]
    notes: Sequence[str]
    slurm_id: int | None  # of a lone Slurm script. Older servers lack it


class Edited(TypedDict):
    tasks: int
    jobs: str  # those that were changed, such as "jobs 3-7, 9"
    downstream: int  # of a retry: the tasks that `--downstream` has revived, or else would
    notes: Sequence[str]


class EventPage(TypedDict):
    rows: Sequence[dict[str, Any]]
    cursor: int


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
    campaign: str | None
    run_time: float | None  # for how long any of its tasks has run
    on_hold: bool
    begin: float | None
    use: "UseView | None"  # by those running tasks of which it is known; None unless some run
    open: bool  # its executor may add calls


class UseView(TypedDict):
    """What is in use at present. None is unknown."""

    cpus: float | None  # 1.0 is one busy CPU
    mem: int | None
    gpu: float | None  # 1.0 is one busy GPU
    gpu_mem: int | None


class OutcomeView(TypedDict):
    """How an attempt went, or goes so far. Older servers lack `cpus` and what follows it."""

    state: str  # that of an earlier attempt may also be continued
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
    cpus: int | None  # these two are reserved, over all nodes
    gpus: float | None
    gpu_time: float | None  # these two are as in `Measured`
    peak_gpu_mem: int | None
    use: UseView | None  # over all nodes; None unless it runs


class TaskView(OutcomeView):
    job: int
    task: int
    cwd: str
    entry: str | None


class RequestView(TypedDict):
    alloc: Sequence[str]
    nodes: int
    cpus: int | None  # None is all of a node's, here and in `gpus`
    gpus: float | None
    mem: int | None
    time: float | None
    min_time: float | None
    later_mem: Sequence[int]
    later_time: Sequence[float]
    resources: dict[str, float]
    tags: Sequence[str]
    not_tags: Sequence[str]
    alternative: int


class AttemptView(OutcomeView):
    request: RequestView | None


class ParentView(TypedDict):
    kind: str  # after, after_any or after_each
    job: int
    task: int | None
    state: str  # or forgotten


class Details(TypedDict):
    """Of one task, or of an array as a whole."""

    job: int
    task: int | None
    name: str
    campaign: str | None
    state: str
    reason: str | None
    on_hold: bool
    begin: float | None
    submitted: float
    command: Sequence[str]
    cwd: str
    array: str | None
    tasks: dict[str, int]
    entry: str | None
    request: RequestView  # of the next attempt
    alternatives: Sequence[RequestView]
    options: dict[str, Any]  # the others that are set, by their keywords
    parents: Sequence[ParentView]
    attempts: Sequence[AttemptView]
    use: UseView | None  # as in `TaskView` or `JobView`


class JobPage(TypedDict):
    rows: Sequence[JobView]
    cursor: int | None  # None after the last page


class TaskPage(TypedDict):
    rows: Sequence[TaskView]
    cursor: int | None


class FoundTask(TaskView):
    name: str  # its job's
    reserved: UseView | None  # None unless it runs


class FoundTasks(TypedDict):
    rows: Sequence[FoundTask]
    cursor: tuple[int, int] | None  # a job and a task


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
    placeholders: bool  # `cwd` differs from task to task
    open_mode: str | None  # a batch script's
    has_reruns: bool  # some task has had, or is to have, a second attempt
    serial: int  # these two give the ids in the paths of `pq as-slurm`
    spans: Sequence[tuple[int, int, int]] | None


class AttemptOutput(TypedDict):
    attempt: int
    node: str  # its first
    extents: Sequence[Sequence[int | None]]  # these two are as in `Ended`
    checksums: Sequence[int | None]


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


class PoolView(TypedDict):
    cpus: int
    cpu_ids: Sequence[int] | None  # None if it has all of the worker's CPUs
    gpus: int
    gpu_ids: Sequence[str]
    tasks: int  # running in this pool
    cpus_used: int  # these two count the tasks of overlapping pools too
    gpus_used: float


class WorkerView(TypedDict):
    id: int
    host: str
    pid: int
    state: str  # running, suspect, draining, stopping, set_aside; lost or stopped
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
    version: str  # of its pq
    outdated: bool  # it is of an older release than the server
    pools: dict[str, PoolView]
    use: UseView | None  # by its tasks; None once it is gone. Older servers lack it


class AllocationView(TypedDict):
    id: str
    batch_id: str | None
    nodes: int
    state: str  # submitting, unknown, pending, running, suspended, ending; ended or failed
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


class QueueCheck(TypedDict):
    backend: str
    walltime: float | None
    sizes: Sequence[int]
    faults: Sequence[tuple[int, str]]  # the sizes that would never start, and why
    unasked: str | None  # why the site could not be asked about them all
    last_number: int  # of the queue's allocations so far


class TestedNode(TypedDict):
    worker: int
    host: str
    cpus: int
    gpus: int
    mem: int
    pins: bool


class TestedAllocation(TypedDict):
    backend: str
    gpus: int  # this and the next are its queue's keys
    scratch: Sequence[str]
    nodes: Sequence[TestedNode]


class Recipe(TypedDict):
    """What a client needs to find the queues that a batch script means."""

    name: str
    partition: str | None
    constraint: str | None
    gpu_type: str | None
    sizes: Sequence[int]
    offer: Sequence[Any]  # the fields of an `Offer`, for its largest size
    backend: str
    is_remote: bool  # its batch commands run on another host
    exclusive: bool
    hyperthreads: bool
    pinned_only: bool
    walltime: float | None
    extra_args: Sequence[str]


class Settings(TypedDict):
    resources: dict[str, float]  # the counters over all nodes
    notifies: bool  # there is a `notify` line
    default_queue: str | None  # for a small task that names none. Older servers lack it


class Status(TypedDict):
    server: ServerSummary
    jobs: dict[str, int]  # by state
    tasks: dict[str, int]  # by state
    workers: dict[str, float]  # count, cpus, cpus_used, gpus, gpus_used
    queues: Sequence[QueueView]  # with live allocations only
    recent: Sequence[JobView]  # up to 40: stuck, failed, running, waiting, then the latest ended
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
