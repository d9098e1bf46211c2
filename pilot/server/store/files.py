"""The store's files. The one with the highest number counts; a takeover moves on to the next."""

import contextlib
import os
import re
import shutil
import sqlite3
from collections.abc import Callable
from urllib.parse import quote

from pilot.protocol.folder import Folder, draft_path, sync_folder
from pilot.server.store import format as store_format
from pilot.server.store.receipt import Receipt, check_log

_SUFFIXES = ("", "-wal")
_SNAPSHOT_TRIES = 5


def current(folder: Folder) -> str | None:
    numbers = _numbers(folder, r"store-(\d+)\.db")
    return _path(folder, max(numbers)) if numbers else None


def latest_remains(folder: Folder) -> str | None:
    """Like `current`, but a log whose main file is gone will do, if anything was written to it."""
    numbers = _numbers(folder, r"store-(\d+)\.db(?:-wal)?")
    paths = (_path(folder, number) for number in sorted(numbers, reverse=True))
    return next((path for path in paths if os.path.exists(path) or _has_log(path)), None)


def to_start_on(folder: Folder) -> str | None:
    """Like `current`, but raises `Damaged` where that would hide a later log from salvage."""
    while (path := latest_remains(folder)) and not os.path.exists(path):
        if latest_remains(folder) == path:  # or a takeover has just moved on to the next
            raise store_format.Damaged("its file is gone, but its write-ahead log is still there")
    return path


def adopt(folder: Folder, draft: str) -> str:
    """Makes a finished draft the store that counts."""
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    return _publish(folder, draft, _next_number(folder))


def create(folder: Folder) -> str:
    draft = draft_path(folder.path)
    try:
        store_format.create(draft)
        return _publish(folder, draft, _next_number(folder))
    finally:
        remove(draft)


def move_to_copy(folder: Folder, path: str, given: Receipt) -> str:
    """Copies the store to the next number, where a replaced server that wakes up cannot write.

    Raises `FileExistsError` if another process has made a newer store meanwhile.
    """
    number, draft = _next_number(folder), draft_path(folder.path)
    try:
        if current(folder) != path:
            raise FileExistsError(path)
        while not _copy_at_rest(path, draft):
            remove(draft)
        check_log(draft, given)
        with contextlib.closing(store_format.connect(draft, known_as=path)) as database:
            (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict)
            store_format.empty_log(database)  # closing would not say if there is no room for that
        copy = _publish(folder, draft, number)
    finally:
        remove(draft)
    remove(path)
    return copy


def save_open(
    folder: Folder, database: sqlite3.Connection, path: str, may_publish: Callable[[], bool]
) -> str | None:
    """Writes an open database as the store that follows `path`, whose file may be gone."""
    draft = draft_path(folder.path)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with contextlib.closing(open_draft(draft)) as copy:
                database.backup(copy)
            os.fsync(file.fileno())
        number = max(_next_number(folder), int(re.findall(r"\d+", path)[-1]) + 1)
        return _publish(folder, draft, number) if may_publish() else None
    finally:
        remove(draft)


def snapshot(path: str, copy: str) -> bool:
    """Copies a store that a server is writing to. False if every try met a checkpoint.

    Commits only add to the log, so a copy is sound if the main file and the log's header, which
    changes when the log starts over, are the same afterwards.
    """
    for _ in range(_SNAPSHOT_TRIES):
        before = _stamps(path)[:1], _log_header(path)
        _copy(path, copy, sync=False)
        if before == (_stamps(path)[:1], _log_header(path)):
            return True
        remove(copy)
    return False


def open_draft(path: str) -> sqlite3.Connection:
    """A database that nobody else knows of, and that is thrown away if anything fails."""
    address = f"file:{quote(os.fsencode(path))}?vfs=unix-none"
    database = sqlite3.connect(address, isolation_level=None, uri=True)
    for setting in ("locking_mode = EXCLUSIVE", "journal_mode = OFF", "synchronous = OFF"):
        database.execute(f"PRAGMA {setting}")
    return database


def _has_log(path: str) -> bool:
    """A log that was only set aside is all zeros."""
    with contextlib.suppress(FileNotFoundError), open(f"{path}-wal", "rb") as file:
        return any(any(block) for block in iter(lambda: file.read(1 << 16), b""))
    return False


def _log_header(path: str) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(f"{path}-wal", "rb") as file:
        return file.read(32)
    return b""


def _copy_at_rest(path: str, draft: str) -> bool:
    """False if the files changed meanwhile. The old server stops after one more commit."""
    before = _stamps(path)
    _copy(path, draft, sync=True)
    return before == _stamps(path)


def _copy(path: str, draft: str, sync: bool) -> None:
    for suffix in _SUFFIXES:
        with (
            contextlib.suppress(FileNotFoundError),
            open(path + suffix, "rb") as source,
            open(os.open(draft + suffix, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target,
        ):
            shutil.copyfileobj(source, target)
            if sync:
                target.flush()
                os.fsync(target.fileno())


def _stamps(path: str) -> list[tuple[int, int]]:
    stamps = []
    for suffix in _SUFFIXES:
        # Opening makes NFS ask its server, where a bare stat may be answered from a cache.
        with contextlib.suppress(FileNotFoundError), open(path + suffix, "rb") as file:
            found = os.fstat(file.fileno())
            stamps.append((found.st_size, found.st_mtime_ns))
    return stamps


def _publish(folder: Folder, draft: str, number: int) -> str:
    """Gives a finished draft its name in one step, so that an empty store always means damage."""
    path = _path(folder, number)
    os.link(draft, path)
    sync_folder(folder.path)
    return path


def _next_number(folder: Folder) -> int:
    """A number above that of any leftover log, which SQLite would replay into a new store."""
    return max(_numbers(folder, r"store-(\d+)\.db.*"), default=0) + 1


def _numbers(folder: Folder, pattern: str) -> list[int]:
    matches = (re.fullmatch(pattern, name, re.ASCII) for name in os.listdir(folder.path))
    return [int(match[1]) for match in matches if match]


def _path(folder: Folder, number: int) -> str:
    return f"{folder.path}/store-{number}.db"


def remove(path: str) -> None:
    for suffix in _SUFFIXES:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)
