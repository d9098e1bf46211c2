"""Where a site's commands run and its allocations' files go: here, or on a login node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from autoalloc.backends.base import BackendError, Order

COMMAND_TIMEOUT = 60.0  # Slurm's own commands give up on a controller within half of this
LOG_TAIL_BYTES = 256 * 1024


class Unanswered(BackendError):
    """The command timed out or its connection broke, so it may have had its effect."""


@dataclass(frozen=True)
class Completed:
    code: int  # negative for a signal; 127 if there is no such command
    stdout: str
    stderr: str

    @property
    def message(self) -> str:
        """The command's own words on why it failed."""
        return self.stderr.strip() or self.stdout.strip() or f"exit code {self.code}"


@dataclass(frozen=True)
class Place:
    """Where an allocation's files and pq are, as absolute paths on its nodes."""

    folder: str  # private to the allocation
    pq_dir: str
    pq_command: tuple[str, ...]  # used unless the queue has its own
    access: str | None = None  # the workers' access file, if they do not see the server's folder


class Host(Protocol):
    """The machine that runs a site's batch commands and holds its allocations' files.

    Any method may raise `BackendError`. Unless that is `Unanswered`, no command was started.
    """

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        """Runs `argv` outside any enclosing job, with `env` added to its environment."""

    def place(self, order: Order) -> Place:
        """What `prepare` would return, as far as is known without running anything."""

    async def prepare(self, order: Order) -> Place:
        """Makes the order's folder, and all that its workers need to reach the server."""

    async def write(self, order: Order, name: str, text: str) -> None:
        """Writes a private file in the order's folder."""

    async def read(self, order: Order, name: str) -> str:
        """The last `LOG_TAIL_BYTES` of a file in the order's folder; empty if there is none."""

    async def remove(self, order: Order) -> None:
        """Removes the order's folder, if there is one."""

    async def close(self) -> None: ...
