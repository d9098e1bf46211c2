"""The rows that still decode, sorted by what they are.

A row is known by its shape, which no format version has changed but for columns at the end. So
neither the first page nor the list of tables is needed.
"""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from pilot.model.job import ENDED_STATES, FINISHED, Template
from pilot.model.ranges import check_spans
from pilot.protocol.schema import read
from pilot.protocol.wire import pack, unpack
from pilot.server.salvage.cells import Row
from pilot.server.store import records

_Sorted = tuple[str, Any, Any, Any, float]  # kind, key, second key, value, rank


class Remains:
    """Of two rows with one key, which pages of different ages cause, the further one counts."""

    def __init__(self, scratch: sqlite3.Connection, rows: Iterable[Row]) -> None:
        self._scratch = scratch
        scratch.execute("CREATE TABLE found (kind, key, part, value, rank)")
        scratch.execute("BEGIN")
        scratch.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", _sort_all(rows))
        scratch.execute("CREATE INDEX keyed ON found (kind, key, part, rank DESC)")
        scratch.execute("COMMIT")

    def one(self, kind: str, key: object, part: int = 0) -> Any:
        statement = "SELECT value FROM found WHERE kind = ? AND key = ? AND part = ?"
        row = self._scratch.execute(f"{statement} ORDER BY rank DESC", (kind, key, part)).fetchone()
        return row and unpack(row[0])

    def each(self, kind: str) -> Iterator[tuple[Any, Any]]:
        """With its key, in their order."""
        return self._distinct("key", "kind = ?", kind)

    def parts(self, kind: str, key: int) -> Iterator[tuple[int, Any]]:
        return self._distinct("part", "kind = ? AND key = ?", kind, key)

    def _distinct(self, column: str, where: str, *values: object) -> Iterator[tuple[Any, Any]]:
        last = None
        statement = f"SELECT {column}, value FROM found WHERE {where} ORDER BY key, part, rank DESC"
        for key, value in self._scratch.execute(statement, values):
            if key != last:
                yield (last := key), unpack(value)


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=20).digest()


def _sort_all(rows: Iterable[Row]) -> Iterator[_Sorted]:
    for row in rows:
        try:
            found = _keyed(row.values) if row.id is None else _numbered(row.id, row.values)
            packed = found and (*found[:3], pack(found[3]), found[4])
        except Exception:  # bytes that make no sense fail in many ways
            continue
        if packed:
            yield packed


def _keyed(values: list[Any]) -> _Sorted | None:
    match values:
        case [int(job), int(task), str(state), bytes(body), bytes() | None as value, *more]:
            outcome, in_round = read(records.Outcome, unpack(body)), int(more[0]) if more else 0
            if outcome.state == state and state in ENDED_STATES:
                rank = float("inf") if state == FINISHED else in_round
                return "outcome", job, task, (outcome, value, in_round), rank
        case [int(job), int(task), int(attempt), bytes(body)]:
            outcome = read(records.Outcome, unpack(body))
            if outcome.attempt == attempt:
                return "attempt", job, f"{task}.{attempt}", (task, outcome), 0
        case [int(job), int(task), bytes(body)]:
            return "task", job, task, unpack(body), 0
        case [bytes(key), int(job), bytes(asked)]:
            return "key", key, 0, (read(str, unpack(key)), job, asked), job
        case [str(name), bytes(body)]:
            value = unpack(body)
            if isinstance(value, dict) and "last_number" in value:
                return "account", records.read_account(value).name, 0, value, value["last_number"]
            return "meta", name, 0, value, 0
    return None


def _numbered(number: int, values: list[Any]) -> _Sorted | None:
    match values:
        case [None, int(template), str() | None as state, bytes(body), *_]:
            record = read(records.JobRecord, unpack(body))
            if record.array:
                check_spans(record.array)
            tasks = (*record.after_tasks, *record.after_any_tasks)
            parents = (*record.after, *record.after_any, *record.after_each, *dict(tasks))
            if "\0" not in "".join(record.command) and all(0 < n < number for n in parents):
                return "job", number, 0, (template, state, record), state is not None
        case [None, "failed" | "canceled" | "unknown" as state]:
            return "never_finished", number, 0, state, 0
        case [None, bytes(body)]:
            with contextlib.suppress(Exception):
                progress = read(records.ProgressRecord, unpack(body))
                ended = progress.finished + progress.failed + progress.canceled
                return "progress", number, 0, progress, progress.round * 2.0**30 + ended
            with contextlib.suppress(Exception):
                return "ending_run", number, 0, read(records.EndingRun, unpack(body)), 0
            events = records.read_events(body)
            if 0 < len(events) <= number and read(tuple[tuple[float, str], ...], events):
                return "events", number, 0, events, 0
        case [None, bytes(sum_), bytes(body), int(environment)]:
            return "template", number, 0, (sum_, body, environment), 0
        case [None, bytes(uid), int(), bytes(body)]:
            worker = read(records.WorkerRecord, unpack(body))
            if worker.profile.uid == unpack(uid):
                return "worker", number, 0, worker, worker.state is not None
        case [None, bytes(sum_), bytes(body)] if sum_ == digest(body):
            with contextlib.suppress(Exception):  # before version 4, it held its environment
                read(Template, unpack(body))
                return "template", number, 0, (sum_, body, None), 0
            return "environment", number, 0, body, 0
        case [None, bytes(nonce), bytes(body)]:
            value = read(str, unpack(nonce)), read(tuple[int, ...], unpack(body))
            return "submission", number, 0, value, 0
        case [int(job), int(first), bytes(body)]:
            with contextlib.suppress(Exception):
                entries = unpack(body)
                if type(entries) is tuple and all(map(_is_entry, entries)):
                    return "entries", job, first, entries, len(entries)
            return "value", job, first, body, 0
        case [str(token), int(), int() | float(), bytes(body)]:
            allocation = records.read_allocation(unpack(body))
            if allocation.order.token == token:
                return "allocation", token, 0, unpack(body), not allocation.is_live
    return None


def _is_entry(value: object) -> bool:
    return type(value) is bytes or (type(value) is str and "\0" not in value)
