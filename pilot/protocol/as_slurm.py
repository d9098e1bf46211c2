"""What the server tells the stand-ins of `pq as-slurm` about Slurm scripts' jobs."""

from collections.abc import Iterator
from typing import NamedTuple

from pilot.model.job import Labels
from pilot.model.matching import Request
from pilot.model.ranges import Span
from pilot.protocol.rpc import Api
from pilot.protocol.schema import trusted

# A job's or a task's Slurm id, with an array's index after the former, or None.
Target = tuple[int, int | None]


class Choice(NamedTuple):
    """Which tasks to list. Ids that name nothing are passed over."""

    targets: tuple[Target, ...] | None = None  # None for all
    names: tuple[str, ...] = ()  # in either case; none for any
    ended_since: float | None = None  # None leaves out all that have ended and have no process


class Tasks(NamedTuple):
    """One task, or several in a row that no worker has had."""

    position: int
    count: int  # type: ignore[assignment]
    state: str
    reason: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    attempt: int = 0
    alloc: str | None = None
    nodes: tuple[str, ...] = ()
    started: float | None = None
    ended: float | None = None
    cpu_time: float | None = None
    peak_mem: int | None = None
    cpus: int | None = None
    request: Request | None = None  # if it is not its job's
    is_ending: bool = False  # it was canceled, and its processes may live


class Script(NamedTuple):
    """A job, with some of its tasks."""

    job: int
    serial: int
    count: int  # type: ignore[assignment]
    array: tuple[Span, ...] | None
    name: str
    labels: Labels
    path: str
    cwd: str
    streams: tuple[str | None, str | None, str | None]  # the patterns of stdin, stdout and stderr
    request: Request
    default: str | None  # the queue that it is shown in if it names none
    ranks: int
    cpus: int  # over all nodes, where these differ; else 0
    cpus_per_rank: int
    threads: int  # as in `Spread`
    priority: int
    max_parallel: int | None
    may_requeue: bool
    submitted: float
    begin: float | None
    waits_for: str  # in Slurm's words, such as `Dependency`
    dependency: str  # as given, while it holds the job back
    mem_per_cpu: int
    now: float  # by the server's clock
    tasks: tuple[Tasks, ...]


class Page(NamedTuple):
    scripts: tuple[Script, ...]
    cursor: tuple[int, int] | None  # a job and a position; None after the last page


def scripts(server: Api, choice: Choice) -> Iterator[Script]:
    """In order of submission. A large array comes in several parts."""
    cursor: tuple[int, int] | None = (0, 0)
    while cursor is not None:
        found, cursor = trusted(Page, server.slurm_jobs(choice, cursor))
        yield from found
