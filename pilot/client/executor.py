"""A `concurrent.futures.Executor` whose calls are tasks."""

from __future__ import annotations

import atexit
import concurrent.futures
import copy
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from pilot.upgraded import refuse_if_upgraded

refuse_if_upgraded()  # a program may import this module long after the rest
# ruff: noqa: E402

from pilot.client import call_options, dask_calls
from pilot.client.call_sets import CallSets, Function
from pilot.client.dispatcher import Dispatcher, Futures
from pilot.client.future import Future
from pilot.client.keywords import CallOptions
from pilot.client.session import Session
from pilot.model import alternatives, moments  # noqa: F401  # or they load late, after an upgrade
from pilot.model import options as model
from pilot.model.errors import Refused, ServerUnavailable

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

_MOST_AT_ONCE = 10_000  # calls that Dask keeps submitted
_BEFORE_OTHER_FINALIZERS = 1000
_DISPATCHERS: weakref.WeakSet[Dispatcher] = weakref.WeakSet()  # a live thread holds its own


class _Shared:
    """What an executor has in common with those that its `options` returns."""

    def __init__(self, session: Session, options: call_options.Options) -> None:
        self.options = options
        self.is_shut_down = False
        self._session = session
        self._begin()

    def _begin(self) -> None:
        self._sets = CallSets(self._session, self.options)
        self.dispatcher = self._sets.dispatcher
        _DISPATCHERS.add(self.dispatcher)
        weakref.finalize(self, self.dispatcher.close).atexit = False
        _finish_calls_of_child()

    def sets(self) -> CallSets:
        if self.is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self.dispatcher.pid != os.getpid():
            if self.options.key is not None:
                raise Refused(
                    "An executor with a key cannot be used after a fork, since equal calls of the "
                    "processes would share one result. Make one here, with a key of its own."
                )
            self._begin()  # the thread and the calls are the parent's
        return self._sets


class Executor(concurrent.futures.Executor):
    """What `Client.executor` returns."""

    def __init__(self, session: Session, options: model.Options) -> None:
        own = call_options.Options(session, options)
        self._changes: model.Options = {}
        self._settings = own.settings({})
        self._shared = _Shared(session, own)

    def options(self, **changes: Unpack[CallOptions]) -> Executor:
        """The same executor, with other options for the calls that are submitted through this."""
        other = copy.copy(self)
        other._changes = call_options.merged(self._changes, call_options.checked(changes))
        other._settings = self._shared.options.settings(other._changes)
        return other

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """The function and its arguments are pickled before this returns."""
        sets = self._shared.sets()
        sets.look_at_modules()
        return sets.add(self._settings, Function(dask_calls.guarded(fn)), args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **newer: Any,
    ) -> Iterator[T]:
        """Unlike the standard one, it pickles `fn` once and cancels what is left in one go."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        interpreter = self._settings.template.interpreter
        # A chunk's result would be by rank first.
        if chunksize > 1 and not (interpreter and interpreter.each_rank):
            chunks = _chunks(zip(*iterables, strict=False), chunksize)
            results = self.map(_over_chunk(fn), chunks, timeout=timeout, **newer)
            return (result for chunk in results for result in chunk)
        if newer:  # Python 3.14's `buffersize`
            return super().map(fn, *iterables, timeout=timeout, **newer)
        deadline = None if timeout is None else time.monotonic() + timeout
        sets, function, futures = self._shared.sets(), Function(fn), []
        sets.look_at_modules()
        try:
            for arguments in zip(*iterables, strict=False):
                futures.append(sets.add(self._settings, function, arguments, {}))
        except KeyboardInterrupt:
            sets.dispatcher.withdraw_later(futures, even_running=True)
            raise
        return _results(sets.dispatcher, futures, deadline)

    def restart(self) -> None:
        """Later calls get fresh processes, which import their modules anew."""
        self._shared.sets().restart()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._shared.is_shut_down = True
        dispatcher = self._shared.dispatcher
        dispatcher.close()
        if cancel_futures:
            _withdraw(dispatcher, None)
        if wait:
            _join([dispatcher])

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):
            self._shared.dispatcher.abandon()
        self.shutdown()

    @property
    def _max_workers(self) -> int:
        """Dask reads this, or else runs only as many calls at once as this host has cores."""
        return self._settings.template.max_parallel or _MOST_AT_ONCE


def _results(
    dispatcher: Dispatcher, futures: list[Future[Any]], deadline: float | None
) -> Iterator[Any]:
    futures.reverse()
    try:
        while futures:
            futures[-1].exception(None if deadline is None else deadline - time.monotonic())
            yield futures.pop().result()
    except GeneratorExit:  # the garbage collector may get here under any lock
        dispatcher.withdraw_later(futures[::-1])
        raise
    except KeyboardInterrupt:  # in a notebook, the next cell would wait behind them
        dispatcher.withdraw_later(futures[::-1], even_running=True)
        raise
    except BaseException:
        _withdraw(dispatcher, futures[::-1])
        raise


def _withdraw(dispatcher: Dispatcher, futures: Futures) -> None:
    try:
        dispatcher.withdraw(futures)
    except ServerUnavailable:
        dispatcher.withdraw_later(futures)


def _chunks(rows: Iterator[tuple[Any, ...]], size: int) -> Iterator[list[tuple[Any, ...]]]:
    while chunk := list(itertools.islice(rows, size)):
        yield chunk


def _over_chunk(function: Callable[..., T]) -> Callable[[list[tuple[Any, ...]]], list[T]]:
    def run(chunk: list[tuple[Any, ...]]) -> list[T]:
        return [function(*arguments) for arguments in chunk]

    run.__name__ = getattr(function, "__name__", "calls")
    return run


def _join(dispatchers: list[Dispatcher], is_complete: bool = True) -> None:
    """Waits for the calls. Ctrl-C cancels them, as nobody would be left to read the results."""
    try:
        for each in dispatchers:
            each.close(is_complete)
            each.join()
    except KeyboardInterrupt:
        for each in dispatchers:
            each.abandon()
        for each in dispatchers:
            each.join()
        raise


@atexit.register
def _finish_calls() -> None:
    """As with the standard executors, a program does not end before its calls."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # not at a prompt
    _join(list(_DISPATCHERS), is_complete=not isinstance(uncaught, KeyboardInterrupt))


def _finish_calls_of_child() -> None:
    """A child of `multiprocessing` ends without `atexit`, but runs that module's finalizers."""
    util, process = (sys.modules.get(f"multiprocessing.{name}") for name in ("util", "process"))
    if util and process and process.parent_process():
        util.Finalize(None, _finish_calls, exitpriority=_BEFORE_OTHER_FINALIZERS)
