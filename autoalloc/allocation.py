"""What the allocator remembers of each allocation and each queue."""

from dataclasses import dataclass, field, replace

from autoalloc.backends.base import Order
from autoalloc.queue import Queue

SUBMITTING = "submitting"
UNKNOWN = "unknown"  # the submission may or may not have been queued
PENDING = "pending"
RUNNING = "running"
ENDING = "ending"  # shown for any live allocation that has been released
ENDED = "ended"
FAILED = "failed"

# A queue's name and an allocation size. A test allocation goes by its own id instead.
Route = tuple[str, int]

_MOST_SAMPLES = 240


@dataclass
class Usage:
    """What tasks have used of an allocation."""

    node_seconds: float = 0.0
    gpu_seconds: float = 0.0
    samples: list[tuple[float, float]] = field(default_factory=list)  # time, node-seconds by then

    def sample(self, now: float, node_seconds: float) -> None:
        """Samples grow sparser with age, so that their number is bounded."""
        if len(self.samples) >= _MOST_SAMPLES:
            del self.samples[1::2]
        if self.samples and now - self.samples[-1][0] < (now - self.samples[0][0]) / _MOST_SAMPLES:
            return
        self.samples.append((now, node_seconds))


@dataclass(eq=False)
class Allocation:
    order: Order
    submitted: float
    is_test: bool = False
    state: str = SUBMITTING
    batch_id: str | None = None
    reason: str | None = None  # why it pends, or how it ended
    hopeless: bool = False
    estimated_start: float | None = None
    started: float | None = None
    ended: float | None = None
    released: float | None = None
    joined: int = 0  # workers, ever
    worked: bool = False  # a task has started in it
    at_fault: bool = True  # if it ends without having worked
    usage: Usage = field(default_factory=Usage)

    # The rest is not stored.
    workers: int = 0
    idle_since: float | None = None  # None while a task runs
    last_needed: float = 0.0
    last_seen: float | None = None
    adopted: float = 0.0  # when, if an earlier server bought it
    misses: int = 0  # good listings in a row without it
    cancel_at: float | None = None
    canceled: bool = False  # by pq, so that being canceled excuses nothing

    @property
    def queue(self) -> Queue:
        """As it was when this allocation was bought."""
        return self.order.queue

    @property
    def route(self) -> Route:
        return self.order.id if self.is_test else self.queue.name, self.order.nodes

    @property
    def is_live(self) -> bool:
        return self.state not in (ENDED, FAILED)

    @property
    def shown_state(self) -> str:
        return ENDING if self.is_live and self.released is not None else self.state

    def is_coming(self, now: float, grace: float) -> bool:
        """Whether workers that have yet to join can be counted on."""
        if not self.is_live or self.released is not None or self.joined >= self.order.nodes:
            return False
        return self.started is None or now < max(self.started, self.adopted) + grace

    @property
    def was_missed(self) -> bool:
        """Whether it may have given up for want of a server."""
        return bool(self.adopted) and self.last_seen is None and self.released is None

    def seconds_paid(self, now: float) -> float:
        if self.started is None:
            return 0.0
        return max((now if self.ended is None else self.ended) - self.started, 0.0)

    def node_hours_committed(self, now: float) -> float:
        return self.order.nodes * max(self.queue.walltime or 0.0, self.seconds_paid(now)) / 3600


@dataclass(eq=False)
class Account:
    """One queue's standing. It outlives the queue's removal, as numbers and budgets must."""

    name: str
    recipe: Queue | None = None  # the definition that the fields below were found out about
    last_number: int = 0
    spent: float = 0.0  # node-hours, by ended allocations
    paused: str | None = None  # the reason
    paused_by_user: bool = False
    strikes: int = 0
    cpus: int | None = None  # learned from workers
    mem: int | None = None
    excluded: tuple[str, ...] = ()

    # The rest is not stored.
    trouble: str | None = None  # what the batch system last said, while pq backs off
    backoff: float = 0.0
    retry_at: float = 0.0

    def start_afresh(self) -> None:
        self.paused = self.trouble = None
        self.paused_by_user = False
        self.strikes = 0
        self.backoff = self.retry_at = 0.0


def recipe_of(queue: Queue) -> Queue:
    """The queue without the keys that only say when to buy and release."""
    return replace(
        queue,
        nodes=(),
        max_allocations=0,
        max_pending=0,
        min_utilization=0.0,
        budget=None,
        idle_timeout=0.0,
        hedge_after=0.0,
        backfill=False,
    )
