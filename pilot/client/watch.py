"""Follows jobs by the server's pushes, and outlasts its absence."""

import math
import select
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pilot.client.channel import Channel
from pilot.model.errors import ServerUnavailable
from pilot.model.job import ENDED_STATES
from pilot.model.selectors import selectors_of
from pilot.protocol.rpc import PROGRESS
from pilot.protocol.schema import trusted_rows
from pilot.protocol.views import Progress

FORGOTTEN = "forgotten"  # the state of a job that was dropped before we saw how it ended
_LOOK_INTERVAL = 0.2


class Watch:
    """`begin` or `add` jobs, then `step` while any are `unended`. It needs the channel to itself.

    `on_absence` gets the error when the server goes away, and None when it is back.
    """

    def __init__(
        self,
        channel: Channel,
        on_absence: Callable[[ServerUnavailable | None], None] = lambda _: None,
    ) -> None:
        self.unended: set[int] = set()
        self._channel = channel
        self._on_absence = on_absence
        self._unasked: set[int] = set()
        self._absent = False

    def begin(self, selectors: Iterable[str]) -> list[Progress]:
        """The jobs as they are now. Unlike `step`, this fails without a server."""
        return self._note(self._channel.api.watch(tuple(selectors)))

    def add(self, jobs: Iterable[int]) -> None:
        """A later `step` reports each of these, even if nothing changed."""
        added = set(jobs)
        self._unasked |= added
        self.unended |= added

    def discard(self, job: int) -> None:
        self._unasked.discard(job)
        self.unended.discard(job)

    def step(self, timeout: float = math.inf, wake: int | None = None) -> list[Progress]:
        """What changed; maybe nothing. Returns early if the descriptor `wake` is readable."""
        deadline = time.monotonic() + timeout
        try:
            if self._unasked:
                return self._ask(deadline)
            pushes = self._channel.pushes(deadline, wake)
        except ServerUnavailable as error:
            self._unasked = set(self.unended)
            if not self._absent:
                self._absent = True
                self._on_absence(error)
            pause = max(min(deadline - time.monotonic(), _LOOK_INTERVAL), 0)
            sleeper = select.poll()
            if wake is not None:
                sleeper.register(wake, select.POLLIN)
            sleeper.poll(pause * 1000)
            return []
        return self._note(self._pushed(pushes))

    def _pushed(self, pushes: Iterable[tuple[Any, ...]]) -> Iterator[Progress]:
        rows = (row for topic, value, *_ in pushes if topic == PROGRESS for row in value)
        return (row for row in trusted_rows(Progress, rows) if row.job in self.unended)

    def _ask(self, deadline: float) -> list[Progress]:
        if self._absent or self._unasked == self.unended:
            self._channel.connect(deadline=time.monotonic() + min(deadline - time.monotonic(), 5))
        server = self._channel.single_try_api(max(deadline, time.monotonic() + 5))
        rows = server.watch(selectors_of(self._unasked))
        missing = self._unasked.difference(row.job for row in rows)
        # The answer is newer than these, and a job that they show as ended may have been retried.
        pushed = self._pushed(self._channel.earlier_pushes())
        rows = [*(row for row in pushed if row.job not in self._unasked), *rows]
        self._unasked = set()
        if self._absent:
            self._absent = False
            self._on_absence(None)
        return self._note([*rows, *(Progress(job, FORGOTTEN) for job in missing)])

    def _note(self, rows: Iterable[Progress]) -> list[Progress]:
        found = []
        for row in rows:
            found.append(row)
            if row.state in ENDED_STATES or row.state == FORGOTTEN:
                self.unended.discard(row.job)
            else:
                self.unended.add(row.job)
        return found
