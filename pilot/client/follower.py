"""One thread and one connection that follow jobs for all of a client's waiters."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta

from pilot.client.background import Absence, Bell, log
from pilot.client.channel import Channel
from pilot.client.errors import TimedOut
from pilot.client.keywords import Timeout
from pilot.client.watch import FORGOTTEN, Watch
from pilot.model.errors import PilotError, Refused, ServerUnavailable
from pilot.model.job import ENDED_STATES
from pilot.model.units import counted, format_duration
from pilot.protocol.folder import Folder
from pilot.protocol.views import Progress

# The jobs that have ended, or the error that kept the follower from finding out. A listener's first
# news covers all of its jobs, so an empty list means that none has ended yet.
News = list[Progress] | Exception

_FIRST_ANSWER = 5.0


def seconds_of(timeout: Timeout) -> float | None:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if not isinstance(timeout, int | float | None):
        raise Refused(f"timeout: {timeout!r} is neither seconds nor a timedelta.")
    return timeout


class Wait:
    """One caller's wait for some jobs, whether it blocks or awaits."""

    def __init__(self, jobs: Collection[int], timeout: Timeout) -> None:
        self.unended = set(jobs)
        self._timeout = seconds_of(timeout)
        self._began = time.monotonic()
        self._answered = False
        self._absence: ServerUnavailable | None = None

    def seconds_left(self) -> float | None:
        """How long to wait on. Even a zero timeout allows for the server's first answer."""
        if self._timeout is None or self._timeout > threading.TIMEOUT_MAX:
            return None
        allowed = self._timeout if self._answered else max(self._timeout, _FIRST_ANSWER)
        return max(self._began + allowed - time.monotonic(), 0)

    def take(self, news: News) -> Iterator[Progress]:
        """The jobs that have ended."""
        self._answered = True
        self._absence = news if isinstance(news, ServerUnavailable) else None
        if isinstance(news, ServerUnavailable):
            return
        if isinstance(news, Exception):
            raise news
        for row in news:
            if row.state == FORGOTTEN:
                raise Refused(f"There is no job {row.job} any more: it was forgotten.")
            self.unended.remove(row.job)
            yield row

    def timed_out(self) -> TimedOut:
        count = len(self.unended)
        which = f"Job {min(self.unended)} has" if count == 1 else f"{counted(count, 'job')} have"
        hint = self._absence or f"See `pq why {min(self.unended)}`."
        return TimedOut(f"{which} not ended after {format_duration(self._timeout or 0)}. {hint}")


class _Listener:
    def __init__(self, jobs: Collection[int], tell: Callable[[News], object]) -> None:
        self.jobs = frozenset(jobs)
        self.tell = tell


class Follower:
    """`listen` and `close` are for any thread; the rest runs in the follower's own."""

    def __init__(self, folder: Folder) -> None:
        self._channel = Channel(folder)
        self._watch = Watch(self._channel, self._absence_changed)
        self._bell = Bell()
        self._changes: list[tuple[_Listener, bool]] = []  # True for one that joins
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._closing = False
        self._listeners: set[_Listener] = set()
        self._unanswered: set[_Listener] = set()
        self._by_job: dict[int, list[_Listener]] = {}
        self._away: ServerUnavailable | None = None
        self._absence = Absence()
        self._told_stuck: set[str] = set()
        threading.Thread(target=self._run, name="pq-follower", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._failure is None

    @contextmanager
    def listen(self, jobs: Collection[int], tell: Callable[[News], object]) -> Iterator[None]:
        """`tell` runs in the follower's thread, and must neither block nor raise."""
        listener = _Listener(jobs, tell)
        with self._lock:
            if self._failure:
                raise self._failure
            self._changes.append((listener, True))
        self._bell.ring()
        try:
            yield
        finally:
            # No lock: the garbage collector may end a generator here while the lock is held.
            self._changes.append((listener, False))

    def close(self) -> None:
        self._closing = True
        self._bell.ring()

    def _run(self) -> None:
        failure: Exception = PilotError("The client was closed during the wait. The jobs go on.")
        try:
            while self._take_changes():
                if self._by_job:
                    self._step()
                else:
                    self._bell.wait()
        except Exception as error:
            failure = error
        with self._lock:
            self._failure = failure
        self._take_changes()
        for listener in self._listeners:
            listener.tell(failure)
        self._channel.close()

    def _take_changes(self) -> bool:
        self._bell.silence()
        changes = self._changes[:]
        del self._changes[: len(changes)]
        for listener, joins in changes:
            if joins:
                self._join(listener)
            else:
                self._leave(listener)
        return not self._closing

    def _join(self, listener: _Listener) -> None:
        self._listeners.add(listener)
        self._unanswered.add(listener)
        for job in listener.jobs:
            self._by_job.setdefault(job, []).append(listener)
        self._watch.add(listener.jobs)

    def _leave(self, listener: _Listener) -> None:
        self._listeners.remove(listener)
        self._unanswered.discard(listener)
        for job in listener.jobs & self._by_job.keys():
            others = [other for other in self._by_job[job] if other is not listener]
            if others:
                self._by_job[job] = others
            else:
                del self._by_job[job]
                self._watch.discard(job)

    def _step(self) -> None:
        rows = self._watch.step(wake=self._bell.fileno())
        news: dict[_Listener, list[Progress]] = {listener: [] for listener in self._unanswered}
        self._unanswered.clear()
        for row in rows:
            if row.state in ENDED_STATES or row.state == FORGOTTEN:
                for listener in self._by_job.pop(row.job, ()):
                    news.setdefault(listener, []).append(row)
            elif row.stuck and row.stuck not in self._told_stuck:
                self._told_stuck.add(row.stuck)
                log.warning("pq: Job %d cannot run at present: %s", row.job, row.stuck)
        if self._away:
            self._absence.note(self._away)
        for listener, ended in news.items():
            listener.tell(self._away or ended)

    def _absence_changed(self, error: ServerUnavailable | None) -> None:
        self._away = error
        self._unanswered.update(self._listeners)
        if error is None:
            self._absence.end()
