"""Clients that wait for news: of jobs, of function calls, or of events.

They are known only by their peers and by job ids, so they outlast a rebuilt state.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from pilot.model import limits
from pilot.model.matching import Request
from pilot.protocol import legacy, wire
from pilot.protocol.rpc import PROGRESS, RESULTS
from pilot.protocol.views import CallResult, Progress
from pilot.server.api.views.jobs import progress
from pilot.server.entities.job import Job
from pilot.server.queueing.chore import Chore
from pilot.server.state import State

_PROGRESS_INTERVAL = 0.25
_LONGEST_POLL = 5.0
_PUSH_BYTES = 32 * limits.MIB
_REMEMBERED_DROPS = 10_000

Sent = tuple[bytes, bytes]  # a peer and a frame


class Subscriber(NamedTuple):
    peer: bytes
    is_legacy: bool


class _Poll(NamedTuple):
    peer: bytes
    rpc: int
    cursor: int
    deadline: float


class Subscriptions:
    def __init__(self) -> None:
        self.next_push: float | None = None
        self.dropped: dict[bytes, None] = {}  # peers that have missed a frame, oldest first
        self._watchers: dict[int, tuple[Subscriber, ...]] = {}  # by job
        self._callers: dict[int, tuple[Subscriber, ...]] = {}
        self._polls: list[_Poll] = []
        self._moved: set[int] = set()
        self._stuck: set[Request | int] = set()  # requests, and jobs that are set aside
        self._finding_stuck = Chore()

    def watch(self, subscriber: Subscriber, jobs: Iterable[Job]) -> None:
        alone = (subscriber,)
        self._finding_stuck.hasten()  # so that `_stuck` holds what this subscriber is told now
        for job in jobs:
            if job.ended is None:
                others = self._watchers.get(job.id)
                self._watchers[job.id] = self._with(others, subscriber) if others else alone

    def watch_calls(self, subscriber: Subscriber, job: Job) -> None:
        if not _has_all_results(job):
            self._callers[job.id] = self._with(self._callers.get(job.id, ()), subscriber)

    def poll_events(self, peer: bytes, rpc: int, cursor: int, now: float) -> None:
        self._polls.append(_Poll(peer, rpc, cursor, now + _LONGEST_POLL))

    def drop(self, peer: bytes) -> None:
        """Stops pushing to a peer that missed a frame. The answer to its next ping tells it so."""
        self.dropped[peer] = None
        if len(self.dropped) > _REMEMBERED_DROPS:
            del self.dropped[next(iter(self.dropped))]

    def drop_all(self) -> None:
        for subscribers in (*self._watchers.values(), *self._callers.values()):
            for subscriber in subscribers:
                self.drop(subscriber.peer)
        self._watchers, self._callers = {}, {}

    def tick(self, state: State, now: float) -> None:
        """Marks for a push the watched jobs that have become stuck, or have ceased to be."""
        if not self._watchers:
            return
        classes = len(state.backlog.classes)
        if not self._finding_stuck.is_due(now, classes, lambda: _basis_of_stuck(state)):
            return
        waiting = (each for each in state.backlog.classes.values() if each.waiting)
        stuck: set[Request | int] = {c.request for c in waiting if state.router.class_stuck(c, now)}
        stuck.update(state.faults.set_aside)
        if changed := stuck ^ self._stuck:
            self._stuck = stuck
            for job in filter(None, map(state.lookup.unended.get, self._watchers)):
                request = state.router.with_counters(job.template.value.request)
                if request in changed or job.id in changed or job.tasks:
                    self._moved.add(job.id)

    def news(self, state: State, changed: Collection[Job], now: float) -> Iterator[Sent]:
        """The pushes and replies that are due. Ask only once the turn's changes are on disk."""
        if self._watchers:
            yield from self._progress(state, changed, now)
        else:
            self.next_push = None
        if state.lifecycle.results:
            yield from self._results(state.lifecycle.results)
            state.lifecycle.results.clear()
        for job in filter(_has_all_results, changed if self._callers else ()):
            self._callers.pop(job.id, None)
        if self._polls:
            yield from self._events(state, now)

    def _with(self, others: tuple[Subscriber, ...], new: Subscriber) -> tuple[Subscriber, ...]:
        return *(each for each in others if each != new and each.peer not in self.dropped), new

    def _push(self, subscriber: Subscriber, topic: str, value: object) -> Iterator[Sent]:
        if subscriber.peer not in self.dropped:
            value = legacy.narrowed(value) if subscriber.is_legacy else value
            yield subscriber.peer, wire.encode(wire.PUSH, topic, value)

    def _progress(self, state: State, changed: Iterable[Job], now: float) -> Iterator[Sent]:
        due = []
        for job in changed:
            if job.id in self._watchers:
                if job.ended is None:
                    self._moved.add(job.id)
                else:
                    due.append(job)
        if self.next_push is not None and now >= self.next_push:
            due += filter(None, map(state.lookup.unended.get, self._moved))
            self._moved.clear()
            self.next_push = None
        elif self._moved and self.next_push is None:
            self.next_push = now + _PROGRESS_INTERVAL
        rows: dict[Subscriber, list[Progress]] = defaultdict(list)
        for job in due:
            row = progress(state, job, now)
            for subscriber in self._watchers.get(job.id, ()):
                rows[subscriber].append(row)
            if job.ended is not None:
                self._watchers.pop(job.id, None)
        for subscriber, some in rows.items():
            yield from self._push(subscriber, PROGRESS, some)

    def _results(self, results: Iterable[tuple[int, CallResult]]) -> Iterator[Sent]:
        by_job: dict[int, list[CallResult]] = defaultdict(list)
        for job, result in results:
            by_job[job].append(result)
        for job, rows in by_job.items():
            for subscriber in self._callers.get(job, ()):
                for part in _bounded(rows):
                    yield from self._push(subscriber, RESULTS, (job, part))

    def _events(self, state: State, now: float) -> Iterator[Sent]:
        polls, self._polls = self._polls, []
        for poll in polls:
            if poll.cursor < state.events.last or now >= poll.deadline:
                rows, cursor = state.events.after(poll.cursor)
                yield (
                    poll.peer,
                    wire.encode(wire.REPLY, poll.rpc, {"rows": rows, "cursor": cursor}),
                )
            else:
                self._polls.append(poll)


def _has_all_results(job: Job) -> bool:
    """The job of an older client may get more calls after its end."""
    return job.ended is not None and bool(job.lease)


def _basis_of_stuck(state: State) -> object:
    workers = [(worker.id, worker.features) for worker in state.registry.workers.values()]
    backlog, set_aside = state.backlog, list(state.faults.set_aside)
    return backlog, backlog.revision, workers, state.router.deadline, set_aside


def _bounded(rows: list[CallResult]) -> Iterator[list[CallResult]]:
    start = size = 0
    for index, row in enumerate(rows):
        if size > _PUSH_BYTES:
            yield rows[start:index]
            start, size = index, 0
        size += 32 + len(row.value or b"") + len(row.message or "")
    yield rows[start:]
