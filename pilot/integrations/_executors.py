"""Runs function calls that each have their own options, with an executor per set of options."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

from pilot import Client, ServerUnavailable

T = TypeVar("T")

_KEPT = 16  # beyond this many, idle executors are closed: each has a thread and a connection


class _Entry(NamedTuple):
    executor: Executor
    unsettled: set[Future[Any]]


class Executors:
    """An executor, and so a job, for each set of options. Safe across threads."""

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self._name = f"{name}-{os.urandom(3).hex()}"  # unique, so `close` can find its jobs
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, options: Mapping[str, Any], call: Callable[[], T]) -> Future[T]:
        key = repr(sorted(options.items()))
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if key not in self._entries:
                self._retire_idle()
                self._entries[key] = _Entry(
                    self._client.executor(name=self._name, **options), set()
                )
            entry = self._entries[key]
            future = entry.executor.submit(call)
            entry.unsettled.add(future)
        future.add_done_callback(entry.unsettled.discard)
        return future

    def close(self) -> None:
        """Cancels the calls that have not ended, since nobody is left to read their results."""
        with self._lock:
            self._closed = True
        entries = self._entries.values()
        for entry in entries:
            entry.executor.shutdown(wait=False, cancel_futures=True)
        if not all(future.done() for entry in entries for future in entry.unsettled.copy()):
            try:
                for job in self._client.jobs(state=("waiting", "running")):
                    if job.name == self._name:
                        job.cancel()
            except ServerUnavailable:
                return
        for entry in entries:
            entry.executor.shutdown()

    def _retire_idle(self) -> None:
        if len(self._entries) >= _KEPT:
            for key in [key for key, entry in self._entries.items() if not entry.unsettled]:
                self._entries.pop(key).executor.shutdown(wait=False)
