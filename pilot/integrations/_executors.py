"""Runs an engine's function calls, which each have their own options."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

import pilot

T = TypeVar("T")

Options = Mapping[str, Any]

_OF_THE_EXECUTOR = ("key", "initializer", "initargs", "show_output")


class Executors:
    """One executor, unless calls differ in what `options()` cannot change. Safe across threads."""

    def __init__(self, client: "pilot.Client", name: str) -> None:
        self._client = client
        self._name = name
        self._executors: list[tuple[Options, pilot.Executor]] = []
        self._unsettled: dict[Future[Any], Options] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(
        self, options: Options, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> Future[T]:
        future = self._executor_for(options).submit(function, *args, **kwargs)
        self._unsettled[future] = options
        future.add_done_callback(self._unsettled.pop)
        return future

    def busy_jobs(self) -> list[tuple["pilot.Job", Options]]:
        """The jobs that have calls left, each with its options."""
        unsettled = self._unsettled.copy()
        jobs = _by_job(unsettled).items()
        return [(self._client.job(job), unsettled[next(iter(calls))]) for job, calls in jobs]

    def cancel(self, futures: Iterable[Future[Any]]) -> None:
        """Unlike a future's `cancel`, this also stops calls that run."""
        with suppress(pilot.ServerUnavailable):
            chosen, everything = _by_job(futures), _by_job(self._unsettled.copy())
            for number, calls in chosen.items():
                job = self._client.job(number)
                if everything[number].keys() <= calls.keys():
                    job.cancel()
                else:
                    for task in sorted(calls.values(), reverse=True):  # so that none starts
                        job.cancel(task)

    def close(self) -> None:
        """Cancels the calls that have not ended, since nobody is left to read their results."""
        with self._lock:
            self._closed = True
        for _, executor in self._executors:
            if not all(future.done() for future in self._unsettled.copy()):
                executor.__exit__(KeyboardInterrupt, None, None)  # as Ctrl-C in its `with` does
            executor.shutdown()

    def _executor_for(self, options: Options) -> "pilot.Executor":
        changes = {"name": self._name, **options}
        own = {keyword: changes.pop(keyword) for keyword in _OF_THE_EXECUTOR if keyword in changes}
        return self._executor_with(own).options(**changes)

    def _executor_with(self, options: Options) -> "pilot.Executor":
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            for known, executor in self._executors:
                with suppress(ValueError):  # arrays among the initargs cannot be compared
                    if known == options:
                        return executor
            self._executors.append((options, self._client.executor(**options)))
            return self._executors[-1][1]


def _by_job(futures: Iterable[Any]) -> dict[int, dict[Future[Any], int]]:
    """The task of each call that has not ended."""
    found: dict[int, dict[Future[Any], int]] = defaultdict(dict)
    for future in futures:
        if not future.done() and (name := future.task):
            job, task = map(int, name.split("."))
            found[job][future] = task
    return found


def failure_of(future: Future[Any]) -> Exception | None:
    """Waits for a call. If it has no result, returns an error that an engine takes as one.

    An engine would take SystemExit and its like for its own: it would hang, or exit with 0.
    """
    try:
        error = future.exception()
    except CancelledError:
        return CancelledError("The call was canceled.")
    if error is None or isinstance(error, Exception):
        return error
    failure = pilot.CallFailed(f"The call ended with {error!r}, and so has no result.")
    failure.__cause__ = error
    return failure
