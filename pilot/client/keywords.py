"""The keywords of `submit` and `executor`, for type checkers. `pilot.model.options` reads them."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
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


JobOrId = HasId | int


class ExecutorOptions(TypedDict, total=False):
    alloc: Names | None
    nodes: int | None
    cpus: int | None
    gpus: float | None
    mem: str | None
    resources: Mapping[str, float] | None
    tags: Names | None
    not_tags: Names | None
    ranks_per_node: int | None
    time: Duration | None
    min_time: Duration | None
    signal: str | tuple[str | int, Duration] | None
    grace: Duration | None
    max_parallel: int | None
    max_per_node: int | None
    max_fails: int | None
    retries: int | None
    max_restarts: int | None
    name: str | None
    priority: int | None
    cwd: Path | None
    env: Mapping[str, Word] | None
    clean_env: bool | None
    tmpdir: bool | None
    stdout: Path | None
    stderr: Path | None
    no_check: bool | None


class SubmitOptions(ExecutorOptions, total=False):
    each_node: bool | None
    stdin: Path | None
    array: str | Iterable[int] | None
    each_line: Path | Iterable[Word] | None
    from_json: Path | Iterable[Any] | None
    after: JobOrId | Iterable[JobOrId] | None
    after_any: JobOrId | Iterable[JobOrId] | None
    key: str | None
