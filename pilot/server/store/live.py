"""The store of a running server, with the files under it and the room that they need.

A commit goes to the log, which is set aside beforehand, and can be used again only once its pages
are in the main file. So that file is kept long enough for all of them. A full disk then shows while
the reserve can still mend it.
"""

import contextlib
import os
import sqlite3
from collections.abc import Callable

from pilot.model.errors import NO_SPACE
from pilot.protocol.folder import Folder
from pilot.server.store import files
from pilot.server.store import format as store_format
from pilot.server.store.receipt import Receipt
from pilot.server.store.reserve import FOR_THE_STORE, TO_START, Reserve
from pilot.server.store.writer import StoreWriter

_AHEAD = 1 << 17  # bytes by which the main file is longer than its pages


class LiveStore(StoreWriter):
    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__(store_format.connect(path))
        self.is_short = False  # of room: it lives on its reserve
        self._folder = folder
        self._reserve = Reserve(folder)
        self._log_bytes = 0
        self._attach(path)

    def continue_after(self, given: Receipt) -> str | None:
        """Keeps ids from being given twice. Returns what the store has lost of the receipt."""
        found = Receipt.of(self._database)
        if found.last_job < given.last_job:
            self.put_meta("last_job", given.last_job)
            self.commit()
        return found.lacks(given)

    def set_room_aside(self) -> None:
        self.is_short = not self._reserve.fill()
        store_format.reserve_log(self.path)
        self._log_bytes = self._find_log_bytes()

    def commit(self) -> None:
        before = self.commits
        super().commit()
        with contextlib.suppress(OSError, sqlite3.Error):  # the commit stands
            if self.commits > before and not self._lengthen() and not self.is_short:
                self.use_reserve()

    def use_reserve(self) -> None:
        """Also after a failed write, which it rolls back: it empties the log for another try."""
        self.roll_back()
        self.is_short = True
        self._reserve.release(keep=TO_START)
        with contextlib.suppress(OSError, sqlite3.Error):
            if self._find_log_bytes() > self._log_bytes:  # a large write has taken all there was
                store_format.empty_log(self._database)
            else:
                self._database.execute("PRAGMA wal_checkpoint")
        store_format.reserve_log(self.path)
        with contextlib.suppress(OSError, sqlite3.Error):
            self._lengthen()

    def keep_reserve(self) -> None:
        """Makes it again, if it was used or deleted and there is room."""
        has_reserve = self._reserve.fill()
        if has_reserve and self.is_short:
            self.set_room_aside()
        elif not has_reserve and not self.is_short:
            self.use_reserve()

    def is_in_place(self) -> bool:
        """False if its file or log was deleted or replaced: what it commits would then be lost."""
        return self._find_inodes() == self._inodes

    def move_to_new_file(self, may_publish: Callable[[], bool]) -> bool:
        """Saves all that is committed under the next number, and goes on there."""
        path = files.save_open(self._folder, self._database, self.path, may_publish)
        if path is None:
            return False
        database = store_format.connect(path)
        is_ours = self._find_inodes()[0] == self._inodes[0]  # a file that the user put there stays
        self.close()
        if is_ours:
            files.remove(self.path)
        self._use(database)
        self._attach(path)
        self.set_room_aside()
        return True

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # what was committed is in the log either way
            super().close()
        with contextlib.suppress(OSError):
            self._file.close()

    def _attach(self, path: str) -> None:
        self.path = path
        (self._page_bytes,) = self._database.execute("PRAGMA page_size").fetchone()
        self._database.execute("PRAGMA page_count").fetchone()  # which opens the log
        # It stays open, since closing it would drop SQLite's locks.
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._inodes: list[int | None] = []
        self._inodes = self._find_inodes()

    def _lengthen(self) -> bool:
        """False for want of room. On the reserve it takes all it can, before another program does.

        Each checkpoint cuts the file back to its pages.
        """
        needed = self._database.execute("PRAGMA page_count").fetchone()[0] * self._page_bytes
        size = os.fstat(self._file.fileno()).st_size
        if size >= needed + self.is_short:
            return True
        ahead = FOR_THE_STORE - _AHEAD if self.is_short else _AHEAD
        while ahead >= _AHEAD:
            try:
                os.posix_fallocate(self._file.fileno(), size, needed + ahead - size)
                return True
            except OSError as error:
                if error.errno not in NO_SPACE:
                    return True  # which proves nothing; a write will tell
            ahead //= 2
        return False

    def _find_log_bytes(self) -> int:
        try:
            return os.stat(f"{self.path}-wal").st_size
        except OSError:
            return 0

    def _find_inodes(self) -> list[int | None]:
        inodes: list[int | None] = []
        for place, name in enumerate((self.path, f"{self.path}-wal")):
            try:
                inodes.append(os.stat(name).st_ino)
            except (FileNotFoundError, NotADirectoryError):
                inodes.append(None)
            except OSError:  # which proves nothing
                inodes.append(self._inodes[place] if self._inodes else None)
        return inodes
