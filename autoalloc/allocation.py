"""What the allocator remembers of each allocation and each queue."""

import math
from dataclasses import dataclass, field, replace

from autoalloc.backends.base import Order
from autoalloc.queue import Queue

SUBMITTING = "submitting"
UNKNOWN = "unknown"  # the submission may or may not have been queued
PENDING = "pending"
RUNNING = "running"
SUSPENDED = "suspended"  # shown for a running allocation that the batch system has stopped
ENDING = "ending"  # shown for any live allocation that has been released
ENDED = "ended"
FAILED = "failed"

# A queue's name and an allocation size. A test allocation has its own id in place of the name.
Route = tuple[str, int]

_MOST_SAMPLES = 240
_LONGEST_BACKOFF = 600.0
_FREE_PROBES = (60.0, 1800.0)  # seconds until the first, and the most between two
_PROBES_THAT_COST = (900.0, 4 * 3600.0)
_LONGEST_OVERRUN = 120.0  # a batch system rounds the walltime up, and then waits before it kills


@dataclass
class Usage:
    """What tasks have used of an allocation."""

    node_seconds: float = 0.0
    gpu_seconds: float = 0.0
    samples: list[tuple[float, float]] = field(default_factory=list)  # time, node-seconds by then

    def sample(self, now: float, node_seconds: float) -> None:
        """Records the use so far. Samples are thinned out over time, to bound their number."""
        if len(self.samples) >= _MOST_SAMPLES:
            del self.samples[1::2]
        if self.samples and now - self.samples[-1][0] < (now - self.samples[0][0]) / _MOST_SAMPLES:
            return
        self.samples.append((now, node_seconds))


@dataclass(eq=False)
class Allocation:
    """One batch job that pq bought, or its like on another backend."""

    order: Order
    submitted: float
    is_test: bool = False
    state: str = SUBMITTING
    batch_id: str | None = None
    reason: str | None = None  # why it pends, or how it ended
    hopeless: bool = False  # it pends for a reason that waiting does not cure
    estimated_start: float | None = None
    started: float | None = None
    ended: float | None = None
    released: float | None = None
    joined: int = 0  # how many workers have ever joined
    worked: bool = False  # a task has started in it
    at_fault: bool = True  # ending before any task has started counts as a strike
    usage: Usage = field(default_factory=Usage)
    suspended_since: float | None = None
    seconds_suspended: float = 0.0  # in suspensions that are over

    # The rest is not stored.
    workers: int = 0  # connected now
    idle_since: float | None = None  # None while a task runs
    spare_since: float | None = None  # when it last had more to do than a few smaller tasks
    first_joined: float | None = None
    deadline: float | None = None  # as its workers tell it
    last_needed: float = 0.0
    last_awaited: float = 0.0  # needed by work that can run, not only by expected work
    has_displaced: bool = False  # an idle allocation was released so that it can start
    needed_at: float | None = None  # if it was bought ahead, when its work was expected
    is_probe: bool = False  # bought to see whether its paused queue works again
    held_up_by: tuple[str, ...] = ()  # see `Listed`
    last_words: str = ""  # the last line of its log, if workers were slow to join
    log_read: float = 0.0
    last_seen: float | None = None
    last_pending: float | None = None  # it had not started by then
    is_start_settled: bool = False
    resumed: float = 0.0  # when its last suspension was seen to be over
    last_loss: float = 0.0  # when a worker last went that may return or be started again
    restart_due: float = 0.0  # until then, a node script is known to be starting another worker
    node_scripts: set[str] = field(default_factory=set)  # the ids of those whose workers joined
    adopted: float = 0.0  # when this server took it over from an earlier one, else 0
    misses: int = 0  # successful listings in a row that did not show it
    cancel_at: float | None = None
    canceled: bool = False  # pq canceled it, so that is no interruption from outside

    @property
    def queue(self) -> Queue:
        """Its queue's definition at the time of buying."""
        return self.order.queue

    @property
    def route(self) -> Route:
        return self.order.id if self.is_test else self.queue.name, self.order.nodes

    @property
    def is_live(self) -> bool:
        return self.state not in (ENDED, FAILED)

    @property
    def shown_state(self) -> str:
        if self.is_live and self.released is not None:
            return ENDING
        return SUSPENDED if self.is_suspended else self.state

    @property
    def is_suspended(self) -> bool:
        return self.suspended_since is not None

    @property
    def is_idle(self) -> bool:
        return bool(self.workers) and self.idle_since is not None and self.released is None

    def is_coming(self, now: float, grace: float) -> bool:
        """True if more of its workers are still expected to join."""
        if not self.is_live or self.released is not None:
            return False
        if self.joined >= self.order.nodes:
            return now < self.restart_due and self.workers < self.joined
        if self.started is None or self.is_suspended:
            return True
        return now < max(self.started, self.adopted, self.resumed) + grace

    def awaits_workers(self, now: float, timeout: float) -> bool:
        """True while workers that went without leaving for good may yet be back."""
        if self.workers >= self.joined:
            return False
        since = max(self.last_loss, self.adopted, self.resumed)
        return self.is_suspended or now < since + timeout

    @property
    def was_missed(self) -> bool:
        """True if it was adopted and never seen since: its workers may have found no server."""
        return bool(self.adopted) and self.last_seen is None and self.released is None

    def seconds_paid(self, now: float) -> float:
        if self.started is None:
            return 0.0
        until = self.suspended_since or (now if self.ended is None else self.ended)
        paid = max(until - self.started - self.seconds_suspended, 0.0)
        walltime = self.queue.walltime
        return paid if walltime is None else min(paid, walltime + _LONGEST_OVERRUN)

    def end_suspension(self, now: float) -> None:
        if self.suspended_since is not None:
            self.seconds_suspended += max(now - self.suspended_since, 0.0)
            self.suspended_since, self.resumed = None, now

    def time_left(self, now: float) -> float:
        return (self.deadline or (self.started or now) + (self.queue.walltime or math.inf)) - now

    def node_hours_paid(self, now: float) -> float:
        return self.order.nodes * self.seconds_paid(now) / 3600

    def node_hours_committed(self, now: float) -> float:
        """What it will have cost if it runs to the end of its walltime."""
        return self.order.nodes * max(self.queue.walltime or 0.0, self.seconds_paid(now)) / 3600


