"""The interface that every backend implements, and the values that cross it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from autoalloc.queue import Queue


@dataclass(frozen=True)
class Order:
    """One allocation to buy. Its walltime is the queue's."""

    queue: Queue
    number: int
    token: str  # the batch job's name: unique, of letters, digits and hyphens, led by "pq-"
    nodes: int
    excluded: tuple[str, ...] = ()  # hosts that were set aside
    min_walltime: float | None = None  # it may be cut down to this, if it then starts sooner

    @property
    def id(self) -> str:
        return f"{self.queue.name}.{self.number}"


@dataclass(frozen=True)
class Home:
    """What backends need to know about the server that they buy for."""

    folder: Path  # $PQ_DIR
    pq_command: tuple[str, ...]  # the server's own pq, by absolute path
    address: tuple[str, int]  # where the server listens, as seen from its own host
    # Makes the secret text of an access file that sends workers to the given addresses and port.
    access: Callable[[Sequence[str], int], str]


@dataclass(frozen=True)
class Accepted:
    batch_id: str


@dataclass(frozen=True)
class Rejected:
    """The order was not queued. If that is permanent its queue pauses, else it backs off."""

    message: str  # the batch system's own words
    permanent: bool
    at_cap: bool = False  # a limit on the number of jobs, which any of pq's own helps to fill


@dataclass(frozen=True)
class Unknown:
    """The order may or may not have been queued. Later listings look for its token."""

    message: str


Submission = Accepted | Rejected | Unknown


@dataclass(frozen=True)
class Listed:
    """One allocation in a listing. Times are dates on the site's clock, in seconds."""

    token: str
    batch_id: str
    state: Literal["pending", "running", "suspended", "ended"]
    reason: str | None = None  # why it pends or how it ended, in the batch system's words
    hopeless: bool = False  # pending for a reason that waiting does not cure
    interrupted: bool = False  # ended by preemption, a dead node or someone's cancel
    started: float | None = None  # an estimate while it is pending
    ended: float | None = None
    rejected: bool = False  # ended unstarted, since the site turned the request down after all
    # While it pends: the tokens of pq's running allocations whose nodes it waits for, or which
    # count against the limit that it waits under.
    held_up_by: tuple[str, ...] = ()


class BackendError(Exception):
    """A command failed or timed out, which proves nothing about any allocation."""


class EnclosingJobEnded(BackendError):
    """The batch job whose nodes a `local` queue stands for has ended.

    The server can outlive that job: one started under salloc runs on the login node.
    """

    def __init__(self) -> None:
        super().__init__(
            "The allocation in which the server was started has ended. "
            "Run `pq server restart` in a new one, or `pq init` to let pq buy its own."
        )


class Backend(Protocol):
    """Submits, lists and cancels the allocations of one site. No method can hang."""

    async def submit(self, order: Order) -> Submission: ...

    async def check(self, order: Order) -> str | None:
        """Why the site would never start the order, as far as it tells without queueing a job.

        Raises `BackendError` if the site cannot be asked.
        """

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        """The state of those orders that the site knows. Raises `BackendError` if it fails.

        After a restart, this is also how a backend learns which allocations are alive.
        """

    async def cancel(self, order: Order, batch_id: str) -> None:
        """Ends the allocation, unless it has ended already. May raise `BackendError`."""

    async def logs(self, order: Order) -> str:
        """What the allocation's script and workers printed, or the end of it."""

    async def discard(self, order: Order) -> None:
        """Removes the files of an allocation that has ended."""

    async def close(self) -> None:
        """Drops connections, and leaves allocations running."""

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        """The command and the script that `submit` would use, without running anything."""
