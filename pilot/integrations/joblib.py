"""A joblib backend. Importing this module makes `joblib.parallel_config(backend="pq")` work."""

import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from joblib import Parallel, register_parallel_backend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from pilot import Client, Refused, ServerUnavailable
from pilot.integrations._executors import Executors, failure_of
from pilot.integrations._joblib_batch import Batch, protect_memmaps, run

__all__ = ["PqBackend"]

# What `n_jobs=-1` stands for while the workers have fewer CPUs, since pq buys for what waits.
_LEAST_CLUSTER = 512
_IDLE_SECONDS = 60  # by then the workers have ended the warm processes
# `Parallel` passes these to every backend, beside its user's own keywords.
_OF_JOBLIB = ("context", "max_nbytes", "mmap_mode", "prefer", "require", "temp_folder", "verbose")

Callback = Callable[[Future[Any]], None]


class PqBackend(AutoBatchingMixin, ParallelBackendBase):
    """Runs each batch of joblib's as a function call. `options` are those of `Client.executor`.

    Several `Parallel` objects may use one backend, in turn or at once.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._options = self._latest_options = options
        self._options_of: weakref.WeakKeyDictionary[Parallel, dict[str, Any]]
        self._options_of = weakref.WeakKeyDictionary()
        self._dir = dir
        self._calls_by_process: dict[int, _Calls] = {}  # a forked child has none of the threads
        self._seconds = 0.0

    @property
    def _calls(self) -> "_Calls":
        if os.getpid() not in self._calls_by_process:
            calls = self._calls_by_process.setdefault(os.getpid(), _Calls(self._dir))
            # joblib does not tell a backend when its `parallel_config` ends.
            weakref.finalize(self, calls.end)
        return self._calls_by_process[os.getpid()]

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning. Give a number, or -1 for the cluster.")
        if n_jobs is None or n_jobs < 0:
            return max(self._calls.cpus(), _LEAST_CLUSTER)
        # For 1, joblib would run the work in this process, without what the options ask for.
        return 2 if n_jobs == 1 and self._latest_options else n_jobs

    def configure(self, n_jobs: int = 1, parallel: Any = None, **keywords: Any) -> int:
        own = {key: value for key, value in keywords.items() if key not in _OF_JOBLIB}
        options = self._latest_options = self._options | own
        if options.get("each_rank"):
            raise Refused(
                "joblib expects one result of each call, so each_rank cannot apply. "
                "Use `Client.executor`."
            )
        if threads := self.inner_max_num_threads:
            limits = dict.fromkeys(self.MAX_NUM_THREADS_VARS, threads)
            options = options | {"env": {**limits, **(options.get("env") or {})}}
        if n_jobs > 0:
            limit = min(n_jobs, int(options.get("max_parallel") or n_jobs))
            options = options | {"max_parallel": limit}
        self._options_of[parallel] = options
        self.parallel = weakref.proxy(parallel)  # a cycle would keep the job from ending
        return self.effective_n_jobs(n_jobs)

    def submit(self, func: Batch, callback: Any = None) -> Future[Any]:
        parallel = callback.parallel
        self.parallel = weakref.proxy(parallel)
        return self._calls.submit(parallel, self._options_of[parallel], func, callback)

    def retrieve_result_callback(self, future: Future[tuple[list[Any], float]]) -> list[Any]:
        if (error := failure_of(future)) is not None:
            raise error
        results, self._seconds = future.result()
        return results

    def compute_batch_size(self) -> int:
        """A time limit is meant for one item, and a `key` needs the same batches in each run."""
        if any(self._latest_options.get(key) for key in ("time", "key")):
            return 1
        return int(super().compute_batch_size())

    def batch_completed(self, batch_size: int, duration: float) -> None:
        """joblib's `duration` includes the wait for a worker, so the node's own is used."""
        super().batch_completed(batch_size, self._seconds)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """joblib does not say which `Parallel` it means."""
        for parallel in list(self._options_of):
            if getattr(parallel, "_aborting", False):
                self._calls.cancel(parallel)
                with parallel._lock:  # or its next loop would return these batches' results too
                    parallel._ready_batches.queue.clear()

    def terminate(self) -> None:
        """Ends no job, so that the next `Parallel` finds warm processes."""
        self.reset_batch_stats()


class _Calls:
    """A backend's connection and jobs. They begin with a call, and end once they are not needed.

    joblib's callbacks submit further calls, and wait for a lock that is held during a submit. So
    they run in a thread of their own, where they cannot hold up the executor's.
    """

    def __init__(self, dir: str | os.PathLike[str] | None) -> None:
        self._dir = dir
        self._lock = threading.RLock()
        self._executors: Executors | None = None
        self._has_key = False
        self._unreported: dict[Future[Any], tuple[Parallel, Callback]] = {}
        self._ended: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()

    @cached_property
    def _client(self) -> Client:
        return Client(self._dir)

    def cpus(self) -> int:
        try:
            return sum(worker.cpus for worker in self._client.workers())
        except ServerUnavailable:
            return 0

    def submit(
        self, parallel: Parallel, options: Mapping[str, Any], batch: Batch, callback: Callback
    ) -> Future[Any]:
        with self._lock:
            self._has_key = self._has_key or bool(options.get("key"))
            executors = self._executors = self._executors or self._begin()
            try:
                protect_memmaps(batch)
                future = executors.submit(options, run, batch)
            except Exception as error:  # raised in a callback, it would leave joblib waiting
                future = Future()
                future.set_exception(error)
            self._unreported[future] = parallel, callback
        future.add_done_callback(self._ended.put)
        return future

    def cancel(self, parallel: Parallel) -> None:
        """These calls are never reported, since joblib could count them towards the next loop."""
        with parallel._lock, self._lock:
            futures = [f for f, (owner, _) in self._unreported.items() if owner is parallel]
            for future in futures:
                del self._unreported[future]
            executors = self._executors
        if futures and executors:
            executors.cancel(futures)

    def end(self) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        self._ended.put(None)

    def _begin(self) -> Executors:
        executors = Executors(self._client, "joblib")
        threading.Thread(
            target=self._serve, args=[executors], name="pq-joblib", daemon=True
        ).start()
        return executors

    def _serve(self, executors: Executors) -> None:
        while True:
            if not self._report_next():
                with self._lock:
                    if not self._unreported:
                        self._executors = None
                        break
        executors.close()

    def _report_next(self) -> bool:
        """False if the backend is gone, or no call has ended for long."""
        try:
            future = self._ended.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return self._has_key  # a new executor would give equal calls this one's results
        if future is None:
            return False
        if found := self._unreported.get(future):
            parallel, callback = found
            with parallel._lock:
                with self._lock:
                    is_wanted = self._unreported.pop(future, None)
                if is_wanted:
                    _call_back(parallel, callback, future)
        return True


def _call_back(parallel: Parallel, callback: Callback, future: Future[Any]) -> None:
    """The callback takes further items from the user's iterator, which may exit."""
    try:
        callback(future)
    except BaseException as error:
        parallel._original_iterator = _failing(error)  # joblib raises an iterator's `Exception`
        parallel.dispatch_next()


def _failing(cause: BaseException) -> Iterator[Any]:
    yield from ()
    raise RuntimeError(f"The loop was stopped by {cause!r} while it took more items.") from cause


register_parallel_backend("pq", PqBackend)
