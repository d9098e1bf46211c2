"""What `pq report` asks, and what it is told. Times are seconds since the epoch; None is unknown.

The keys that `pq report --json` prints are explained in `docs/report.md`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

from pilot.model.units import total
from pilot.protocol.views import Hours, Report

QUEUE, CAMPAIGN, JOB = GROUPINGS = ("queue", "campaign", "job")

# The other kinds of row.
WORKERS = "workers"  # started by hand
PART = "part"  # one `--alloc` name of the workers in the row above, whose sums include it
MORE = "more"  # the cheapest jobs or campaigns, if there are too many to list
NAME = "name"  # on the page, if there are many jobs: all that have one name
FORGOTTEN = "forgotten"
NO_JOB = "no_job"  # what allocations have counted as used, and no attempt accounts for
TOTAL = "total"


class Question(NamedTuple):
    by: str = QUEUE
    selectors: Sequence[str] | None = None  # None is everything, forgotten jobs included
    since: float | None = None
    ago: float | None = None  # in place of `since`: seconds before the server's present
    with_allocations: bool = False  # each of them, with its timeline
    with_page: bool = False


class BusyHours(TypedDict):
    """Core-hours or GPU-hours."""

    paid: float | None  # these two are None for jobs, which hold no nodes
    idle: float | None
    used: float  # reserved by attempts
    measured: float  # the part of `used` for which `busy` is known
    busy: float | None


class Row(TypedDict):
    kind: str
    name: str | None
    node_hours: Hours | None  # of what pq has bought
    core_hours: BusyHours
    gpu_hours: BusyHours


class JobFacts(TypedDict):
    id: int
    campaign: str | None
    state: str
    waited: float | None  # from its submit until its first task started
    run_time: float | None


class WorkRow(Row):
    """Of a job or a campaign."""

    jobs: dict[str, int]  # by state
    tasks: dict[str, int]
    job: JobFacts | None


class Advice(TypedDict):
    name: str
    jobs: str  # such as "jobs 3-7, 9"
    tasks: int  # the finished ones on which it rests
    findings: Sequence[str]
    options: str  # to paste
    core_hours: float  # these two would not have been reserved
    gpu_hours: float


class FailureGroup(TypedDict):
    tasks: int
    is_estimate: bool  # the count comes from a sample
    core_hours: float
    how: str  # such as "exit code 1"
    words: str | None  # of one of them
    jobs: str
    example: str  # as JOB.TASK
    host: str | None  # if all were on one


class Rerun(TypedDict):
    """The attempts that ended for one reason, and whose tasks went on."""

    reason: str
    attempts: int
    core_hours: float


class Phases(TypedDict):
    """Where the time of a queue's nodes went, or that of some hand-started workers' cores."""

    name: str | None
    kind: str
    queued: float  # hours, like the next three
    starting: float
    running: float
    idle: float
    usual_wait: float | None  # these two are medians, in seconds
    usual_start: float | None


class AllocationRow(TypedDict):
    id: str
    batch_id: str | None
    nodes: int
    state: str
    reason: str | None
    waited: float
    started: float | None
    node_hours: Hours


class Lane(TypedDict):
    """One or more nodes. Each list has a value for each step, as a share of the lane's height."""

    first: str  # hosts
    last: str
    hosts: int
    held: Sequence[float]
    layers: Sequence[tuple[int, Sequence[float]]]  # each with its place in `Timeline.series`
    failures: Sequence[int]  # the steps in which an attempt failed


class Chart(TypedDict):
    name: str | None
    kind: str
    queued: Sequence[float]  # nodes in the batch queue, for each step
    lanes: Sequence[Lane]


class Timeline(TypedDict):
    start: float
    end: float
    steps: int
    series: Sequence[str | None]  # None stands for all other jobs
    charts: Sequence[Chart]


class Page(TypedDict):
    """What the page shows beyond the command. No list grows with the work."""

    queues: Sequence[Row]
    campaigns: Sequence[WorkRow]
    jobs: Sequence[WorkRow]
    failures: Sequence[FailureGroup]
    other_failures: int  # tasks
    canceled: dict[str, int]  # tasks, by reason
    reruns: Sequence[Rerun]
    phases: Sequence[Phases]
    allocations: Sequence[AllocationRow]  # those that idled most
    allocation_count: int
    timeline: Timeline | None


class Answer(Report):
    since: float | None
    by: str
    rows: Sequence[Row]
    total: Row
    advice: Sequence[Advice]  # that which saves most comes first
    notes: Sequence[str]
    page: Page | None


def total_busy_hours(parts: Iterable[BusyHours]) -> BusyHours:
    listed = list(parts)
    busy = [each["busy"] for each in listed if each["busy"] is not None]
    return {
        "paid": total(each["paid"] for each in listed),
        "idle": total(each["idle"] for each in listed),
        "used": sum(each["used"] for each in listed),
        "measured": sum(each["measured"] for each in listed),
        "busy": sum(busy) if busy else None,
    }
