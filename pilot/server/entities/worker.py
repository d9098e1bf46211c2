"""Workers in memory, and the two ways in which they are grouped."""

import math
import re
from bisect import bisect_left, insort
from typing import TYPE_CHECKING, Any, NamedTuple

from autoalloc.allocation import Allocation, Route
from pilot.model.matching import Offer, Request, has_time
from pilot.protocol import features
from pilot.protocol.messages import Profile, Sample, ToWorker
from pilot.server.entities.capacity import Capacity
from pilot.server.entities.lane import Lane
from pilot.server.entities.pace import Pace
from pilot.server.entities.samples import Samples
from pilot.server.entities.throttle import Throttle
from pilot.server.store.records import WorkerRecord
from pilot.version import __version__

if TYPE_CHECKING:
    from pilot.server.entities.reservation import Reservation
    from pilot.server.entities.run import Run, Slot

NEARLY_ALL = 0.9  # of the time that an allocation has for tasks

_ANY_NUMBER = 2**62  # the size of a hand-started group, which may grow at any time
_TRAVEL = 0.1  # seconds for an assignment to arrive
_LONGEST_MARGIN = 60.0


class Traits(NamedTuple):
    """All that routing looks at in a worker."""

    offer: Offer  # without time
    names: tuple[str, ...]
    backfill: bool
    route: Route | None  # None if it was started by hand
    next_smaller_size: int  # among its queue's sizes


class Outlook(NamedTuple):
    """What an allocation's smaller tasks are weighed against. Amounts are nodes."""

    busy: float
    lasting: float  # the part of that which is not about to end
    waiting: float  # smaller tasks of its queue
    busy_until: float  # infinite while it runs a task of its own size and of unknown length
    kept_until: float


