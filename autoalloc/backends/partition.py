"""A partition as a batch system reports it, and helpers for reading such reports."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Ask(Protocol):
    def __call__(self, *argv: str, timeout: float = ...) -> str:
        """Runs a command and returns its output. Raises `BackendError` if it fails."""


@dataclass(frozen=True)
class NodeSize:
    """The most that one job may have of a node."""

    cpus: int
    gpus: int = 0
    gpu_type: str | None = None
    mem: int | None = None
    threads: int = 1  # how many of the system's CPUs each of `cpus` counts as
    max_nodes: int | None = field(default=None, compare=False)  # of this size, in one job


class Setting(NamedTuple):
    """A key that a queue needs in order to use a partition."""

    key: str
    value: str | bool
    remark: str


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: tuple[NodeSize, ...]  # empty if the site does not tell
    is_default: bool = False
    max_time: float | None = None
    min_nodes: int = 1
    max_nodes: int | None = None
    closed: str | None = None  # why it starts no job
    restricted: str | None = None  # who alone may use it
    settings: tuple[Setting, ...] = ()
    time_source: str | None = None  # the limit behind `max_time`, if that is not the partition's
    hardware: tuple[NodeSize, ...] = ()  # `nodes` before the user's limits cut them down
    doubt: str | None = None  # what could not be read


def number(value: object) -> int | None:
    """A whole number, or None for anything else, such as UNLIMITED."""
    return int(str(value)) if str(value).isdecimal() else None


def clock_seconds(value: object) -> float | None:
    """The seconds in `[DAYS-]HH:MM:SS`, or None for anything else."""
    days, _, clock = str(value).rpartition("-")
    fields = [days or "0", *clock.split(":")]
    if len(fields) != 4 or not all(map(str.isdecimal, fields)):
        return None
    return sum(int(field) * unit for field, unit in zip(fields, (86400, 3600, 60, 1), strict=True))
