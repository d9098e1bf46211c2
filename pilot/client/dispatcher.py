"""The thread behind an executor: it has the calls sent, and settles their futures.

Rules:
- A call is unsent, then awaited, then settled. Whoever takes it from the sender or from `Awaited`
  settles it, and does so without holding a lock, since callbacks run then.
- After a lost connection the results of all awaited calls are asked for.
- The leases end together, once the executor is closed and all calls are settled. So do its jobs.
"""

import concurrent.futures
import contextlib
import math
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pilot.client import results
from pilot.client.awaited import Awaited
from pilot.client.background import Absence, Bell
from pilot.client.call_output import CallOutput
from pilot.client.call_sender import CallSender, Unsent
from pilot.client.channel import Channel
from pilot.client.errors import CallFailed
from pilot.client.future import THREAD_NAME, Future
from pilot.client.session import Session
from pilot.model import limits
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import CANCELED, DEPENDENCY, FINISHED, RUNNING, TaskName
from pilot.protocol.rpc import RESULTS, list_jobs, list_tasks
from pilot.protocol.schema import trusted_rows
from pilot.protocol.views import CallResult

_ASKED_AT_ONCE = 500
_READ_AT_ONCE = 64 * limits.MIB  # a larger result stays on disk until it is asked for
_LOOK_INTERVAL = 0.2
_CONNECT_SECONDS = 5.0