class Kind:
    """Workers with equal traits, and the waiting work that they may take."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.workers: dict[int, Worker] = {}
        self.groups: dict[Group, int] = {}  # with how many workers of this kind each has
        self.open: list[int] = []  # usable workers with a free CPU, oldest first
        self.own = Lane()
        self.wide = Lane()  # those of `own` that take whole nodes or several
        self.for_gpus = Lane()  # those of `own` that take GPUs, and part of one node
        self.guests = Lane()
        self.is_partly_filled = False  # a later turn goes on starting tasks on its open workers


class Group:
    """Workers over which one task may span: an allocation, or a group started by hand."""

    def __init__(self, name: str, allocation: Allocation | None) -> None:
        self.name = name
        self.allocation = allocation
        self.workers: dict[int, Worker] = {}
        self.open: dict[int, Worker] = {}
        self.kinds: dict[Kind, int] = {}
        self.slots = self.own_slots = 0
        self.reservation: Reservation | None = None
        self.outlook: Outlook | None = None


class Worker:
    def __init__(self, worker: int, record: WorkerRecord, kind: Kind, group: Group) -> None:
        self.id = worker
        self.profile = record.profile
        self.joined = record.joined
        self.deadline = record.deadline
        self.stop_reason = record.stop_reason
        self.set_aside, self.set_aside_until = record.set_aside, record.set_aside_until
        self.was_set_aside = bool(record.set_aside)
        self.features = frozenset(record.profile.features)
        self.draining: str | None = None  # why it is to start nothing more
        self.bounce_rounds, self.last_bounce = 0, 0.0
        self.kind = kind
        self.group = group
        self.free = Capacity(kind.traits.offer)
        self.slots: dict[int, Slot] = {}
        self.runs: dict[int, Run] = {}  # those whose end it has not reported yet
        self.strays: set[int] = set()  # superseded runs; it gets no work until they are dead
        self.leaving: str | None = None
        self.is_suspect = self.is_gone = self.is_usable = self.is_open = False
        self.throttle: Throttle | None = None
        self.stalled: dict[int, str] = {}  # runs that wait for a file system, with the causes
        self.samples: Samples | None = None
        self.heard = record.joined
        self.idle_since: float | None = None  # as seen once a second

        # Its session with the server.
        self.peer: bytes | None = None
        self.session = record.session
        self.sent = self.received = self.ignored_welcomes = 0
        self.outbox: list[ToWorker] = []
        self.acknowledged: list[int] = []
        self.defined: set[int] = set()  # templates
        self.environments: dict[bytes, int] = {}  # each with one of those that has it

    @property
    def state(self) -> str:
        if self.leaving or self.stop_reason:
            return "stopping"
        if self.is_suspect or self.peer is None:
            return "suspect"
        return "set_aside" if self.set_aside else "draining" if self.draining else "running"

    @property
    def is_outdated(self) -> bool:
        """Whether it is of an older release than the server."""
        version = self.profile.version
        is_older = version != __version__ and _numbers(version) < _numbers(__version__)
        return is_older or not self.features >= features.OF_THIS_RELEASE

    def has_time(self, request: Request, start: float, pace: Pace | None = None) -> bool:
        """Whether enough walltime is left for a task that starts then.

        A task that names no time is assumed to need a twentieth of the worker's life, up to a
        minute. Where pq can buy another allocation, it is assumed to need as long as its `pace`
        says, unless it checkpoints, or no allocation would be that long.
        """
        if self.deadline is None:
            return True
        lifetime = self.deadline - self.joined
        guess = min(lifetime / 20, _LONGEST_MARGIN)
        if pace and (allocation := self.group.allocation):
            whole = allocation.order.min_walltime and allocation.queue.task_time
            guess = max(guess, min(pace.time_needed(request), NEARLY_ALL * (whole or lifetime)))
        return has_time(request, self.deadline - start - _TRAVEL, guess)

    def ready_at(self, request: Request, now: float) -> float:
        """When the time limits of its running tasks will have made room. It may be infinite."""
        if self.free.fits(request):
            return now
        ends = [
            (max((slot.runs[0].started or now) + limit, now), slot)
            for slot in self.slots.values()
            if (limit := slot.runs[0].request.time) is not None
        ]
        if ends:
            free = self.free.copy()
            for end, slot in sorted(ends, key=lambda each: each[0]):
                free.adjust(slot.task_class.request, slot.share, 1)
                if free.fits(request):
                    return end
        return math.inf

    @property
    def node(self) -> str:
        """What `--max-per-node` counts by: its host, unless a local queue only plays several."""
        allocation = self.group.allocation
        if allocation and allocation.order.nodes > 1 and allocation.queue.backend == "local":
            return self.profile.host if allocation.queue.hosts else self.label
        return self.profile.host

    @property
    def label(self) -> str:
        return f"worker {self.id} on {self.profile.host}"

    def sample(self, run: int) -> Sample | None:
        return self.samples.of_run(run) if self.samples else None

    def record(self, state: str | None = None, reason: str | None = None) -> WorkerRecord:
        allocation = self.group.allocation
        return WorkerRecord(
            profile=self.profile,
            session=self.session,
            joined=self.joined,
            deadline=self.deadline,
            allocation=allocation.order.id if allocation else None,
            stop_reason=self.stop_reason,
            set_aside=self.set_aside,
            state=state,
            reason=reason,
            set_aside_until=self.set_aside_until,
        )

    def review(self) -> None:
        """Recomputes `is_usable` and `is_open`, as is needed after any change of state."""
        self.is_usable = self.state == "running" and not self.is_gone and not self.strays
        self.review_open()

    def review_open(self) -> None:
        is_open = self.is_usable and self.free.cpus > 0
        if is_open == self.is_open:
            return
        self.is_open = is_open
        if is_open:
            insort(self.kind.open, self.id)
            self.group.open[self.id] = self
        else:
            del self.kind.open[bisect_left(self.kind.open, self.id)]
            del self.group.open[self.id]


def traits_of(profile: Profile, allocation: Allocation | None) -> Traits:
    offer = Offer(
        cpus=profile.cpus,
        gpus=len(profile.gpus),
        mem=profile.mem,
        resources=profile.resources,
        tags=tuple(sorted(profile.tags)),
        nodes=allocation.order.nodes if allocation else _ANY_NUMBER,
        pools=profile.pools,
        zones=profile.zones,
    )
    if allocation is None:
        return Traits(offer, tuple(sorted(profile.allocs)), profile.backfill, None, 0)
    smaller = max((size for size in allocation.queue.nodes if size < offer.nodes), default=0)
    return Traits(offer, allocation.route[:1], False, allocation.route, smaller)


def count_in(counts: dict[Any, int], key: object, change: int) -> None:
    counts[key] = counts.get(key, 0) + change
    if not counts[key]:
        del counts[key]


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,9}", version)[:3]]
