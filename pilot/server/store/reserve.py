"""A file that holds room for the day on which the disk or the quota is full."""

import contextlib
import os

from pilot.protocol.folder import Folder

TO_START = 1 << 17  # bytes for the next server's claim, address and first commits
FOR_THE_STORE = 13 * TO_START


class Reserve:
    def __init__(self, folder: Folder) -> None:
        self._path = folder.reserve

    @property
    def size(self) -> int:
        try:
            return os.stat(self._path).st_size
        except OSError:
            return 0

    def fill(self) -> bool:
        """False if there is no room for all of it. Then it keeps only what a start needs."""
        if self.size >= TO_START + FOR_THE_STORE:
            return True
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "ab") as file:
                while file.tell() < TO_START + FOR_THE_STORE:
                    file.write(os.urandom(TO_START))  # which no file system can compress
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self.release(keep=TO_START)
            return False
        return True

    def release_to_start(self) -> None:
        """Cheaper than finding out whether a start needs it. `fill` follows the start."""
        self.release(keep=max(self.size - TO_START, 0))

    def release(self, keep: int) -> None:
        with contextlib.suppress(OSError):
            if self.size > keep:
                os.truncate(self._path, keep)
