"""What server and worker say to each other.

A worker opens a numbered session with `Hello`, which lists all that it holds. Frames within a
session are numbered too. After a gap, a reconnect or a restart it opens the next session, which is
the only way to recover. It keeps each `Ended` until the server acknowledges it.

A *run* is one assignment of a task; its id is never reused, and fences off stale reports.
A *slot* is a share of one worker, on which runs execute one after the other. All but the first
are prefetched: the server may ask for them back.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pilot.model.job import Template
from pilot.model.matching import Pool, Request
from pilot.model.slurm_ids import SlurmIds
from pilot.protocol import legacy
from pilot.protocol.schema import Malformed, reader

# Why a run ended, beyond the reasons for which a task fails.
EXIT = "exit"  # by itself, with any code
LAUNCH = "launch"
TIMEOUT = "timeout"
MEMORY = "memory"
WALLTIME = "walltime"
WORKER_LOST = "worker_lost"
KILLED = "killed"  # by order of the server, or of the task's first node
RETURNED = "returned"  # never started
CANCELED = "canceled"  # by its own scancel or qdel
REQUEUED = "requeued"  # by `scontrol requeue` or qrerun

# What a run was short of, through no fault of its task's.
SHORT_ON_NODE = "node"  # processes, descriptors, memory, or room in the worker's own folder
SHORT_OF_FILES = "files"  # space or quota in the job's folders, or an answer from them
SHORT_OF_STEPS = "steps"  # Slurm allows its batch job no more


class Profile(NamedTuple):
    """Who a worker is and what it offers."""

    uid: str  # random; how the server knows it again
    host: str
    pid: int
    cpus: int
    gpus: tuple[str, ...] = ()  # ids
    mem: int = 0
    resources: tuple[tuple[str, int], ...] = ()  # in parts, sorted
    tags: tuple[str, ...] = ()
    allocs: tuple[str, ...] = ()  # from --alloc
    backfill: bool = False
    group: str | None = None
    allocation: str | None = None  # the token of the allocation that pq started it in
    batch_id: str | None = None
    idle_timeout: float | None = None
    cpu_ids: tuple[int, ...] = ()  # if it pins
    contact: bytes = b""  # how other workers reach it; opaque to the server
    version: str = legacy.VERSION  # of its pq
    features: tuple[str, ...] = ()  # see `pilot.protocol.features`
    place: int = 0  # its node's position in its batch job
    node_script: str = ""  # the id of the script that started it, and that starts it again
    pools: tuple[Pool, ...] = ()  # one for each of `allocs`, or none
    zones: tuple[int, ...] = ()  # with `pools`: the CPUs in each


class Measured(NamedTuple):
    """What the samples of a run have shown. None is unknown. A peak is that of one node."""

    peak_cpus: float | None = None  # the most that it kept busy from one sample to the next
    gpu_time: float | None = None  # busy GPU-seconds, over all nodes
    peak_gpu_mem: int | None = None
    gpu_mem: int | None = None  # what its GPUs on one node have, or its share of that
    is_over_share: bool = False  # it was ended for holding more of a GPU than that


class Present(NamedTuple):
    """What is in use. 1.0 is one busy CPU or GPU, and None is unknown."""

    cpus: float | None = None
    mem: int | None = None
    gpu: float | None = None
    gpu_mem: int | None = None

    @classmethod
    def sum_of_known(cls, parts: Iterable["Present"]) -> "Present":
        known = ([n for n in column if n is not None] for column in zip(*parts, strict=True))
        return cls(*(round(sum(column), 2) if column else None for column in known))


class Sample(NamedTuple):
    """A run on one node, so far."""

    run: int
    cpu_time: float
    peak_mem: int
    present: Present
    measured: Measured


class Ended(NamedTuple):
    """Nothing of this run is left on this worker."""

    run: int
    reason: str = EXIT
    exit_code: int | None = None  # 128 + the signal, if one ended it
    signal: int | None = None
    duration: float = 0.0
    age: float = 0.0  # seconds since it ended; clocks are never compared
    cpu_time: float | None = 0.0  # the first node's includes the others'
    peak_mem: int = 0
    message: str | None = None  # the cause, where the reason does not say it all
    stderr_tail: str | None = None  # of a failure
    warned: bool = False  # it had been sent its --signal, for the allocation's end
    value: bytes | None = None  # of a function call
    warned_of_limit: bool = False  # it had been sent its --signal, for its own --time
    shortage: str | None = None  # `message` has it in words
    full_folder: str | None = None  # the one that lacked space
    has_begun: bool = True  # a process of it was started on this node
    stdout_tail: str | None = None  # of a failure
    extents: tuple[tuple[int | None, int | None], ...] = ()  # by stream; see `output.attempts`
    checksums: tuple[int | None, ...] = ()  # likewise
    measured: Measured | None = None  # None if it ended before its first sample
    is_made_up: bool = False  # by the server, for a lost worker, from its last sample


class Hello(NamedTuple):
    profile: Profile
    time_left: float | None
    held: tuple[int, ...]  # runs that are running or prefetched
    ended: tuple[Ended, ...]
    store: str = ""  # these two are from the last `Welcome` that it accepted, if any
    epoch: int = 0


class Stalled(NamedTuple):
    """All runs that wait for a file system now, each with its cause. A `Hello` clears the list."""

    runs: tuple[tuple[int, str], ...]


class Use(NamedTuple):
    """What the worker's runs use. It is sent only as often as `Welcome` allows."""

    everything: Present
    runs: bytes  # packed `Sample` rows


