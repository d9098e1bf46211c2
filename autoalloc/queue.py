"""A queue: a named recipe for allocations."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

BATCH_BACKENDS = ("slurm", "pbs")  # the names in `backends.registry`, which lies above this module
BACKENDS = (*BATCH_BACKENDS, "ssh", "local")

_LONGEST_STARTUP_MARGIN = 120.0


class Site(NamedTuple):
    """Where allocations come from. Those of one site are listed in one command."""

    backend: str
    submit_host: str | None = None
    ssh_command: str | None = None  # what reaches `submit_host`


@dataclass(frozen=True)
class Queue:
    """One field per key of the queue file. Sizes are bytes and durations seconds.

    Allocations are stored with their queue, so a new field needs a default.
    """

    name: str
    backend: str
    partition: str | None = None
    constraint: str | None = None
    account: str | None = None
    qos: str | None = None
    extra_args: tuple[str, ...] = ()
    omit: tuple[str, ...] = ()
    nodes: tuple[int, ...] = (1,)  # ascending
    walltime: float | None = None
    min_walltime: float | None = None
    cpus: int | None = None
    gpus: int = 0
    gpu_type: str | None = None
    mem: int | None = None
    exclusive: bool = False
    hyperthreads: bool = False
    tags: tuple[str, ...] = ()
    resources: dict[str, float] = field(default_factory=dict)
    max_allocations: int = 10
    max_pending: int = 2
    min_utilization: float = 0.0
    budget: float | None = None  # node-hours
    idle_timeout: float = 120.0
    hedge_after: float = 900.0
    buy_ahead: float = 0.0
    backfill: bool = False
    pinned_only: bool = False
    grace: float | None = None
    scratch: tuple[str, ...] = ()
    setup: str | None = None
    teardown: str | None = None
    hosts: tuple[str, ...] = ()
    submit_host: str | None = None
    ssh_command: str | None = None
    pq_command: str | None = None

    @property
    def site(self) -> Site:
        return Site(self.backend, self.submit_host, self.submit_host and self.ssh_command)

    @property
    def task_time(self) -> float | None:
        """The longest task that fits: the walltime, less a margin for the workers to start."""
        if self.walltime is None:
            return None
        return self.walltime - min(self.walltime / 10, _LONGEST_STARTUP_MARGIN)

    def shortest_for(self, length: float) -> float:
        """The least walltime to accept for tasks that need this much, or 0 if there is no limit."""
        needed = length + min(length / 9, _LONGEST_STARTUP_MARGIN)
        return min(max(needed, self.min_walltime or math.inf), self.walltime or 0.0)

    def size_for(self, nodes: int) -> int | None:
        """The smallest allocation that holds this many nodes."""
        return next((size for size in self.nodes if size >= nodes), None)
