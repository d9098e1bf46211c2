"""pq: a pilot-job meta-scheduler. `Client` and `AsyncClient` are its Python interface."""

from pilot.version import __version__ as _LOADED_VERSION  # noqa: F401, for `pilot.upgraded`

# Names load at their first use, since every `pq` command imports this package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pilot.client.asynchronous import AsyncClient, AsyncJob
    from pilot.client.blocking import Client, Job
    from pilot.client.errors import CallFailed, TimedOut
    from pilot.client.executor import Executor
    from pilot.client.future import Future
    from pilot.client.packing import Value
    from pilot.client.records import Allocation, Queue, Task, Use, Worker
    from pilot.model.errors import PilotError, Refused, ServerUnavailable

__all__ = [
    "Allocation",
    "AsyncClient",
    "AsyncJob",
    "CallFailed",
    "Client",
    "Executor",
    "Future",
    "Job",
    "PilotError",
    "Queue",
    "Refused",
    "ServerUnavailable",
    "Task",
    "TimedOut",
    "Use",
    "Value",
    "Worker",
]

_HOMES = {
    "client.asynchronous": ("AsyncClient", "AsyncJob"),
    "client.blocking": ("Client", "Job"),
    "client.errors": ("CallFailed", "TimedOut"),
    "client.executor": ("Executor",),
    "client.future": ("Future",),
    "client.packing": ("Value",),
    "client.records": ("Allocation", "Queue", "Task", "Use", "Worker"),
    "model.errors": ("PilotError", "Refused", "ServerUnavailable"),
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> object:
        import importlib

        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"pilot.{module}"), name)
        raise AttributeError(f"module 'pilot' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
