"""What listings return: snapshots with the names of `--json`. Sizes are in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, TypeVar

_Record = TypeVar("_Record", "Task", "Worker", "Allocation", "Queue", "Use")
_TIMES = ("submitted", "started", "ended")


@dataclass(frozen=True, slots=True)
class Use:
    """What is in use at present. 1.0 is one busy CPU or GPU, and None is unknown."""

    cpus: float | None
    mem: int | None
    gpu: float | None
    gpu_mem: int | None


@dataclass(frozen=True, slots=True)
class Task:
    """One task, with what is known of its latest attempt."""

    job: int
    task: int
    state: str
    reason: str | None
    message: str | None
    exit_code: int | None
    attempt: int
    alloc: str | None
    batch_id: str | None
    nodes: list[str]
    started: datetime | None
    ended: datetime | None
    cpu_time: float | None
    peak_mem: int | None
    entry: str | None = None
    gpu_time: float | None = None
    peak_gpu_mem: int | None = None
    use: Use | None = None


@dataclass(frozen=True, slots=True)
class Worker:
    id: int
    host: str
    state: str
    allocs: list[str]
    batch_id: str | None
    cpus: int
    gpus: int
    mem: int
    tags: list[str]
    resources: dict[str, float]
    use: Use | None = None


@dataclass(frozen=True, slots=True)
class Allocation:
    id: str
    batch_id: str | None
    nodes: int
    state: str
    reason: str | None
    submitted: datetime
    started: datetime | None
    ended: datetime | None


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    state: str
    reason: str | None
    allocations: list[Allocation]


def record(kind: type[_Record], view: Mapping[str, Any]) -> _Record:
    """From one of the server's views. An older server's lacks the latest fields."""
    return kind(*[_converted(name, view.get(name)) for name in kind.__dataclass_fields__])


def _converted(name: str, value: Any) -> Any:
    if name == "allocations":
        return [record(Allocation, view) for view in value]
    if name == "use":
        return value and record(Use, value)
    if name in _TIMES and value is not None:
        return datetime.fromtimestamp(value, timezone.utc)
    return list(value) if type(value) is tuple else value
