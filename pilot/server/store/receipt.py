"""How far the store had come at the last answer, kept outside it so that a loss shows.

SQLite takes a damaged write-ahead log for one that ends there, and says nothing.
"""

import contextlib
import os
import sqlite3
import zlib
from typing import NamedTuple
from urllib.parse import quote

from pilot.protocol.folder import Folder, draft_path
from pilot.protocol.wire import unpack
from pilot.server.store.format import Damaged

_BYTES = 96


class Receipt(NamedTuple):
    store: str = ""  # its id; empty before the first commit
    last_job: int = 0
    last_event: int = 0

    @classmethod
    def of(cls, database: sqlite3.Connection) -> "Receipt":
        rows = database.execute("SELECT key, body FROM meta WHERE key IN ('store_id', 'last_job')")
        meta = {key: unpack(body) for key, body in rows}
        (last_event,) = database.execute("SELECT max(last) FROM events").fetchone()
        return cls(meta.get("store_id", ""), meta.get("last_job", 0), last_event or 0)

    def lacks(self, given: "Receipt") -> str | None:
        """What of `given` a store that has come this far is without."""
        is_same = self.store in ("", given.store)
        first = self.last_job + 1 if is_same else 1
        if first <= given.last_job:
            jobs = f"job {first}" if first == given.last_job else f"jobs {first}-{given.last_job}"
            return jobs if is_same else f"{jobs} of the store that was here before"
        if is_same and self.last_event < given.last_event:
            return "the latest results and changes to jobs"
        return None


class ReceiptFile:
    """It is overwritten in place and never synced: one that lags only hides a loss."""

    def __init__(self, folder: Folder) -> None:
        self._path = folder.receipt
        self._descriptor: int | None = None
        self._written: Receipt | None = None

    def write(self, receipt: Receipt) -> None:
        """Only once the store has committed all of it."""
        if receipt == self._written:
            return
        text = " ".join(map(str, receipt)).encode()
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            line = b"%s %d" % (text, zlib.crc32(text))
            os.pwrite(self._descriptor, line.ljust(_BYTES - 1) + b"\n", 0)
            self._written = receipt
        except OSError:  # the next turn tries again
            self.close()

    def close(self) -> None:
        """Lets NFS send it on. The next write makes the file anew if it has been deleted."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        if not os.path.exists(self._path):
            self._written = None


def read_receipt(folder: Folder) -> Receipt:
    """An empty one if there is none, or it is damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError), open(folder.receipt, "rb") as file:
        text, _, checksum = file.read(_BYTES).rstrip().rpartition(b" ")
        store, last_job, last_event = text.decode().split(" ")
        if zlib.crc32(text) == int(checksum):
            return Receipt(store, int(last_job), int(last_event))
    return Receipt()


def check_log(path: str, given: Receipt) -> None:
    """Raises `Damaged` if the store has a write-ahead log, and less than the receipt says.

    Closing a store would fold its log in and delete it. So this reads it under other names.
    """
    if not os.path.exists(f"{path}-wal"):
        return
    alias = draft_path(os.path.dirname(path))
    with contextlib.ExitStack() as stack:
        for suffix in ("", "-wal"):
            os.link(path + suffix, alias + suffix)
            stack.callback(_unlink, alias + suffix)
        address = f"file:{quote(os.fsencode(alias))}?mode=ro&vfs=unix-none"
        database = stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        found = Receipt.of(database)
    if found.store in ("", given.store) and (missing := found.lacks(given)):
        raise Damaged(f"its write-ahead log breaks off before {missing}")


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
