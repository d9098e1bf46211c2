"""Clients that wait for news: of jobs, of function calls, or of events.

They are known by their routes and by job ids alone, so they outlast a rebuilt state.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pilot.model import limits
from pilot.model.matching import Request
from pilot.protocol import wire
from pilot.protocol.rpc import PROGRESS, RESULTS
from pilot.protocol.views import CallResult, Progress
from pilot.server.api.views.jobs import progress
from pilot.server.entities.job import Job
from pilot.server.state import State

_PROGRESS_INTERVAL = 0.25
_LONGEST_POLL = 5.0
_PUSH_BYTES = 32 * limits.MIB
_REMEMBERED_DROPS = 10_000

Sent = tuple[bytes, bytes]  # a route and a frame


class _Poll(NamedTuple):
    peer: bytes
    rpc: int
    cursor: int
    deadline: float


class Subscriptions:
    def __init__(self) -> None:
        self.next_push: float | None = None
        self.dropped: dict[bytes, None] = {}  # routes that have missed a frame, oldest first
        self._watchers: dict[int, tuple[bytes, ...]] = {}  # by job
        self._callers: dict[int, tuple[bytes, ...]] = {}
        self._polls: list[_Poll] = []
        self._moved: set[int] = set()
        self._stuck: set[Request] = set()

    def watch(self, peer: bytes, jobs: Iterable[Job]) -> None:
        alone = (peer,)
        for job in jobs:
            if job.ended is None:
                others = self._watchers.get(job.id)
                self._watchers[job.id] = self._with(others, peer) if others else alone

    def watch_calls(self, peer: bytes, job: int) -> None:
        self._callers[job] = self._with(self._callers.get(job, ()), peer)

    def poll_events(self, peer: bytes, rpc: int, cursor: int, now: float) -> None:
        self._polls.append(_Poll(peer, rpc, cursor, now + _LONGEST_POLL))

    def drop(self, peer: bytes) -> None:
        """It gets no more pushes. If it lives, the answer to its next ping tells it so."""
        self.dropped[peer] = None
        if len(self.dropped) > _REMEMBERED_DROPS:
            del self.dropped[next(iter(self.dropped))]

    def tick(self, state: State, now: float) -> None:
        """A job can become stuck, or cease to be, while nothing happens to it."""
        if not self._watchers:
            return
        waiting = (each for each in state.backlog.classes.values() if each.waiting)
        stuck = {c.request for c in waiting if state.router.stuck_on(c.routes, c.request, now)}
        if changed := stuck ^ self._stuck:
            self._stuck = stuck
            jobs = filter(None, map(state.lookup.unended.get, self._watchers))
            self._moved.update(job.id for job in jobs if job.template.value.request in changed)

    def news(self, state: State, changed: Iterable[Job], now: float) -> Iterator[Sent]:
        """Call once the turn's changes are on disk."""
        if self._watchers:
            yield from self._progress(state, changed, now)
        else:
            self.next_push = None
        if state.lifecycle.results:
            yield from self._results(state.lifecycle.results)
            state.lifecycle.results.clear()
        if self._polls:
            yield from self._events(state, now)

    def _with(self, peers: tuple[bytes, ...], peer: bytes) -> tuple[bytes, ...]:
        return *(each for each in peers if each != peer and each not in self.dropped), peer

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
        rows: dict[bytes, list[Progress]] = defaultdict(list)
        for job in due:
            row, peers = progress(state, job, now), self._watchers.get(job.id, ())
            for peer in peers:
                rows[peer].append(row)
            if job.ended is not None:
                self._watchers.pop(job.id, None)
        for peer, some in rows.items():
            if peer not in self.dropped:
                yield peer, wire.encode(wire.PUSH, PROGRESS, some)

    def _results(self, results: Iterable[tuple[int, CallResult]]) -> Iterator[Sent]:
        by_job: dict[int, list[CallResult]] = defaultdict(list)
        for job, result in results:
            by_job[job].append(result)
        for job, rows in by_job.items():
            peers = [peer for peer in self._callers.get(job, ()) if peer not in self.dropped]
            for part in _bounded(rows) if peers else ():
                frame = wire.encode(wire.PUSH, RESULTS, (job, part))
                yield from ((peer, frame) for peer in peers)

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


def _bounded(rows: list[CallResult]) -> Iterator[list[CallResult]]:
    start = size = 0
    for index, row in enumerate(rows):
        if size > _PUSH_BYTES:
            yield rows[start:index]
            start, size = index, 0
        size += 32 + len(row.value or b"") + len(row.message or "")
    yield rows[start:]