@dataclass(eq=False)
class Account:
    """The state of one queue. It outlives the queue, so that numbering and budgets carry on."""

    name: str
    recipe: Queue | None = None  # the definition to which `paused`, `strikes`, `cpus`, `mem` apply
    last_number: int = 0
    spent: float = 0.0  # node-hours, by ended allocations
    paused: str | None = None  # the reason
    paused_by_user: bool = False
    strikes: int = 0  # allocations in a row that ended without starting a task
    cpus: int | None = None  # learned from workers
    mem: int | None = None
    excluded: tuple[str, ...] = ()  # hosts that were set aside

    # The rest is not stored.
    trouble: str | None = None  # what the batch system last said, while pq backs off
    backoff: float = 0.0
    retry_at: float = 0.0
    at_cap: bool = False  # `trouble` is a limit on the number of the user's jobs
    probes: int = 0  # since one of its allocations last started a task
    probe_at: float = math.inf
    was_early_until: float = 0.0  # an allocation that it bought ahead has started too early

    def start_afresh(self) -> None:
        self.unpause()
        self.end_back_off()
        self.probes = 0

    def unpause(self) -> None:
        self.paused, self.paused_by_user, self.strikes, self.probe_at = None, False, 0, math.inf

    def put_off_probe(self, now: float) -> None:
        """Asking again costs nothing. An allocation that runs no task does, so that is rarer."""
        first, longest = _PROBES_THAT_COST if self.strikes else _FREE_PROBES
        self.probe_at = now + min(first * 2 ** min(self.probes, 16), longest)

    def back_off(self, message: str, first: float, now: float) -> None:
        self.backoff = min(max(2 * self.backoff, first), max(_LONGEST_BACKOFF, first))
        self.trouble, self.retry_at = message, now + self.backoff

    def end_back_off(self) -> None:
        self.trouble, self.at_cap = None, False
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
        buy_ahead=0.0,
        backfill=False,
    )
