"""Function calls that each have their own options, where an executor has one set for all."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

from pilot import Client, ServerUnavailable

T = TypeVar("T")

_KEPT = 16  # each has a thread and a connection, so beyond these the idle ones go


class _Pool(NamedTuple):
    executor: Executor
    unsettled: set[Future[Any]]


class Pools:
    """An executor, and so a job, for each set of options. Safe across threads."""

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self._name = f"{name}-{os.urandom(3).hex()}"  # by which `close` knows its own jobs
        self._pools: dict[str, _Pool] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, options: Mapping[str, Any], call: Callable[[], T]) -> Future[T]:
        key = repr(sorted(options.items()))
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if key not in self._pools:
                self._retire_idle()
                self._pools[key] = _Pool(self._client.executor(name=self._name, **options), set())
            pool = self._pools[key]
            future = pool.executor.submit(call)
            pool.unsettled.add(future)
        future.add_done_callback(pool.unsettled.discard)
        return future

    def close(self) -> None:
        """Cancels the calls that have not ended, since nobody is left to read their results."""
        with self._lock:
            self._closed = True
        pools = self._pools.values()
        for pool in pools:
            pool.executor.shutdown(wait=False, cancel_futures=True)
        if not all(future.done() for pool in pools for future in pool.unsettled.copy()):
            try:
                for job in self._client.jobs(state=("waiting", "running")):
                    if job.name == self._name:
                        job.cancel()
            except ServerUnavailable:
                return
        for pool in pools:
            pool.executor.shutdown()

    def _retire_idle(self) -> None:
        if len(self._pools) >= _KEPT:
            for key in [key for key, pool in self._pools.items() if not pool.unsettled]:
                self._pools.pop(key).executor.shutdown(wait=False)
