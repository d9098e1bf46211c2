"""Gives the room of forgotten jobs back, in transactions so small that they fit a full disk.

The log is set aside beforehand and does not grow, so each step may fill only a part of it.
"""

from collections.abc import Callable, Iterator

from pilot.server.store.writer import KEPT_EVENTS, StoreWriter

_UNITS_PER_PAGE = 12
_PAGES_PER_MOVE = 2  # the page and its parent

# Tables, with their keys and the sizes of their rows.
_OF_JOBS = (
    ("outcomes", "task", "length(body) + ifnull(length(value), 0)"),
    ("attempts", "task", "length(body)"),
    ("large_values", "task", "length(value)"),
    ("call_identities", "task", "4096"),  # each lies on another page
    ("entries", "first", "length(body)"),
)


def purge(
    writer: StoreWriter, units: int, on_drop: Callable[[str, list[int]], None]
) -> Iterator[None]:
    """Commit at each step. `on_drop` is told of templates and environments, by table and ids."""
    while _drop_rows_of_jobs(writer, units):
        yield
    unused = {
        "templates": "NOT EXISTS (SELECT 1 FROM jobs WHERE template = templates.id)",
        "environments": "NOT EXISTS (SELECT 1 FROM templates WHERE environment = environments.id)",
    }
    for table, condition in unused.items():
        for ids in _sweep(writer, table, "id", condition, units):
            on_drop(table, ids)
            yield
    old = f"last < (SELECT max(last) FROM events) - {KEPT_EVENTS}"
    if writer.query(f"SELECT 1 FROM events WHERE {old} LIMIT 1").fetchone():
        for _ in _sweep(writer, "events", "last", old, units):
            yield
    yield from _shrink(writer, max(units // (_UNITS_PER_PAGE * _PAGES_PER_MOVE), 1))
    writer.checkpoint_after_commit()
    yield


def _cost(size: int) -> int:
    """Of dropping a row. What overflows its page is freed without being written."""
    return 1 + min(size, 4096) * _UNITS_PER_PAGE // 4096 + size // 16384


def _drop_rows_of_jobs(writer: StoreWriter, units: int) -> bool:
    """False if no forgotten job was left."""
    jobs, left = f"SELECT job FROM forgotten ORDER BY job LIMIT {units}", units
    for table, key, size in _OF_JOBS:
        chosen = []
        rows = writer.query(f"SELECT job, {key}, {size} FROM {table} WHERE job IN ({jobs})")
        for job, number, length in rows:
            chosen.append((job, number))
            if (left := left - _cost(length)) <= 0:
                break
        rows.close()
        writer.change(f"DELETE FROM {table} WHERE job = ? AND {key} = ?", chosen)
        if left <= 0:
            return True
    done = writer.query(jobs).fetchall()
    writer.change("DELETE FROM forgotten WHERE job = ?", done)
    return bool(done)


def _sweep(
    writer: StoreWriter, table: str, key: str, condition: str, units: int
) -> Iterator[list[int]]:
    """Goes through a table once, and yields the keys that each step has dropped."""
    statement = f"SELECT {key}, length(body), {condition} FROM {table} WHERE {key} > ? ORDER BY 1"
    last, left = 0, 0
    while left <= 0:
        chosen, left = [], units
        rows = writer.query(statement, last)
        for last, length, is_due in rows:
            if is_due:
                chosen.append(last)
            # An index of digests has each row on another page.
            if (left := left - (_cost(length) + _UNITS_PER_PAGE if is_due else 1)) <= 0:
                break
        rows.close()
        writer.change(f"DELETE FROM {table} WHERE {key} = ?", [(each,) for each in chosen])
        yield chosen


def _shrink(writer: StoreWriter, pages: int) -> Iterator[None]:
    if not writer.query("PRAGMA auto_vacuum").fetchone()[0]:
        return
    # Counted once, since a busy server frees pages all the time.
    for _ in range(0, writer.query("PRAGMA freelist_count").fetchone()[0], pages):
        # One at a time: Python's sqlite3 would stop a longer run after its first page.
        writer.change("PRAGMA incremental_vacuum(1)", [()] * pages)
        yield
