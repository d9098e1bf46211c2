"""Turns what the server keeps of an ended call into a value or an exception."""

import contextlib
import math
import threading
import time
from concurrent.futures import CancelledError
from typing import Any

from pilot.client import packing, pickling
from pilot.client.background import Absence
from pilot.client.channel import Channel
from pilot.client.errors import CallFailed, TimedOut
from pilot.client.session import Session
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import CANCELED, DEPENDENCY, FINISHED, WAITING, TaskName
from pilot.model.units import format_duration
from pilot.protocol.calls import Packed
from pilot.protocol.rpc import RESULTS
from pilot.protocol.schema import trusted_rows
from pilot.protocol.views import CallResult

_PICKLE_START = b"\x80"  # with which the results of older clients begin, and no `Packed` does
_KEPT_FAILURES = 64
_LOOK_INTERVAL = 0.2


class Unread:
    """A large result, which is read only if it is asked for."""

    def __init__(self, session: Session, job: int, row: CallResult) -> None:
        self._source = session, job, row
        self._lock = threading.Lock()
        self._values: list[Any] = []

    def read(self) -> Any:
        with self._lock:
            if not self._values:
                self._values.append(value_of(*self._source))
            return self._values[0]


class Failures:
    """Makes the exceptions of calls. It keeps the latest, which are the causes of the next."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._latest: dict[TaskName, BaseException] = {}

    def of(self, job: int, row: CallResult) -> BaseException:
        name = (job, row.task)
        if (error := self._latest.get(name)) is None:
            error = self._make(job, row)
            if row.reason != DEPENDENCY:
                self._latest[name] = error
            if len(self._latest) > _KEPT_FAILURES:
                del self._latest[next(iter(self._latest))]
        return error

    def _make(self, job: int, row: CallResult) -> BaseException:
        name = f"{job}.{row.task}"
        if row.reason == DEPENDENCY and row.value:
            (root,) = Packed.read(row.value).parents
            return without_argument(f"Call {name}", root, self._cause(root))
        if row.reason == DEPENDENCY:
            return CallFailed(f"Call {name} did not run. {row.message}.", DEPENDENCY)
        if row.state == CANCELED:
            return CancelledError(f"Call {name} was canceled. See `pq why {name}`.")
        if row.value and row.value.startswith(_PICKLE_START):
            return pickling.failure_of(job, row)
        return packing.failure_of(self._session, job, row)

    def _cause(self, root: TaskName) -> BaseException:
        if root in self._latest:
            return self._latest[root]
        try:
            (row,) = self._session.api.call_results([root])
        except Refused as error:  # its job has been forgotten
            return error
        return self.of(root[0], row)


def without_argument(subject: str, root: TaskName | None, cause: BaseException) -> CallFailed:
    """The failure of a call that needed the result of `root`, directly or through others."""
    parent = f"call {root[0]}.{root[1]}" if root else "an earlier call"
    fate = "was canceled" if isinstance(cause, CancelledError) else f"failed: {_headline(cause)}"
    error = CallFailed(
        f"{subject} did not run. It needs the result of {parent}, which {fate}", DEPENDENCY
    )
    error.__cause__ = cause
    return error


def _headline(error: BaseException) -> str:
    try:
        text = str(error).partition("\n")[0][:200]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}".rstrip(": ")


def stored_size(row: CallResult) -> int:
    """How much of a finished call's result lies in stored values."""
    if not row.value or row.value.startswith(_PICKLE_START):
        return 0
    return sum(each.size for each in Packed.read(row.value).values)


def value_of(session: Session, job: int, row: CallResult) -> Any:
    """What a finished call returned. Raises `CallFailed` if that cannot be read."""
    if not row.value:
        raise CallFailed(f"The result of call {job}.{row.task} was lost. See `pq why {job}`.")
    if row.value.startswith(_PICKLE_START):
        return pickling.unpickle_value(job, row.task, row.value)
    return packing.value_of(session, job, row.task, Packed.read(row.value))


def result_of(session: Session, job: int, task: int, timeout: float | None) -> Any:
    """Waits for the call, and returns or raises as its future does."""
    if (row := wait_for(session, job, task, timeout)) is None:
        name, waited = f"{job}.{task}", format_duration(timeout or 0)
        raise TimedOut(f"Call {name} has not ended after {waited}. See `pq why {name}`.")
    packing.expect_own_classes()
    if row.state != FINISHED:
        raise Failures(session).of(job, row)
    return value_of(session, job, row)


def wait_for(session: Session, job: int, task: int, timeout: float | None) -> CallResult | None:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    # Reading many results must not cost a connection each. An older server refuses this.
    with contextlib.suppress(Refused, ServerUnavailable):
        (row,) = session.api.call_results([(job, task)])
        if row.state != WAITING:
            return row
    absence = Absence()
    with Channel(session.folder) as channel:
        while True:
            try:
                channel.connect(deadline=deadline)
                absence.end()
                if found := _watch(channel, job, task, deadline):
                    return found
            except ServerUnavailable as error:
                absence.note(error)
                time.sleep(_LOOK_INTERVAL)
            if time.monotonic() >= deadline:
                return None


def _watch(channel: Channel, job: int, task: int, deadline: float) -> CallResult | None:
    for row in channel.single_try_api().watch_calls(job, [task]):
        return row
    while time.monotonic() < deadline:
        for topic, value, *_ in channel.pushes(deadline):
            for row in trusted_rows(CallResult, value[1]) if topic == RESULTS else ():
                if row.task == task:
                    return row
    return None
