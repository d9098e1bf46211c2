"""`BatchSystem`: all that pq knows of one batch system, and the plain values that it answers with.

Workers, and clients inside a batch job, import every system's `system.py`. Those files therefore
import nothing slow: what only the server or `pq init` needs, they import in the method that needs
it. The methods for workers must not do that, as an upgrade may replace a running worker's files.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from autoalloc.backends.traits import PartitionTraits

if TYPE_CHECKING:  # their dataclasses are slow to load
    from autoalloc.backends.base import Backend, Order
    from autoalloc.backends.host import Host
    from autoalloc.backends.partition import Ask, Partition
    from autoalloc.queue import Queue

# What pq must set itself in a batch command. "one job": that it queues one job, with pq's script.
Reserved = Literal["nodes", "walltime", "name", "one job"]

# Runs a command in the given environment. Returns its output, which is empty if it gave none.
Query = Callable[[Sequence[str], Mapping[str, str]], str]


class Variables(NamedTuple):
    """The names of a batch system's environment variables, by what pq does with them."""

    # Set inside a job. It must end in JOB_ID or JOBID, which is how clients notice a job cheaply.
    job_id: str
    job_name: str
    array_index: tuple[str, ...]  # each holds a task's id within its array
    # These describe a job. They go neither into new allocations nor into tasks submitted from it.
    job_prefixes: tuple[str, ...]
    job_others: tuple[str, ...]
    # These silently change what the batch commands do, so pq runs its own without them.
    command_prefixes: tuple[str, ...]
    # The user's or the site's settings, which stay despite their prefix.
    kept_for_commands: tuple[str, ...]
    kept_for_tasks: tuple[str, ...]
    # What the system's launcher needs in order to start workers in the enclosing job.
    launcher_prefixes: tuple[str, ...]
    # A task gets these from its allocation, unchanged.
    inherited: tuple[str, ...]
    # These differ between the nodes of a job.
    per_node: tuple[str, ...]
    # A pattern for each NAME or NAME=VALUE that the system sets. All others are the site's.
    own: str
    # The system's name for this node, if that may differ from the host name.
    node_name: str | None = None
    node_place: str = ""  # this node's position in the job
    # In an allocation: the id of a process that ends when the system signals its whole session.
    witness: str = ""


class Installation(NamedTuple):
    """Signs that the system is installed on this machine."""

    submit_command: str
    survey_command: str  # the one that `BatchSystem.partitions` needs
    files: tuple[str, ...]
    variable_prefix: str


class EnclosingJob(NamedTuple):
    """What each node has in the batch job that the user started the server in."""

    hosts: tuple[str, ...]  # empty if only this machine can be reached
    cpus: int | None = None  # None if only the workers can tell
    gpus: int | None = None  # None for as many as this machine has
    mem: int | None = None


class Grant(NamedTuple):
    """What a batch job has on this node. None stands for unknown."""

    cpus: int | None  # as the system counts them, so perhaps hardware threads
    mem: int | None = None


class Period(NamedTuple):
    """In seconds since the epoch."""

    start: float
    end: float | None  # when the time runs out


class NodeShare(Protocol):
    """What a job has on one of its nodes."""

    @property
    def host(self) -> str: ...
    @property
    def cpus(self) -> int: ...
    @property
    def gpus(self) -> Sequence[str]: ...
    @property
    def ranks(self) -> int: ...
    @property
    def cpus_per_rank(self) -> int: ...


class JobShape(NamedTuple):
    """A job of some size, as seen from one of its nodes."""

    nodes: Sequence[NodeShare]
    node_rank: int  # this node's index in `nodes`
    mem: int  # bytes per node, or 0 if none were asked for
    folder: str  # where it was submitted
    hostfile: str  # a file with a line per rank
    queue: str = ""  # pq's


