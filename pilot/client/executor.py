"""A `concurrent.futures.Executor` whose calls are the tasks of one job."""

import atexit
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from pilot.upgraded import refuse_if_upgraded

refuse_if_upgraded()  # a program may import this module long after the rest
# ruff: noqa: E402

from pilot.client import packing, pickling
from pilot.client.dispatcher import Call, Dispatcher
from pilot.client.environment import default_campaign
from pilot.client.keywords import ExecutorOptions, SubmitOptions
from pilot.client.session import Session
from pilot.client.submission import Submission
from pilot.model import alternatives, moments  # noqa: F401  # or they load late, after an upgrade
from pilot.model import options as model
from pilot.model.errors import Refused
from pilot.protocol.calls import Packed

T = TypeVar("T")

_FOR_COMMANDS = SubmitOptions.__optional_keys__ - ExecutorOptions.__optional_keys__
_OF_THE_JOB = ExecutorOptions.__optional_keys__ & model.JOB_OPTIONS.keys()
_DISPATCHERS: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()  # a live thread holds its own


class CallExecutor(Executor):
    def __init__(self, session: Session, options: model.Options) -> None:
        if unfit := [key for key in options if key in _FOR_COMMANDS and options[key] is not None]:
            raise Refused(f"An executor has no option '{unfit[0]}'. It is for `submit` only.")
        template = Submission(session).template(options)
        if template.placeholders:
            raise Refused(
                "Calls share their processes, so cwd and env cannot hold {task} or {entry}."
            )
        lease = os.urandom(8).hex()
        self._packer = packing.Packer(session, lease)
        interpreter = pickling.this_interpreter()._replace(lease=lease, executor=lease)
        template = template._replace(interpreter=interpreter)
        own = {key: model.read_option(key, options.get(key)) for key in _OF_THE_JOB}
        given = default_campaign() | {key: value for key, value in own.items() if value}
        spec = model.make_spec(0, (), "", given)
        self._make_dispatcher = partial(Dispatcher, session, template, spec)
        self._is_shut_down = False
        self._begin()

    def _begin(self) -> None:
        self._dispatcher = self._make_dispatcher()
        _DISPATCHERS.add(self._dispatcher)
        weakref.finalize(self, _close, self._dispatcher)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """The function and its arguments are pickled before this returns."""
        return self._add(fn, None, args, kwargs)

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
        if chunksize > 1:
            chunks = _chunks(zip(*iterables, strict=False), chunksize)
            results = self.map(_over_chunk(fn), chunks, timeout=timeout, **newer)
            return (result for chunk in results for result in chunk)
        if newer:  # Python 3.14's `buffersize`
            return super().map(fn, *iterables, timeout=timeout, **newer)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            pickled = self._packer.function(fn)
        except Exception:
            pickled = None  # each call then fails with the cause
        calls = [self._add(fn, pickled, args, {}) for args in zip(*iterables, strict=False)]
        return _results(self._dispatcher, calls, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        if self._dispatcher.pid != os.getpid():
            return
        self._dispatcher.close()
        if cancel_futures:
            self._dispatcher.withdraw()
        if wait:
            _join(self._dispatcher)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, KeyboardInterrupt) and self._dispatcher.pid == os.getpid():
            self._dispatcher.abandon()
        self.shutdown()

    def _add(
        self,
        function: Callable[..., Any],
        pickled: packing.PackedFunction | None,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Call:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._dispatcher.pid != os.getpid():
            self._begin()  # the thread and the calls are the parent's
        try:
            pickled = pickled or self._packer.function(function)
            body, values, _ = self._packer.call(pickled, arguments, keywords)
            self._packer.wait_until_stored()
            payload = Packed(body, values).to_bytes()
        except Exception as error:
            call = Call(self._dispatcher)
            call.set_exception(error)
            return call
        return self._dispatcher.add(payload, function)


def _results(dispatcher: Dispatcher, calls: list[Call], deadline: float | None) -> Iterator[Any]:
    calls.reverse()
    try:
        while calls:
            calls[-1].exception(None if deadline is None else deadline - time.monotonic())
            yield calls.pop().result()
    finally:
        if calls:
            dispatcher.withdraw(reversed(calls))


def _chunks(rows: Iterator[tuple[Any, ...]], size: int) -> Iterator[list[tuple[Any, ...]]]:
    while chunk := list(itertools.islice(rows, size)):
        yield chunk


def _over_chunk(function: Callable[..., T]) -> Callable[[list[tuple[Any, ...]]], list[T]]:
    def run(chunk: list[tuple[Any, ...]]) -> list[T]:
        return [function(*arguments) for arguments in chunk]

    run.__name__ = getattr(function, "__name__", "calls")
    return run


def _close(dispatcher: Dispatcher) -> None:
    if dispatcher.pid == os.getpid():
        dispatcher.close()


def _join(dispatcher: Dispatcher) -> None:
    """Waits for the calls. Ctrl-C cancels them, as nobody would be left to read the results."""
    try:
        dispatcher.join()
    except KeyboardInterrupt:
        dispatcher.abandon()
        dispatcher.join()
        raise


@atexit.register
def _finish_calls() -> None:
    """As with the standard executors, a program does not end before its calls."""
    for dispatcher in list(_DISPATCHERS):
        _close(dispatcher)
        _join(dispatcher)
