"""Sends an executor's calls in batches, to one job for each set of options.

Rules:
- Calls are sent in the order of their submits, so a call's parents have their task names by then.
- Calls gather while a batch is on its way, so batches grow with the load.
- A batch is kept until it is acknowledged. Sending it again is harmless.
- Any thread may send, so that none waits for the executor's own, which runs users' callbacks. For
  the same reason no future is settled here.
- Nothing may interrupt the sending: a batch that is half made gives calls each other's results.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, cast

from pilot.client.awaited import Awaited
from pilot.client.background import log
from pilot.client.future import Future
from pilot.client.packing import PackedCall, Packer
from pilot.client.results import without_argument
from pilot.model import limits
from pilot.model.errors import PilotError, Refused, ServerUnavailable
from pilot.model.job import JobSpec, TaskName, Template
from pilot.protocol.calls import Batch, EarlierCall, Packed
from pilot.protocol.rpc import Api, list_jobs

_BATCH_CALLS, _BATCH_BYTES = 2000, 4 * limits.MIB
_MOST_CALLS, _MOST_BYTES = 20_000, 16 * limits.MIB  # that wait to be sent


@dataclass(eq=False)
class CallSet:
    """The calls with one set of options."""

    template: Template
    spec: JobSpec
    packer: Packer | None  # None on an older server, which takes bare pickles
    identity: bytes = b""  # with a key: what its options add to each call's
    job: int = 0  # none yet, or none that is open
    next_task: int = 0
    is_accepted: bool = False  # a call of it has become a task, or has found an earlier one


@dataclass(slots=True, eq=False)
class Unsent:
    future: Future[Any]
    set: CallSet
    call: PackedCall
    earlier: EarlierCall | None = None
    is_looked_up: bool = False

    @property
    def parents(self) -> tuple[Future[Any], ...]:
        return cast("tuple[Future[Any], ...]", self.call.parents)


class _NewJob(NamedTuple):
    nonce: str
    first: Unsent
    entry: bytes


@dataclass
class _MoreCalls:
    calls: list[Unsent] = field(default_factory=list)
    runs: list[tuple[CallSet, int, list[bytes]]] = field(default_factory=list)  # with first ids


class CallSender:
    def __init__(self, awaited: Awaited, lock: "threading.RLock") -> None:
        self.sending = threading.RLock()  # held while the server may not know all awaited calls
        # For the executor's thread: calls that cannot be sent, and jobs with tasks to ask for.
        self.failed: deque[tuple[Future[Any], BaseException]] = deque()
        self.to_watch: deque[tuple[int, list[int] | None]] = deque()
        self.jobs: list[int] = []  # that it has made
        self._awaited = awaited
        self._lock = lock
        self._unsent: dict[Future[Any], Unsent] = {}
        self._bytes = 0
        self._batch: _NewJob | _MoreCalls | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._batch)

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES or len(self._unsent) > _MOST_CALLS

    def has_sent(self, futures: Iterable[Future[Any]]) -> bool:
        with self.sending:
            return not self._batch and not any(map(self._unsent.__contains__, futures))

    def add(self, unsent: Unsent) -> None:
        with self._lock:
            self._unsent[unsent.future] = unsent
            self._bytes += len(unsent.call.body)

    def take_back(self, future: Future[Any]) -> bool:
        """Whether it was unsent. It then never will be."""
        with self._lock:
            if unsent := self._unsent.pop(future, None):
                self._bytes -= len(unsent.call.body)
            return unsent is not None

    def unsent(self) -> list[Future[Any]]:
        with self._lock:
            return list(self._unsent)

    def give_up(self) -> list[Future[Any]]:
        """Takes back all calls that are not awaited."""
        with self.sending:
            batch, self._batch = self._batch, None
            taken = [batch.first.future] if isinstance(batch, _NewJob) else []
            return taken + list(filter(self.take_back, self.unsent()))

    def flush(self, api: Api) -> None:
        """Returns once the calls that were added so far are sent."""
        with self.sending:
            waiting = self.unsent()
            while not self.has_sent(waiting):
                self.send_batch(api)

    def send_batch(self, api: Api) -> None:
        with self.sending:
            if not self._batch:
                self._gather(api)
            if isinstance(self._batch, _NewJob):
                self._make_job(api, self._batch)
            elif self._batch:
                self._add_calls(api, self._batch)
            self._batch = None

    def _gather(self, api: Api) -> None:
        """Makes the next batch, from the calls up to the next that needs a new job."""
        with self._lock:
            window = list(islice(self._unsent.values(), _BATCH_CALLS))
        self._wait_for_values(window)
        self._look_up(api, window)
        batch, size = _MoreCalls(), 0
        joined: dict[int, list[int]] = defaultdict(list)
        for unsent in window:
            parents = self._parents_of(unsent)
            if parents is None:
                continue
            calls, earlier = unsent.set, unsent.earlier
            # Its identity tells which parent goes where, and a set of futures has no order.
            is_joined = earlier is not None and set(earlier.parents) == set(parents)
            if size >= _BATCH_BYTES or (batch.calls and not (is_joined or calls.job)):
                break
            if not self.take_back(unsent.future):
                continue
            if earlier and is_joined:
                self._awaited.add((earlier.job, earlier.task), unsent.future)
                joined[earlier.job].append(earlier.task)
                calls.is_accepted = True
            elif not calls.job:
                self._batch = _NewJob(os.urandom(16).hex(), unsent, _entry(unsent, parents))
                break
            else:
                self._batch = batch
                size += self._append(batch, unsent, _entry(unsent, parents))
        self.to_watch += joined.items()

    def _append(self, batch: _MoreCalls, unsent: Unsent, entry: bytes) -> int:
        calls = unsent.set
        if not batch.runs or batch.runs[-1][0] is not calls:
            batch.runs.append((calls, calls.next_task, []))
        batch.runs[-1][2].append(entry)
        batch.calls.append(unsent)
        self._awaited.add((calls.job, calls.next_task), unsent.future)
        calls.next_task += 1
        return len(entry)

    def _wait_for_values(self, window: list[Unsent]) -> None:
        for calls in {unsent.set for unsent in window}:
            try:
                if calls.packer:
                    calls.packer.wait_until_stored()
            except ServerUnavailable:
                raise
            except (PilotError, OSError) as error:
                for unsent in list(self._unsent.values()):
                    if unsent.set is calls and unsent.call.values:
                        self._fail(unsent.future, error, error)

    def _look_up(self, api: Api, window: list[Unsent]) -> None:
        """Finds the equal calls of earlier runs."""
        by_set: dict[CallSet, list[Unsent]] = defaultdict(list)
        for unsent in window:
            if unsent.future._identity and not unsent.is_looked_up:
                by_set[unsent.set].append(unsent)
        for calls, some in by_set.items():
            found = api.find_calls(
                [each.future._identity for each in some], calls.template.requests
            )
            earlier = [row and EarlierCall(*row[:4]) for row in found]
            # One that still waits with other resources might never start, or fail for want of them.
            outdated: dict[int, list[int]] = defaultdict(list)
            for each in filter(None, earlier):
                outdated[each.job] += [each.task] * each.is_outdated
            gone = {
                (j, n) for j, tasks in outdated.items() if tasks for n in api.withdraw(j, tasks)
            }
            for unsent, call in zip(some, earlier, strict=True):
                unsent.earlier = None if call and (call.job, call.task) in gone else call
                unsent.is_looked_up = True

    def _parents_of(self, unsent: Unsent) -> tuple[TaskName, ...] | None:
        """None if one of them was never sent, which fails this call too."""
        names = []
        for parent in unsent.parents:
            if parent._name is None:
                cause = parent._why_unsent or CancelledError()
                self._fail(unsent.future, without_argument("The call", None, cause), cause)
                return None
            names.append(parent._name)
        return tuple(names)

    def _fail(self, future: Future[Any], error: BaseException, cause: BaseException) -> None:
        if self.take_back(future):
            future._why_unsent = cause
            self.failed.append((future, error))

    def _make_job(self, api: Api, batch: _NewJob) -> None:
        future, calls = batch.first.future, batch.first.set
        spec = calls.spec._replace(entries=(batch.entry,))
        try:
            done = api.submit(batch.nonce, [calls.template], [spec])
        except Refused as error:
            future._why_unsent = error
            self.failed.append((future, error))
            return
        (calls.job,), calls.next_task, calls.is_accepted = done["jobs"], 1, True
        self.jobs.append(calls.job)
        self._awaited.add((calls.job, 0), future)
        self.to_watch.append((calls.job, None))
        for note in done["notes"]:
            log.warning("pq: %s", note)

    def _add_calls(self, api: Api, batch: _MoreCalls) -> None:
        """If one of the jobs was canceled or forgotten, its calls go to a new one."""
        parts = [Batch(calls.job, first, tuple(entries)) for calls, first, entries in batch.runs]
        closed = api.add_calls(parts) if batch.runs[0][0].packer else _extend(api, parts)
        if not closed:
            return
        for calls, first, _ in reversed(batch.runs):
            calls.next_task = first
            calls.job = 0 if calls.job in closed else calls.job
        again = {}
        for unsent in batch.calls:
            name, unsent.future._name = unsent.future._name, None
            if name and self._awaited.take(name)[0]:
                again[unsent.future] = unsent
        with self._lock:
            self._unsent = again | self._unsent
            self._bytes += sum(len(unsent.call.body) for unsent in again.values())


def _entry(unsent: Unsent, parents: tuple[TaskName, ...]) -> bytes:
    body, values = unsent.call[:2]
    if unsent.set.packer is None:
        return body
    return Packed(body, values, parents, unsent.future._identity).to_bytes()


def _extend(api: Api, parts: list[Batch]) -> list[int]:
    """`add_calls` on an older server, where only a forgotten job takes no more."""
    ids = {part.job for part in parts}
    if gone := ids - {job["id"] for job in list_jobs(api, [f"{n}-{n}" for n in ids])}:
        return list(gone)
    for part in parts:
        api.extend(*part)
    return []
