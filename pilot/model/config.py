"""A queue file, as understood."""

from dataclasses import dataclass, field
from typing import Literal

from autoalloc.queue import Queue


@dataclass(frozen=True)
class ServerSettings:
    host: str | None = None
    port: int | None = None
    max_allocations: int | None = None
    poll_interval: float = 30.0
    worker_timeout: float = 120.0
    keep: float | None = None  # for how long ended jobs are kept; None is for ever
    resources: dict[str, float] = field(default_factory=dict)  # counters over all nodes
    notify: str | None = None  # a shell line


@dataclass(frozen=True)
class Config:
    queues: dict[str, Queue] = field(default_factory=dict)  # in file order
    server: ServerSettings = field(default_factory=ServerSettings)
    # Without a file there is one queue, `local`. Which tasks it takes depends on where the server
    # runs: a machine without a batch system, a login node, or a batch job of the user's own.
    origin: Literal["file", "machine", "login", "allocation"] = "file"
