"""What happened, for `pq events`. Each is kept as a bare tuple until somebody asks."""

from typing import Any

from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

_PAGE = 5000

# Stored events are read through this table, so a kind's new fields go last.
_FIELDS = {
    "server_started": ("host",),
    "job_submitted": ("job", "name", "tasks"),
    "job_ended": ("job", "state"),
    "job_retried": ("job",),
    "job_modified": ("job",),
    "job_forgotten": ("job",),
    "task_started": ("job", "task", "attempt", "worker"),
    "task_requeued": ("job", "task", "attempt", "reason"),
    "task_ended": ("job", "task", "state", "reason", "exit_code"),
    "worker_joined": ("worker", "host", "allocation"),
    "worker_set_aside": ("worker", "host", "reason"),
    "worker_gone": ("worker", "host", "state", "reason"),
    "allocation_changed": ("allocation", "state", "batch_id", "reason"),
    "queue_changed": ("queue", "state", "reason"),
}


class EventLog:
    def __init__(self, writer: StoreWriter, reader: StoreReader) -> None:
        self.last = reader.last_event()
        self._writer = writer
        self._reader = reader
        self._unsaved: list[tuple[Any, ...]] = []
        self.add = self._unsaved.append  # the time, the kind, and the kind's fields

    def save(self) -> None:
        for start in range(0, len(self._unsaved), _PAGE):
            batch = self._unsaved[start : start + _PAGE]
            self.last += len(batch)
            self._writer.put_events(self.last, batch)
        self._unsaved.clear()

    def after(self, cursor: int) -> tuple[list[dict[str, Any]], int]:
        events, cursor = self._reader.events(cursor, _PAGE)
        rows = [
            {"time": time, "event": kind, **dict(zip(_FIELDS[kind], fields, strict=False))}
            for time, kind, *fields in events
        ]
        return rows, cursor