class BatchSystem(ABC):
    name: str  # the `backend` of its queues
    variables: Variables
    installation: Installation
    has_srun: bool  # tasks can start ranks with srun, through the worker's wrapper
    names_gpus: bool  # a job that has GPUs always finds them in CUDA_VISIBLE_DEVICES or its like
    counts_exclusive_cpus: bool  # `Grant.cpus` is right on an exclusive node too

    # Buying allocations.

    @abstractmethod
    def backend(self, host: "Host") -> "Backend":
        """Submits, lists and cancels allocations, with commands that run on `host`."""

    # The queue file.

    @abstractmethod
    def partitions(self, ask: "Ask") -> "list[Partition]":
        """What the cluster reports of itself, for a first queue file. May raise `BackendError`."""

    @abstractmethod
    def reserved_by(self, word: str, previous: str) -> Reserved | None:
        """What this word of `extra_args`, after `previous`, would take out of pq's hands."""

    @abstractmethod
    def queue_fault(self, queue: "Queue", quoted: Callable[[str], str]) -> tuple[str, str] | None:
        """A key whose value the system would misread, and a message that uses `quoted` on it."""

    # Batch scripts.

    @abstractmethod
    def partition_traits(self, ask: "Ask") -> dict[str, PartitionTraits]:
        """By partition, with the default one under "" too. May raise `BackendError`."""

    def users_jobs(self, ask: "Ask") -> set[str] | None:
        """The ids of the user's jobs that a dependency could name; None if that is unknown."""
        return None

    # A server that runs inside the user's own batch job, and uses that job's nodes.

    @abstractmethod
    def enclosing_job(self, environment: Mapping[str, str]) -> EnclosingJob | None:
        """The live job that `environment` belongs to, if there is one."""

    @abstractmethod
    async def launch_command(
        self, host: "Host", order: "Order", job: str, command: Sequence[str]
    ) -> Sequence[str]:
        """The command that runs the node script's `command` once on each node of `job`."""

    @abstractmethod
    async def signal_workers(self, host: "Host", order: "Order", job: str) -> bool:
        """Sends SIGTERM to the workers so launched. False if the launcher is to get it instead."""

    # A worker inside a batch job.

    @abstractmethod
    def grant(self, environment: Mapping[str, str]) -> Grant | None:
        """What the job of `environment` has here. None if this machine is not one of its nodes."""

    @abstractmethod
    def counts_threads(self, environment: Mapping[str, str]) -> bool:
        """True if `Grant.cpus` counts hardware threads, not cores."""

    @abstractmethod
    def seconds_left(self, job: str, environment: Mapping[str, str], query: Query) -> float | None:
        """What is left of the job's walltime, if that can be learned. The date may be wrong."""

    @abstractmethod
    def job_variables(self, shape: JobShape) -> dict[str, str]:
        """The variables that the system would set for a job of this shape."""

    @abstractmethod
    def array_variables(self, job: int, array: Sequence[int]) -> dict[str, str]:
        """Those that an array's tasks share. `array` is its first id, last id, size and step."""

    def hosts_in_node_file(self, environment: Mapping[str, str]) -> tuple[str, ...]:
        """The job's nodes as its scripts find them spelled, if this system lists them in a file."""
        return ()

    @abstractmethod
    def task_id(self, number: int, array: tuple[int, int] | None) -> str:
        """The id that a batch script's task sees. `array` is its array's number, and its index."""

    @abstractmethod
    def script_variables(self, task_id: str, attempt: int, period: Period) -> dict[str, str]:
        """Those for one attempt of a batch script."""

    @abstractmethod
    def id_prefixes(
        self, job: str, environment: Mapping[str, str], query: Query
    ) -> set[int] | None:
        """What the bits above the 26th can be in real jobs' ids here. None if that is unknown."""

    @abstractmethod
    def default_threads(self, environment: Mapping[str, str]) -> str | None:
        """The OMP_NUM_THREADS that the system sets by itself in this job, if it sets one."""


def positive_number(environment: Mapping[str, str], name: str) -> int | None:
    """A variable's value, or None if it is unset, zero or not a number."""
    value = environment.get(name, "")
    return int(value) or None if value.isdecimal() else None


def clock(seconds: float | None) -> str:
    """A duration as Slurm lists it, such as 00:01:30 or 2-00:00:00."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(max(int(seconds), 0), 86400)
    return f"{days}-" * bool(days) + time.strftime("%H:%M:%S", time.gmtime(rest))


def host_list(text: str) -> list[str]:
    """The names in one of Slurm's lists, such as `cn[08-10,12],gn1`."""
    names = []
    for item in re.findall(r"(?:[^\s,[]|\[[^]]*\])+", text):
        if not (found := re.fullmatch(r"([^[]*)\[([\d,-]+)\](.*)", item)):
            names.append(item)
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
            for number in range(int(first), int(last or first) + 1):
                names += host_list(f"{found[1]}{number:0{len(first)}}{found[3]}")
    return names
