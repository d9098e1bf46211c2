"""The thread behind an executor: it adds calls to one job in batches, and settles their futures.

Rules:
- A call is unsent, then sent under the job's next task id, then settled. Whoever takes it out of
  `_unsent` or `_sent` settles it, and does so without holding a lock, since callbacks run then.
- Calls gather while a batch is on its way, so batches grow with the load.
- After a lost connection the last batch is sent again, which is harmless, and the results of all
  unsettled calls are asked for.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from pilot.client import packing, pickling
from pilot.client.background import Absence, Bell, log
from pilot.client.channel import Channel
from pilot.client.errors import CallFailed
from pilot.client.session import Session
from pilot.model import limits
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import CANCELED, FINISHED, RUNNING, JobSpec, Template
from pilot.protocol.calls import Packed
from pilot.protocol.rpc import RESULTS, list_jobs, list_tasks
from pilot.protocol.schema import trusted_rows
from pilot.protocol.views import CallResult

_BATCH_CALLS = 2000
_BATCH_BYTES = 8 * limits.MIB
_LOOK_INTERVAL = 0.2
_CONNECT_SECONDS = 5.0


class Call(Future[Any]):
    """A call's future. `cancel` and `running` ask the server, which knows if it has started."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._task: int | None = None

    def cancel(self) -> bool:
        if not self.done():
            self._dispatcher.withdraw((self,))
        return self.cancelled()

    def running(self) -> bool:
        return not self.done() and self._dispatcher.is_running(self)

    def _settle_as_canceled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # this wakes `wait` and `as_completed`


