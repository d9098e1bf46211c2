"""Decides when the `notify` line runs, and for which notice.

Rules:
- A notice is on disk before its line runs, and stays there until the line's end is. So if a server
  dies in between, the next one runs the line for it again.
- Lines run one after another, oldest notice first. Only a slow one is overtaken, by a few.
- A line that fails is not run again for that notice, since it may have done half of its work.

It knows notices only by their keys, so it outlasts a rebuilt state.
"""

import json
from typing import Any, NamedTuple

from pilot.model.units import iso_time
from pilot.server.state import State
from pilot.server.store.event_log import NotifyFailed, shown

MOST_AT_ONCE = 8

_SLOW = 2.0  # seconds, after which a line no longer holds up the next
_RETRY = 2.0
_STOP_PATIENCE = 10.0


class Notify(NamedTuple):
    """An effect: run the line with `text` as its input, and answer with a `LineEnd`."""

    key: str
    line: str
    event: dict[str, Any]

    @property
    def text(self) -> str:
        """The event as `pq events` prints it."""
        return json.dumps(self.event | {"time": iso_time(self.event["time"])}) + "\n"


class LineEnd(NamedTuple):
    failure: str | None = None  # as in "exited with 1"
    is_put_off: bool = False  # it could not start for now, or the server's end cut it short


class Notifier:
    def __init__(self) -> None:
        self._running: dict[str, float] = {}  # by key: since when
        self._ended: list[tuple[Notify, str | None]] = []  # until that is on disk
        self._next: Notify | None = None
        self._rests_until = 0.0
        self._stop_due: float | None = None

    def answered(self, effect: Notify, end: LineEnd, now: float) -> None:
        del self._running[effect.key]
        if end.is_put_off:
            self._rests_until = now + _RETRY
        else:
            self._ended.append((effect, end.failure))

    def delays_stop(self, state: State, now: float) -> bool:
        """For a server that is ready to stop: True for a while, if notices are left."""
        self._stop_due = self._stop_due or now + _STOP_PATIENCE
        return state.events.notices.waiting > len(self._ended) and now < self._stop_due

    def before_commit(self, state: State, now: float, may_start: bool) -> None:
        """Stores how lines have ended, and picks the next notice."""
        notices, self._next = state.events.notices, None
        for effect, failure in self._ended:
            notices.drop(effect.key)
            notices.note_run(effect.line, failure)
            if failure:
                about = effect.event
                state.events.add(now, NotifyFailed(about["event"], about.get("job"), failure))
        if not notices.waiting:
            return
        if notices.line is None:
            notices.drop_all()  # or a line that is set much later would get them
        elif may_start and self._has_room(now):
            for key, event in notices.oldest(len(self._running) + 1):
                if key not in self._running:
                    self._next = Notify(key, notices.line, shown(*event))
                    break

    def after_commit(self, now: float) -> list[Notify]:
        self._ended.clear()
        if self._next is None:
            return []
        self._running[self._next.key] = now
        return [self._next]

    def _has_room(self, now: float) -> bool:
        are_slow = all(now - since >= _SLOW for since in self._running.values())
        return are_slow and len(self._running) < MOST_AT_ONCE and now >= self._rests_until
