"""The store of a running server, with the files under it."""

import contextlib
import os
import sqlite3
from collections.abc import Callable

from pilot.protocol.folder import Folder
from pilot.server.store import files
from pilot.server.store import format as store_format
from pilot.server.store.receipt import Receipt
from pilot.server.store.writer import StoreWriter


class LiveStore(StoreWriter):
    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__(store_format.connect(path))
        self.path = path
        self._folder = folder
        self._inodes: list[int | None] = []

    def continue_after(self, given: Receipt) -> str | None:
        """Keeps ids from being given twice. Returns what the store has lost of the receipt."""
        found = Receipt.of(self._database)  # which also opens the log
        self._inodes = self._find_inodes()
        if found.last_job < given.last_job:
            self.put_meta("last_job", given.last_job)
            self.commit()
        return found.lacks(given)

    def is_in_place(self) -> bool:
        """False if its file or log was deleted or replaced: what it commits would then be lost."""
        return self._find_inodes() == self._inodes

    def move_to_new_file(self, may_publish: Callable[[], bool]) -> bool:
        """Saves all that is committed under the next number, and goes on there."""
        path = files.save_open(self._folder, self._database, self.path, may_publish)
        if path is None:
            return False
        old, self._database = self._database, store_format.connect(path)
        with contextlib.suppress(sqlite3.Error):
            old.close()
        if self._find_inodes()[0] == self._inodes[0]:  # a file that the user put there stays
            files.remove(self.path)
        self.path = path
        self.continue_after(Receipt())
        store_format.reserve_log(path)
        return True

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # what was committed is in the log either way
            super().close()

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