class Dispatcher:
    def __init__(self, session: Session, shows_output: bool) -> None:
        self.pid = os.getpid()
        self.session = session
        self.with_callbacks: set[concurrent.futures.Future[Any]] = set()  # and so must stay alive
        self._awaited = Awaited()
        self._sender = CallSender(self._awaited)
        self._failures = results.Failures(session)
        self._output = CallOutput(session) if shows_output else None
        self._leases: list[str] = []
        self._lock = threading.RLock()  # the garbage collector may call `close`
        self._closing = self._abandoned = self._rung = self._watching = False
        self._broken: BaseException | None = None
        self._warned: set[str] = set()
        self._bell = Bell()
        self._channel = Channel(session.folder)
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    def take_lease(self) -> str:
        lease = self.session.leases.take()
        with self._lock:
            if self._closing or self._broken:
                self.session.leases.end_soon([lease])
            self._begin()
            self._leases.append(lease)
        return lease

    def add(self, unsent: Unsent) -> None:
        """The first call with its options is sent at once, so that a refusal reaches the caller."""
        is_first = not unsent.set.is_accepted
        if is_first and self._output:
            self._output.expect(unsent.set.template, unsent.set.spec.name)
        with self._lock:
            self._begin()
            self._sender.add(unsent)
            if not (is_first or self._rung):
                self._rung = True
                self._bell.ring()
        if is_first:
            with contextlib.suppress(ServerUnavailable):
                self._flush()
            if isinstance(refusal := unsent.future._why_unsent, Refused) and not unsent.parents:
                raise refusal
        elif self._sender.is_full:
            self._flush_patiently()

    def name_of(self, future: Future[Any]) -> TaskName | None:
        if self.pid == os.getpid() and not future.done():
            self._flush_patiently(future)
        return future._name

    def withdraw(self, futures: Iterable[Future[Any]] | None = None) -> None:
        """Cancels those of these calls that no worker holds. The default is all calls."""
        if self.pid != os.getpid():
            return
        given = self._sender.unsent() if futures is None else list(futures)
        taken = list(filter(self._sender.take_back, given))
        by_name: dict[TaskName | None, Future[Any]] = {}
        tasks: dict[int, list[int]] = {}
        if futures is None or len(taken) < len(given):
            with self._sender.sending:
                taken += filter(self._sender.take_back, given)  # a batch may have been turned down
                by_name = {future._name: future for future in given}
                tasks = self._tasks_of(None if futures is None else given)
        for job, some in tasks.items():
            with contextlib.suppress(ServerUnavailable, Refused):
                for task in self.session.api.withdraw(job, some):
                    if future := self._awaited.take((job, task))[1]:
                        taken.append(future)
                    elif (job, task) in by_name:
                        # The thread is settling it, but `cancel` must return True now.
                        with contextlib.suppress(concurrent.futures.InvalidStateError):
                            concurrent.futures.Future.cancel(by_name[job, task])
        for future in taken:
            future._settle_as_canceled()
        self._bell.ring()

    def cancel(self, futures: Sequence[Future[Any]]) -> None:
        """Cancels these calls, even those that run."""
        self.withdraw(futures)
        if self.pid == os.getpid():
            with contextlib.suppress(ServerUnavailable, Refused):
                self._cancel_tasks(self._tasks_of(futures))

    def is_running(self, future: Future[Any]) -> bool:
        with self._sender.sending if self.pid == os.getpid() else contextlib.nullcontext():
            if not (name := future._name) or name not in self._awaited:
                return False
        try:
            return any(list_tasks(self.session.api, str(name[0]), name[1], (RUNNING,)))
        except (ServerUnavailable, Refused):
            return False

    def close(self) -> None:
        """Takes no more calls, and stops once all are settled."""
        if self.pid == os.getpid():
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

    def _begin(self) -> None:
        if self._broken:
            message = f"The executor has stopped: {self._broken}"
            raise concurrent.futures.BrokenExecutor(message) from self._broken
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
            thread.start()
            self._thread = thread

    def _flush(self) -> None:
        try:
            self._sender.flush(self.session.starting_api)
        finally:
            self._bell.ring()

    def _flush_patiently(self, future: Future[Any] | None = None) -> None:
        absence = Absence()
        while not self._stopped.is_set():
            try:
                with self._sender.sending:
                    if future is None or not self._sender.has_sent(future):
                        self._sender.flush(self.session.api)
                return
            except ServerUnavailable as error:
                absence.note(error)
                time.sleep(_LOOK_INTERVAL)
            finally:
                self._bell.ring()

    def _tasks_of(self, futures: Iterable[Future[Any]] | None) -> dict[int, list[int]]:
        """Those that are awaited, by job. None means all."""
        if futures is None:
            return {
                job: found for job in self._awaited.jobs() if (found := self._awaited.tasks(job))
            }
        tasks = defaultdict(list)
        for name in (future._name for future in futures):
            if name and name in self._awaited:
                tasks[name[0]].append(name[1])
        return tasks

    def _cancel_tasks(self, tasks: dict[int, list[int]]) -> None:
        if targets := [(str(job), task) for job, some in tasks.items() for task in some]:
            self.session.api.cancel(targets)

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
            for future in self._take_all():
                future.set_exception(error)
        finally:
            self._stop()

    def _stop(self) -> None:
        try:
            self._channel.close()
            if self._output:
                self._output.close()
            if self._leases:
                self.session.leases.end(self._leases, not (self._abandoned or self._broken))
        finally:
            self._stopped.set()

    def _is_over(self) -> bool:
        with self._sender.sending, self._lock:
            self._bell.silence()
            self._rung = False
            return self._abandoned or (self._closing and self._is_idle())

    def _is_idle(self) -> bool:
        return not (self._sender.has_unsent or self._awaited or self._sender.failed)

    def _step(self) -> None:
        sender = self._sender
        self._settle_unsent()
        if not (sender.has_unsent or self._awaited):
            if not self._closing:
                self._bell.wait()
            return
        if not self._watching:
            self._channel.connect(deadline=time.monotonic() + _CONNECT_SECONDS)
            with sender.sending:
                sender.to_watch.clear()
                sender.to_watch += ((job, None) for job in self._awaited.jobs())
            self._watching = True
        if sender.has_unsent:
            sender.send_batch(self._channel.single_try_api())
        while sender.to_watch:
            self._watch(*sender.to_watch.popleft())
        has_more = sender.has_unsent or sender.failed or not self._awaited
        for topic, value, *_ in self._channel.pushes(
            0 if has_more else math.inf, self._bell.fileno()
        ):
            if topic == RESULTS:
                self._settle(value[0], trusted_rows(CallResult, value[1]))

    def _watch(self, job: int, tasks: list[int] | None) -> None:
        """Asks for the results that these calls have already, and for all later ones."""
        tasks = self._awaited.tasks(job) if tasks is None else tasks
        if self._output:
            self._output.follow(job, is_joined=job not in self._sender.jobs)
        for start in range(0, len(tasks) or 1, _ASKED_AT_ONCE):
            self._ask(job, tasks[start : start + _ASKED_AT_ONCE])

    def _ask(self, job: int, tasks: list[int]) -> None:
        api = self._channel.single_try_api()
        try:
            rows = api.watch_calls(job, tasks)
        except Refused:
            if not any(list_jobs(api, (f"{job}-{job}",))):
                self._fail_forgotten(job)
            elif len(tasks) > 1:  # perhaps too much for one message
                self._ask(job, tasks[: len(tasks) // 2])
                self._ask(job, tasks[len(tasks) // 2 :])
            else:
                raise
        else:
            self._settle(job, rows)

    def _fail_forgotten(self, job: int) -> None:
        with self._sender.sending:
            self._sender.flush(self._channel.single_try_api())  # those go to a new job
            futures = self._awaited.take_job(job)
        for future in futures:
            message = f"Job {job} was forgotten before this call's result was read."
            future.set_exception(CallFailed(message))

    def _settle_unsent(self) -> None:
        while self._sender.failed:
            future, error = self._sender.failed.popleft()
            future.set_exception(error)

    def _settle(self, job: int, rows: Iterable[CallResult]) -> None:
        rows = [row for row in rows if (job, row.task) in self._awaited]
        if self._output and rows:
            self._output.ended(job, *(row.task for row in rows))
        for row in rows:
            # Before the call is taken, since this may need the server.
            error = None if row.state == FINISHED else self._failures.of(job, row)
            if (future := self._awaited.take((job, row.task))[1]) is None:
                continue
            if error is None:
                self._give_result(future, job, row)
            elif row.state == CANCELED and row.reason != DEPENDENCY:
                future._settle_as_canceled()
            else:
                try:
                    future.set_exception(error)
                except concurrent.futures.InvalidStateError:  # `withdraw` has just canceled it
                    future._settle_as_canceled()

    def _give_result(self, future: Future[Any], job: int, row: CallResult) -> None:
        try:
            if row.message and row.message not in self._warned:
                warnings.warn(f"pq: Call {job}.{row.task}: {row.message}", RuntimeWarning, 1)
                self._warned.add(row.message)
            if results.stored_size(row) > (0 if future._is_argument else _READ_AT_ONCE):
                value = results.Unread(self.session, job, row)
            else:
                value = results.value_of(self.session, job, row)
        except ServerUnavailable:  # the next connection asks for it again
            self._awaited.add((job, row.task), future)
            raise
        except Exception as error:  # a warning too, if the program has made those errors
            future.set_exception(error)
        else:
            future.set_result(value)

    def _cancel_everything(self) -> None:
        with self._sender.sending:
            own, tasks = self._sender.jobs, self._tasks_of(None)
        if own and tasks:
            self.session.api.cancel([(f"{job}-{job}", None) for job in own])
        self._cancel_tasks({job: some for job, some in tasks.items() if job not in own})
        for future in self._take_all():
            future._settle_as_canceled()

    def _take_all(self) -> list[Future[Any]]:
        with self._sender.sending:
            taken = self._sender.give_up()
            for job in self._awaited.jobs():
                taken += self._awaited.take_job(job)
        self._settle_unsent()
        return taken