class Leaving(NamedTuple):
    """Send no more work: the worker is ending its tasks."""

    reason: str


class Goodbye(NamedTuple):
    """Every run that the worker ever started has been reported."""

    reason: str
    is_replaced: bool = False  # its node script is starting another worker


class Farewell(NamedTuple):
    """What a worker saves in the shared folder when no server heard its `Goodbye`."""

    uid: str
    reason: str
    ended: tuple[Ended, ...]
    is_replaced: bool = False  # as in `Goodbye`


class Welcome(NamedTuple):
    """Opens the server's side of a session."""

    worker: int  # 0 for a worker that is being turned away
    epoch: int
    worker_timeout: float
    store: str = ""  # tells this store's jobs from an older one's with the same ids
    hears_stalls: bool = False
    knows_pools: bool = False
    use_interval: float | None = None  # None if it does not hear `Use`


class Define(NamedTuple):
    """Precedes a session's first run with this template."""

    id: int
    template: Template
    forget_others: bool
    environment_of: int | None = None  # an earlier template, whose environment this one shares


class Node(NamedTuple):
    """One node of a multi-node run."""

    worker: int
    host: str
    contact: bytes
    cpus: int
    gpus: tuple[str, ...]


class Run(NamedTuple):
    """A multi-node run goes to each of its workers; the first starts the command."""

    id: int
    slot: int
    template: int
    job: int
    task: int
    attempt: int
    name: str
    command: tuple[str, ...]
    entry: str | bytes | None
    array: tuple[int, int, int] | None  # of an array: its first id, last id and number of tasks
    alloc: str | None  # the queue's name
    cpus: int
    gpus: tuple[str, ...]
    nodes: tuple[Node, ...] = ()  # empty on a single node
    node_rank: int = 0
    overlap: bool = True  # an earlier attempt may still be running somewhere
    request: Request | None = None  # this attempt's, if it differs from the template's
    array_step: int = 1
    serial: int = 0  # of a stored script's task: what the job id that it sees is made of
    first_serial: int = 0  # that of its array's first task
    full_folder: str | None = None  # it lacked space lately; start only if it has some now
    pool: str | None = None  # on this node
    zones: tuple[int, ...] = ()  # on a worker with pools: how many of `cpus` to take from each

    @property
    def slurm_ids(self) -> SlurmIds:
        return SlurmIds(self.first_serial, self.array[2] if self.array else 1)


class Kill(NamedTuple):
    run: int


class Revoke(NamedTuple):
    """Return these runs, unless they have started."""

    runs: tuple[int, ...]


class ChangeTime(NamedTuple):
    """The run has this `--time` from now on, counted from its start."""

    run: int
    time: float


class Signal(NamedTuple):
    run: int
    number: int
    to: str  # as in `Script.signal_to`


class Requeue(NamedTuple):
    """End the run, and report it as `REQUEUED`."""

    run: int


class Acknowledge(NamedTuple):
    runs: tuple[int, ...]


class Stop(NamedTuple):
    reason: str


class Resync(NamedTuple):
    """The server does not know this session, or missed a frame of it. Outside the numbering."""


ToServer = Hello | Ended | Stalled | Use | Leaving | Goodbye
AboutRuns = Run | Kill | Revoke | ChangeTime | Signal | Requeue | Acknowledge
ToWorker = Welcome | Define | AboutRuns | Stop | Resync

# A message's code on the wire. A code is never changed or given to another message.
_KINDS: dict[int, Any] = {
    0: Hello,
    1: Ended,
    2: Leaving,
    3: Goodbye,
    4: Welcome,
    5: Define,
    6: Run,
    7: Kill,
    8: Revoke,
    9: Acknowledge,
    10: Stop,
    11: Resync,
    12: Stalled,
    13: ChangeTime,
    14: Use,
    15: Signal,
    16: Requeue,
}
_CODES = {kind: code for code, kind in _KINDS.items()}


class Frame(NamedTuple):
    """Messages that travel together. One without any is a heartbeat."""

    session: int
    number: int
    messages: list[Any]

    def fields(self) -> tuple[object, ...]:
        """The fields of a `LINK` frame."""
        return self.session, self.number, [(_CODES[type(m)], m) for m in self.messages]


def read_frame(fields: tuple[Any, ...]) -> Frame:
    """The inverse of `Frame.fields`, or `Malformed`. Messages of unknown kinds are left out."""
    try:
        session, number, coded, *_ = fields
        messages = [reader(_KINDS[code])(body) for code, body in coded if code in _KINDS]
    except (ValueError, TypeError) as error:
        raise Malformed(f"not a worker's frame: {error}") from None
    return Frame(reader(int)(session), reader(int)(number), messages)


def heartbeat_interval(worker_timeout: float) -> float:
    return min(worker_timeout / 6, 15.0)


def suspect_after(worker_timeout: float) -> float:
    """After this much silence, a server assigns nothing and a worker starts nothing."""
    return heartbeat_interval(worker_timeout) * 3
