"""The keywords of `submit`, `executor` and `options`, for type checkers."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from os import PathLike
from typing import Any, Protocol, TypedDict

Path = str | PathLike[str]
Word = Path | int | float
Command = Iterable[Word]
Duration = str | timedelta
Timeout = float | timedelta | None
Names = str | Iterable[str]


class HasId(Protocol):
    @property
    def id(self) -> int: ...


class HasTask(Protocol):
    @property
    def job(self) -> int: ...

    @property
    def task(self) -> int: ...


JobOrId = HasId | int
Parent = JobOrId | HasTask | str


class Alternative(TypedDict, total=False):
    """The options that may differ between the ways to run a task."""

    alloc: Names | None
    nodes: int | None
    cpus: int | None
    gpus: float | None
    mem: str | Iterable[str] | None
    resources: Mapping[str, float] | None
    tags: Names | None
    not_tags: Names | None
    time: Duration | Iterable[Duration] | None
    min_time: Duration | None


class _CommonOptions(Alternative, total=False):
    alternatives: Iterable[Alternative | str] | None
    ranks_per_node: int | None
    signal: str | tuple[str | int, Duration] | None
    grace: Duration | None
    max_parallel: int | None
    max_per_node: int | None
    max_fails: int | None
    retries: int | None
    max_restarts: int | None
    name: str | None
    campaign: str | None
    priority: int | None
    cwd: Path | None
    env: Mapping[str, Word] | None
    clean_env: bool | None
    tmpdir: bool | None
    stdout: Path | None
    stderr: Path | None
    no_check: bool | None
    notify: bool | None


class CallOptions(_CommonOptions, total=False):
    each_rank: bool | None


class ExecutorOptions(CallOptions, total=False):
    key: str | None
    initializer: Callable[..., object] | None
    initargs: Iterable[Any] | None
    show_output: bool | None


class SubmitOptions(_CommonOptions, total=False):
    each_node: bool | None
    stdin: Path | None
    array: str | Iterable[int] | None
    each_line: Path | Iterable[Word] | None
    from_json: Path | Iterable[Any] | None
    after: Parent | Iterable[Parent] | None
    after_any: Parent | Iterable[Parent] | None
    after_each: JobOrId | str | Iterable[JobOrId | str] | None
    hold: bool | None
    begin: Duration | datetime | None
    key: str | None
