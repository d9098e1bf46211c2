"""A Parsl executor, whose apps each ask for their own resources."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from os import PathLike
from typing import Any

from parsl.executors.base import ParslExecutor
from parsl.executors.errors import InvalidResourceSpecification

from pilot import Client, Refused
from pilot.integrations._executors import Executors

__all__ = ["PqExecutor"]

# What Parsl's own executors call these, so that apps written for them run unchanged.
_SYNONYMS = {"cores": "cpus", "memory": "mem", "num_nodes": "nodes"}


class PqExecutor(ParslExecutor):
    """Runs each app as a pq task.

    `options` are those of `Client.executor`. An app's `parsl_resource_specification` holds the
    same keys, and wins.
    """

    def __init__(
        self,
        label: str = "pq",
        *,
        dir: str | PathLike[str] | None = None,
        storage_access: Sequence[Any] | None = None,
        working_dir: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.label = label
        self.storage_access = storage_access
        self.working_dir = working_dir
        self._dir = dir
        self._defaults = _options_of(options)
        self._running: tuple[Client, Executors] | None = None

    def __repr__(self) -> str:
        return f"PqExecutor(label={self.label!r})"

    def start(self) -> None:
        super().start()
        client = Client(self._dir)
        self._running = client, Executors(client, f"parsl-{self.label}")

    def submit(
        self,
        func: Callable[..., Any],
        resource_specification: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Future[Any]:
        if self._running is None:
            raise RuntimeError(f"The executor '{self.label}' is not running. Call parsl.load().")
        output = f"{self.run_dir}/{self.label}/{{job}}.{{task}}"
        options = {"stdout": f"{output}.out", "stderr": f"{output}.err"}
        options = _with_mpi_prefix(options | self._defaults | _options_of(resource_specification))
        try:
            return self._running[1].submit(options, partial(func, *args, **kwargs))
        except Refused as error:
            raise InvalidResourceSpecification(set(resource_specification), str(error)) from None

    def shutdown(self) -> None:
        """Stops the apps that have not ended, as Parsl's other remote executors do."""
        running, self._running = self._running, None
        if running:
            with running[0]:
                running[1].close()
        super().shutdown()


def _options_of(specification: Mapping[str, Any]) -> dict[str, Any]:
    if "name" in specification:
        raise InvalidResourceSpecification({"name"}, "pq names the jobs after the label.")
    options = dict(specification)
    for synonym in _SYNONYMS.keys() & options.keys():
        keyword, value = _SYNONYMS[synonym], options.pop(synonym)
        if keyword in options:
            raise InvalidResourceSpecification({synonym, keyword}, "They mean the same. Give one.")
        options[keyword] = f"{value}M" if synonym == "memory" else value
    return options


def _with_mpi_prefix(options: dict[str, Any]) -> dict[str, Any]:
    """Sets the variable that Parsl's MPI apps start with. In a task, plain mpiexec will do."""
    return options | {"env": {"PARSL_MPI_PREFIX": "mpiexec", **(options.get("env") or {})}}