class Dispatcher:
    def __init__(self, session: Session, template: Template, spec: JobSpec) -> None:
        self.pid = os.getpid()
        self._session = session
        self._template = template
        self._spec = spec
        self._lock = threading.RLock()  # the garbage collector may call `withdraw` or `close`
        self._sending = threading.RLock()  # held while the server may not know all of `_sent`
        self._unsent: dict[Call, bytes] = {}
        self._sent: dict[int, Call] = {}
        self._batch: tuple[int, list[bytes]] | None = None  # its first id; not acknowledged yet
        self._job = self._next_task = 0
        self._closing = self._abandoned = self._rung = self._watching = False
        self._broken: BaseException | None = None
        self._bell = Bell()
        self._channel = Channel(session.folder)
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    def add(self, payload: bytes, function: object) -> Call:
        """The first call makes the job at once, so that a refusal reaches the caller."""
        call = Call(self)
        with self._lock:
            if self._broken:
                raise BrokenExecutor(f"The executor has stopped: {self._broken}") from self._broken
            if self._closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._thread is None:
                self._begin(call, payload, pickling.name_of(function))
                return call
            self._unsent[call] = payload
            if not self._rung:
                self._rung = True
                self._bell.ring()
        return call

    def withdraw(self, calls: Iterable[Call] | None = None) -> None:
        """Cancels those of these calls that no worker holds. The default is all calls."""
        if self.pid != os.getpid():
            return
        with self._lock:
            calls = [*self._sent.values(), *self._unsent] if calls is None else list(calls)
            taken = [call for call in calls if self._unsent.pop(call, None) is not None]
            sent = {c._task: c for c in calls if c._task is not None and self._is_sent(c)}
        if sent:
            with self._sending:
                tasks = [task for task, call in sent.items() if self._is_sent(call)]
                job = self._job
            try:
                withdrawn = self._session.api.withdraw(job, tasks)
            except (ServerUnavailable, Refused):
                withdrawn = ()
            for task in withdrawn:
                if self._sent.pop(task, None) is sent[task]:
                    taken.append(sent[task])
                else:  # the thread is settling it, but `cancel` must return True now
                    Future.cancel(sent[task])
        for call in taken:
            call._settle_as_canceled()
        self._bell.ring()

    def is_running(self, call: Call) -> bool:
        with self._sending:
            if not self._is_sent(call):
                return False
        try:
            return any(list_tasks(self._session.api, str(self._job), call._task, (RUNNING,)))
        except (ServerUnavailable, Refused):
            return False

    def close(self) -> None:
        """Takes no more calls, and stops once all are settled."""
        with self._lock:
            self._closing = True
        self._bell.ring()

    def join(self) -> None:
        if self._thread not in (None, threading.current_thread()) and self.pid == os.getpid():
            self._stopped.wait()

    def abandon(self) -> None:
        """Cancels every call, even those that run."""
        self._abandoned = True
        self.close()

    def _is_sent(self, call: Call) -> bool:
        return call._task is not None and self._sent.get(call._task) is call

    def _begin(self, call: Call, payload: bytes, name: str) -> None:
        self._spec = self._spec._replace(name=self._spec.name or name)
        self._make_job([payload])
        call._task, self._sent[0], self._next_task = 0, call, 1
        self._thread = threading.Thread(target=self._run, name="pq-executor", daemon=True)
        self._thread.start()

    def _make_job(self, payloads: list[bytes]) -> None:
        spec = self._spec._replace(entries=tuple(payloads))
        nonce = os.urandom(16).hex()
        done = self._session.starting_api.submit(nonce, [self._template], [spec])
        (self._job,) = done["jobs"]
        for note in done["notes"]:
            log.warning("pq: %s", note)

    def _run(self) -> None:
        absence = Absence()
        try:
            while not self._is_over():
                try:
                    self._step()
                    absence.end()
                except ServerUnavailable as error:
                    self._watching = False
                    absence.note(error)
                    self._bell.wait(_LOOK_INTERVAL)
            if self._abandoned:
                self._cancel_everything()
        except BaseException as error:
            with self._lock:
                self._broken = error
            for call in self._take_all():
                call.set_exception(error)
        finally:
            self._channel.close()
            self._stopped.set()

    def _is_over(self) -> bool:
        with self._lock:
            self._bell.silence()
            self._rung = False
            return self._abandoned or (self._closing and not self._unsent and not self._sent)

    def _step(self) -> None:
        if not (self._sent or self._unsent):
            self._batch = None
            self._bell.wait()
            return
        try:
            if not self._watching:
                self._channel.connect(deadline=time.monotonic() + _CONNECT_SECONDS)
                self._send_batch()
                self._ask_for_results(list(self._sent))
                self._watching = True
            self._send_batch()
        except Refused as error:
            self._recover(error)
            return
        deadline = 0 if self._unsent or not self._sent else math.inf
        for topic, value, *_ in self._channel.pushes(deadline, self._bell.fileno()):
            if topic == RESULTS and value[0] == self._job:
                self._settle(trusted_rows(CallResult, value[1]))

    def _send_batch(self) -> None:
        with self._sending:
            self._batch = self._batch or self._take_batch()
            if self._batch:
                self._channel.single_try_api().extend(self._job, *self._batch)
                self._batch = None

    def _take_batch(self) -> tuple[int, list[bytes]] | None:
        first, payloads, size = self._next_task, [], 0
        with self._lock:
            for call in list(itertools.islice(self._unsent, _BATCH_CALLS)):
                if size >= _BATCH_BYTES:
                    break
                if (payload := self._unsent.pop(call, None)) is not None:
                    payloads.append(payload)
                    size += len(payload)
                    call._task, self._sent[self._next_task] = self._next_task, call
                    self._next_task += 1
        return (first, payloads) if payloads else None

    def _ask_for_results(self, tasks: list[int]) -> None:
        try:
            rows = self._channel.single_try_api().watch_calls(self._job, tasks)
        except Refused:
            if len(tasks) <= 1:
                raise
            # Perhaps too much for one message.
            self._ask_for_results(tasks[: len(tasks) // 2])
            self._ask_for_results(tasks[len(tasks) // 2 :])
        else:
            self._settle(rows)

    def _recover(self, error: Refused) -> None:
        """Handles a refusal. If the job was forgotten, the last batch starts a new job."""
        if any(list_jobs(self._session.api, (f"{self._job}-{self._job}",))):
            raise error
        first, payloads = self._batch or (self._next_task, [])
        with self._sending:
            with self._lock:
                sent, self._sent = self._sent, {}
                again = {
                    call: payloads[task - first] for task, call in sent.items() if task >= first
                }
                self._unsent = again | self._unsent
                self._batch, self._next_task, self._watching = None, 0, False
            forgotten = self._job
            batch = self._take_batch()
        for task, call in sent.items():
            if task < first:
                message = f"Job {forgotten} was forgotten before call {task}'s result was read."
                call.set_exception(CallFailed(message))
        with self._sending:
            if batch:
                self._make_job(batch[1])

    def _settle(self, rows: Iterable[CallResult]) -> None:
        for row in rows:
            if (call := self._sent.pop(row.task, None)) is None:
                continue
            if row.state == CANCELED:
                call._settle_as_canceled()
            elif row.state != FINISHED:
                call.set_exception(packing.failure_of(self._session, self._job, row))
            else:
                try:
                    packed = Packed.read(row.value or b"")
                    result = packing.value_of(self._session, self._job, row.task, packed)
                except CallFailed as error:
                    call.set_exception(error)
                else:
                    call.set_result(result)

    def _cancel_everything(self) -> None:
        if self._sent:
            self._session.api.cancel([(str(self._job), None)])
        for call in self._take_all():
            call._settle_as_canceled()

    def _take_all(self) -> list[Call]:
        with self._lock:
            sent = (self._sent.pop(task, None) for task in list(self._sent))
            calls = [*filter(None, sent), *self._unsent]
            self._unsent.clear()
        return calls
