"""Notices: copies of the events that have yet to reach the `notify` line.

A cursor in the event log would not do, since that log drops its oldest events. Each notice is a
row of `meta`, whose key holds its event's number.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pilot.protocol.wire import unpack
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

NO_LINE = (
    "Nobody will be notified, since the queue file has no `notify` under `server:`. "
    "Add one, and run `pq alloc load` before the job ends."
)

_PREFIX = "notice:"
_ALL = f"FROM meta WHERE key > '{_PREFIX}' AND key < '{_PREFIX}~'"
_FAILURES = "notify_failures"


class Failures(NamedTuple):
    """The latest runs of a line, which have all failed."""

    line: str
    runs: int
    reason: str  # of the last


class Notices:
    def __init__(self, writer: StoreWriter, reader: StoreReader) -> None:
        self.line: str | None = None  # without one, no notice is kept
        self.waiting: int = writer.query(f"SELECT count(*) {_ALL}").fetchone()[0]
        stored = reader.meta(_FAILURES, None)
        self._failures = Failures(*stored[: len(Failures._fields)]) if stored else None
        self._writer = writer

    @property
    def failures(self) -> Failures | None:
        return self._failures if self._failures and self._failures.line == self.line else None

    def add(self, number: int, event: tuple[Any, ...]) -> None:
        if self.line:
            self._writer.put_meta(f"{_PREFIX}{number:020}", event)
            self.waiting += 1

    def oldest(self, most: int) -> Iterable[tuple[str, tuple[Any, ...]]]:
        """Each with its key."""
        rows = self._writer.query(f"SELECT key, body {_ALL} ORDER BY key LIMIT ?", most)
        return [(key, unpack(body)) for key, body in rows]

    def drop(self, key: str) -> None:
        if self._writer.query("SELECT 1 FROM meta WHERE key = ?", key).fetchall():
            self._writer.change("DELETE FROM meta WHERE key = ?", [(key,)])
            self.waiting -= 1

    def drop_all(self) -> None:
        self._writer.change(f"DELETE {_ALL}", [()])
        self.waiting = 0

    def note_run(self, line: str, failure: str | None) -> None:
        if line == self.line and (failure or self._failures):
            before = self.failures.runs if self.failures else 0
            self._failures = Failures(line, before + 1, failure) if failure else None
            self._writer.put_meta(_FAILURES, self._failures)
