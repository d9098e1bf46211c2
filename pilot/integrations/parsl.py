"""A Parsl executor, whose apps each ask for their own resources."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from os import PathLike
from typing import Any

from parsl.executors.base import ParslExecutor
from parsl.executors.errors import InvalidResourceSpecification

from pilot import Client, Refused
from pilot.integrations import _parsl_app
from pilot.integrations._executors import Executors, failure_of
from pilot.integrations._parsl_keys import renamed, request_of
from pilot.integrations._parsl_priority import Priorities

__all__ = ["PqExecutor"]

_LAUNCHERS = ("mpiexec", "srun", "aprun")


class PqExecutor(ParslExecutor):
    """Runs each app as a pq task.

    `options` are those of `Client.executor`, or the keys of Parsl's own executors. An app's
    `parsl_resource_specification` holds the same keys, and wins. The highest `priority` starts
    first; with `parsl_priority` the lowest does, as with `HighThroughputExecutor`.
    """

    def __init__(
        self,
        label: str = "pq",
        *,
        dir: str | PathLike[str] | None = None,
        storage_access: Sequence[Any] | None = None,
        working_dir: str | None = None,
        parsl_priority: bool = False,
        mpi_launcher: str = "mpiexec",
        **options: Any,
    ) -> None:
        super().__init__()
        if mpi_launcher not in _LAUNCHERS:
            raise Refused(f"mpi_launcher: {mpi_launcher!r} is not one of {', '.join(_LAUNCHERS)}.")
        self.label = label
        self.storage_access = storage_access
        self.working_dir = working_dir
        self._dir = dir
        self._launcher = mpi_launcher
        self._priorities = Priorities(lowest_first=parsl_priority)
        self._defaults = renamed(options)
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
        executors, given = self._running[1], resource_specification or {}
        request = request_of(self._defaults, given, self._launcher)
        output = f"{self.run_dir}/{self.label}/{{job}}.{{task}}"
        options = {"stdout": f"{output}.out", "stderr": f"{output}.err"} | request.options
        options["priority"] = self._priority_of(options.get("priority"), executors)
        function = partial(_parsl_app.run, func)  # alike for all calls of an app, so stored once
        try:
            call = executors.submit(options, function, request.setup, *args, **kwargs)
        except Refused as error:
            raise InvalidResourceSpecification(set(given), str(error)) from None
        app: Future[Any] = Future()
        app.set_running_or_notify_cancel()
        call.add_done_callback(partial(_settle, app, request.only_first_rank))
        return app

    def shutdown(self) -> None:
        """Stops the apps that have not ended, as Parsl's other remote executors do."""
        running, self._running = self._running, None
        if running:
            with running[0]:
                running[1].close()
        super().shutdown()

    def _priority_of(self, given: Any, executors: Executors) -> int:
        were_spread = self._priorities.are_spread
        priority = self._priorities.of(given)
        if self._priorities.are_spread and not were_spread:
            for job, options in executors.busy_jobs():
                job.modify(priority=self._priorities.of(options["priority"]))
        return priority


def _settle(app: Future[Any], only_first_rank: bool, call: Future[Any]) -> None:
    if (error := failure_of(call)) is not None:
        app.set_exception(error)
    else:
        app.set_result(call.result()[0] if only_first_rank else call.result())
