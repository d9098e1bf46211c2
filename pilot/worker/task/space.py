"""Finds out whether a folder has run out of space or quota."""

import os
import tempfile
import time

from pilot.model.errors import NO_SPACE
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch

_FRESH_SECONDS = 1.0
_RECENT_SECONDS = 30.0
_PROBE_BYTES = 1 << 16
_REMEMBERED = 1024


class Space:
    def __init__(self) -> None:
        self._found: dict[tuple[str, bool], tuple[float, LaunchError | None]] = {}
        self._last_lack: tuple[float, LaunchError] | None = None

    def had_room_just_now(self, folder: str) -> bool:
        when, lack = self._found.get((folder, False), (0.0, None))
        return lack is None and time.monotonic() - when < _FRESH_SECONDS

    def recent_lack(self, folder: str) -> LaunchError | None:
        """Room may have been made between a task's failed write and its end."""
        when, lack = self._last_lack or (0.0, None)
        is_recent = time.monotonic() - when < _RECENT_SECONDS
        return lack if lack and lack.full_folder == folder and is_recent else None

    def lack(self, folder: str, writes: bool = False) -> LaunchError | None:
        """Within `Waits.work`. Only a check that `writes` a file can find a spent quota."""
        when, lack = self._found.get((folder, writes), (0.0, None))
        is_fresh = time.monotonic() - when < _FRESH_SECONDS
        if is_fresh and writes and not lack:  # a disk that has just filled fails many tasks at once
            touch(folder)
            is_fresh = not _seems_full(folder)
        if not is_fresh:
            touch(folder)
            lack = _try_writing(folder) if writes or _seems_full(folder) else None
            if len(self._found) >= _REMEMBERED:
                self._found.clear()
            self._found[folder, writes] = time.monotonic(), lack
            self._last_lack = (time.monotonic(), lack) if lack else self._last_lack
        return lack


def _seems_full(folder: str) -> bool:
    try:
        found = os.statvfs(folder)
    except OSError:
        return False
    has_no_bytes = found.f_blocks and found.f_bavail * found.f_frsize < _PROBE_BYTES
    return bool(has_no_bytes or (found.f_files and not found.f_favail))


def _try_writing(folder: str) -> LaunchError | None:
    try:
        with tempfile.TemporaryFile(prefix=".pq-", dir=folder) as file:
            file.write(os.urandom(_PROBE_BYTES))  # which no file system can compress
    except OSError as error:
        if error.errno in NO_SPACE:
            return LaunchError(f"write in {folder}", error, folder=folder)
    return None
