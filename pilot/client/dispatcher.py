"""The thread behind an executor: it has the calls sent, and settles their futures.

Rules:
- A call is unsent, then awaited, then settled. Whoever takes it from the sender or from `Awaited`
  settles it, and does so without holding a lock, since callbacks run then.
- There are two locks: first the sender's `sending`, then one for what is quickly done. Finalizers
  and signal handlers may come here while their thread holds one, and must then wait for nothing.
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
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from pilot.client import results
from pilot.client.awaited import Awaited
from pilot.client.background import Absence, Bell, uninterrupted
from pilot.client.call_output import CallOutput
from pilot.client.call_sender import CallSender, Unsent
from pilot.client.channel import Channel
from pilot.client.errors import CallFailed
from pilot.client.future import THREAD_NAME, Future
from pilot.client.session import Session
from pilot.model import limits
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import CANCELED, DEPENDENCY, FINISHED, RUNNING, TaskName
from pilot.protocol.access import find_server
from pilot.protocol.rpc import RESULTS, Api, list_jobs, list_tasks
from pilot.protocol.schema import trusted_rows
from pilot.protocol.views import CallResult

_ASKED_AT_ONCE = 500
_READ_AT_ONCE = 64 * limits.MIB  # a larger result stays on disk until it is asked for
_LOOK_INTERVAL = 0.2
_CONNECT_SECONDS = 5.0

Futures = Sequence[Future[Any]] | None  # None means all calls


class Dispatcher:
    def __init__(self, session: Session, shows_output: bool) -> None:
        self.pid = os.getpid()
        self.session = session
        self.with_callbacks: set[concurrent.futures.Future[Any]] = set()  # and so must stay alive
        self.origin: tuple[str, str] | None = None  # from its first lease on; see `_origin`
        self._lock = threading.RLock()
        self._awaited = Awaited(self._lock)
        self._sender = CallSender(self._awaited, self._lock)
        self._failures = results.Failures(session)
        self._output = CallOutput(session) if shows_output else None
        self._leases: list[str] = []
        self._unwanted: deque[tuple[Futures, bool]] = deque()  # see `withdraw_later`
        self._closing = self._abandoned = self._rung = self._watching = False
        self._is_complete = False  # the program has submitted all that it meant to
        self._broken: BaseException | None = None
        self._warned: set[str] = set()
        self._bell: Bell | None = Bell()  # until it stops, since futures may be kept for long
        self._channel = Channel(session.folder)
        self._has_thread = False
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    def take_lease(self) -> str:
        lease = self.session.leases.take()
        try:
            self.origin = self.origin or self._origin()
            with self._lock:
                self._begin()
                self._leases.append(lease)
        except BaseException:
            self.session.leases.end_soon([lease])
            raise
        return lease

    def add(self, unsent: Unsent) -> None:
        """The first call with its options is sent at once, so that a refusal reaches the caller."""
        future, is_first = unsent.future, not unsent.set.is_accepted
        if is_first and self._output:
            self._output.expect(unsent.set.template, unsent.set.spec.name)
        try:
            with self._lock:
                self._begin()
                self._sender.add(unsent)
                if not (is_first or self._rung):
                    self._ring()
                    self._rung = True
            if is_first:
                with contextlib.suppress(ServerUnavailable):
                    self._send(self.session.starting_api, [future])
            elif self._sender.is_full:
                self._send_patiently(future)
        except BaseException:  # such as Ctrl-C: the caller will never have the future
            self.withdraw_later([future], even_running=True)
            raise
        if is_first and isinstance(future._why_unsent, Refused) and not unsent.parents:
            raise future._why_unsent

    def name_of(self, future: Future[Any]) -> TaskName | None:
        if self.pid == os.getpid() and not future.done():
            self._send_patiently(future)
        return future._name

    def withdraw(self, futures: Futures) -> None:
        """Cancels those of these calls that no worker holds. Raises `ServerUnavailable`."""
        if self.pid != os.getpid():
            return
        if self._is_reentered():
            self.withdraw_later(futures)
            return
        given = self._sender.unsent() if futures is None else futures
        taken: list[Future[Any]] = []
        try:
            taken += filter(self._sender.take_back, given)
            if futures is None or len(taken) < len(given):
                self._send(self.session.api, futures)
                by_name = {future._name: future for future in given}
                for job, tasks in self._tasks_of(futures).items():
                    with contextlib.suppress(Refused):  # it has been forgotten
                        names = ((job, task) for task in self.session.api.withdraw(job, tasks))
                        taken += filter(
                            None, (by_name.get(n) or self._awaited.future(n) for n in names)
                        )
        finally:
            with contextlib.ExitStack() as each:  # so that no exception leaves one out
                each.callback(self._ring)
                for future in reversed(taken):
                    each.callback(future._settle_as_canceled)

    def withdraw_later(self, futures: Futures, even_running: bool = False) -> None:
        """Leaves it to the thread, which outlasts a missing server. This takes no lock."""
        if self.pid == os.getpid() and not self._stopped.is_set():
            self._unwanted.append((futures, even_running))
            self._ring()

    def is_running(self, future: Future[Any]) -> bool:
        may_wait = self.pid == os.getpid() and not self._is_reentered()
        if may_wait and not self._sender.has_sent([future]):
            return False
        if not (name := future._name) or name not in self._awaited:
            return False
        try:
            return any(list_tasks(self.session.api, str(name[0]), name[1], (RUNNING,)))
        except (ServerUnavailable, Refused):
            return False

    def refuse_endless_wait(self) -> None:
        if self.pid != os.getpid():
            raise RuntimeError(
                "This future was pending when the process forked, so only the parent gets its "
                "result. Use `job.result(future.task)` here."
            )
        if self._thread is threading.current_thread():
            raise RuntimeError(
                "A callback cannot wait for a future of its own executor, whose thread it holds "
                "up. Give that future a callback, or pass it to a call."
            )

    def close(self, is_complete: bool = True) -> None:
        """Takes no more calls, and stops once all are settled. Only the first `close` counts."""
        if self.pid == os.getpid():
            with self._lock:
                self._is_complete = self._is_complete if self._closing else is_complete
                self._closing = True
            self._ring()

    def join(self) -> None:
        is_own = self.pid == os.getpid() and self._has_thread
        if is_own and self._thread is not threading.current_thread() and not self._is_reentered():
            self._stopped.wait()

    def abandon(self) -> None:
        """Cancels every call, even those that run."""
        self._abandoned = True
        self.close()

    def _is_reentered(self) -> bool:
        locks: tuple[Any, ...] = self._lock, self._sender.sending
        return any(lock._is_owned() for lock in locks)

    def _ring(self) -> None:
        if bell := self._bell:
            bell.ring()

    def _begin(self) -> None:
        if self._broken is not None:
            message = f"The executor has stopped: {self._broken}"
            raise concurrent.futures.BrokenExecutor(message) from self._broken
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if not self._has_thread:
            threading.Thread(target=self._run, name=THREAD_NAME, daemon=True).start()
            self._has_thread = True

    def _origin(self) -> tuple[str, str]:
        """What tells its folder from all others, and from a later one in the same place."""
        return self.session.folder.path, find_server(self.session.folder).server_public

    def _check_origin(self) -> None:
        """In a new folder, the numbers of its jobs would name those of other programs."""
        if self.origin and self.origin != self._origin():
            raise Refused(f"{self.origin[0]} was deleted or replaced. Make a new executor.")

    def _send(self, api: Api, futures: Futures) -> None:
        """Returns once the server has these calls, unless they have failed."""
        if self._is_reentered():
            raise RuntimeError("A signal handler or finalizer cannot wait for calls to be sent.")
        if futures is None or not self._sender.has_sent(futures):
            uninterrupted(partial(self._flush, api))

    def _flush(self, api: Api) -> None:
        try:
            with contextlib.suppress(ServerUnavailable):  # `api` may start one, or wait for one
                self._check_origin()
            self._sender.flush(api)
        finally:
            self._ring()

    def _send_patiently(self, future: Future[Any]) -> None:
        absence = Absence()
        while not self._stopped.is_set():
            try:
                return self._send(self.session.api, [future])
            except ServerUnavailable as error:
                absence.note(error)
                time.sleep(_LOOK_INTERVAL)

    def _tasks_of(self, futures: Futures) -> dict[int, list[int]]:
        """Those that are awaited, by job."""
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
        with self._lock:
            if self._thread:  # Ctrl-C came as that one was started
                return
            self._thread, self._has_thread = threading.current_thread(), True
        absence, bell = Absence(), self._bell
        assert bell
        try:
            while not self._is_over(bell):
                try:
                    self._step(bell)
                    absence.end()
                except ServerUnavailable as error:
                    self._watching = False
                    absence.note(error)
                    bell.wait(_LOOK_INTERVAL)
            if self._abandoned:
                self._cancel_everything()
        except BaseException as error:
            with self._lock:
                self._broken = error
            for future in self._take_all():
                future._settle_as_failed(error)
        finally:
            self._stop()

    def _stop(self) -> None:
        try:
            self._bell = None
            self._settle_unsent()
            self._channel.close()
            if self._output:
                self._output.close()
            if self._leases:
                is_cut_short = self._abandoned or self._broken or not self._is_complete
                self.session.leases.end(self._leases, not is_cut_short)
        finally:
            self._stopped.set()

    def _is_over(self, bell: Bell) -> bool:
        with self._sender.sending, self._lock:
            bell.silence()
            self._rung = False
            return self._abandoned or (self._closing and self._is_idle())

    def _is_idle(self) -> bool:
        return not (self._sender.has_unsent or self._awaited or self._sender.failed)

    def _step(self, bell: Bell) -> None:
        sender = self._sender
        self._withdraw_unwanted()
        self._settle_unsent()
        if not (sender.has_unsent or self._awaited):
            if not self._closing:
                bell.wait()
            return
        if not self._watching:
            self._channel.connect(deadline=time.monotonic() + _CONNECT_SECONDS)
            self._check_origin()
            with sender.sending:
                sender.to_watch.clear()
                sender.to_watch += ((job, None) for job in self._awaited.jobs())
            self._watching = True
        if sender.has_unsent:
            sender.send_batch(self._channel.single_try_api())
        while sender.to_watch:
            self._watch(*sender.to_watch.popleft())
        has_more = sender.has_unsent or sender.failed or not self._awaited
        for topic, value, *_ in self._channel.pushes(0 if has_more else math.inf, bell.fileno()):
            if topic == RESULTS:
                self._settle(value[0], trusted_rows(CallResult, value[1]))

    def _withdraw_unwanted(self) -> None:
        while self._unwanted:
            futures, even_running = self._unwanted[0]
            self.withdraw(futures)
            if even_running:
                with contextlib.suppress(Refused):
                    self._cancel_tasks(self._tasks_of(futures))
            self._unwanted.popleft()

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
            future._settle_as_failed(CallFailed(message))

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
                future._settle_as_failed(error)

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
            taken = self._take_all()
        for future in taken:
            future._settle_as_canceled()

    def _take_all(self) -> list[Future[Any]]:
        with self._sender.sending:
            taken = self._sender.give_up()
            for job in self._awaited.jobs():
                taken += self._awaited.take_job(job)
        return taken
