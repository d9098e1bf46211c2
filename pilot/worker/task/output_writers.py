"""Writes what tasks print to files on this host: in order, in batches, and outside the loop.

A write that fails for lack of space is tried again until it succeeds, so nothing is lost.
"""

from __future__ import annotations  # or each task would evaluate those of inner functions

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

from pilot.model.errors import NO_SPACE
from pilot.output import packed, relay
from pilot.output.plain import Mode, open_plain, reopen_plain
from pilot.output.sender import RemoteFile, Sender
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import NO_RESOURCES, LaunchError
from pilot.worker.io.waits import touch, unanswered

_RETRY_INTERVAL = 1.0
_STUCK = 1.0
_LANDMARK_BYTES = 256
_PACK_ENDINGS = (packed.DATA, packed.INDEX)  # a record must not be seen before its data
_MOST_UNWRITTEN = 4 << 20
_PASSING = (*NO_SPACE, *NO_RESOURCES, errno.EBADF)  # the last follows `_File.let_go`


class _File:
    """One file and what is still to be written to it. Only `let_go` runs beside other methods."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor: int | None = None
        self.unwritten = memoryview(b"")
        self.is_flushed = True
        self.was_let_go = False
        self._lock = threading.Lock()

    def write(self) -> None:
        assert self.descriptor is not None
        while self.unwritten:
            self.is_flushed = False
            size = os.write(self.descriptor, self.unwritten)
            self.unwritten = self.unwritten[size:]

    def flush(self) -> None:
        """Makes the writes visible to other hosts, which on NFS takes a close."""
        if self.descriptor is not None and not self.is_flushed:
            os.close(os.dup(self.descriptor))
            self.is_flushed = True

    def close(self) -> None:
        with self._lock:
            descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def let_go(self) -> None:
        """Takes the file from under its descriptor, on which the next write then fails.

        Each new process inherits all descriptors and closes them, which hangs with the file system.
        """
        with self._lock, open(os.devnull, "rb") as unwritable:
            if self.descriptor is not None:
                self.was_let_go = True
                os.dup2(unwritable.fileno(), self.descriptor, inheritable=False)


class Writers:
    """The writers that are busy or have a file open."""

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self.active: dict[Writer, None] = {}

    @property
    def are_idle(self) -> bool:
        return not self.active

    def close_files(self) -> None:
        """Call this now and then, so that other hosts on NFS see the files grow."""
        for writer in self.active:
            writer.close()

    def tick(self, now: float) -> None:
        for writer in self.active:
            writer.let_go_if_stuck(now)


class Writer:
    """`shown` is the path that users are told, and `folder` where space may be lacking."""

    def __init__(self, writers: Writers, paths: list[str], shown: str, folder: str) -> None:
        self.error: LaunchError | None = None  # some output is lost for good
        self.shortage: LaunchError | None = None  # why the present batch has to wait
        self.shown, self.folder, self.is_regular = shown, folder, True
        self._loop, self._active = writers.loop, writers.active
        self._files = [_File(path) for path in paths]
        self._gathered: list[list[bytes]] = [[] for _ in paths]  # the next batch, by file
        self._size = 0
        self._waiters: list[Callable[[], object]] = []  # for the next batch
        self._wants_close = self._is_busy = False
        self._busy_since: float | None = None

    @property
    def is_full(self) -> bool:
        return self._size > _MOST_UNWRITTEN

    @property
    def is_idle(self) -> bool:
        return not self._is_busy

    def hindrance(self) -> LaunchError:
        return self.shortage or unanswered(self.shown)

    def when_written(self, then: Callable[[], object]) -> None:
        """Runs `then` once readers can see all that has been added, or once it is lost."""
        self._waiters.append(then)
        self._plan()

    def close(self) -> None:
        """Closes the files after the next batch. They open again for a later one."""
        self._wants_close = True
        self._plan()

    def let_go_if_stuck(self, now: float) -> None:
        if self._busy_since is not None and now - self._busy_since > _STUCK:
            self._busy_since = None
            for file in self._files:
                self._loop.in_thread(file.let_go, lambda _: None, is_long=True)

    def _add(self, file: int, data: bytes) -> None:
        self._gathered[file].append(data)
        self._size += len(data)
        self._plan()

    def _reopen(self, file: _File) -> int | None:
        """None if the data is to be dropped."""
        raise NotImplementedError

    def _fell_idle(self) -> None:
        """All is written, and no file is open."""

    def _plan(self) -> None:
        if not self._is_busy:
            self._is_busy, self._active[self] = True, None
            self._loop.soon(self._take_batch)  # a short task's output and its end come together

    def _take_batch(self) -> None:
        for file, gathered in zip(self._files, self._gathered, strict=True):
            file.unwritten = memoryview(b"" if self.error else b"".join(gathered))
            gathered.clear()
        waiters, closes = self._waiters, self._wants_close
        self._waiters, self._wants_close, self._size = [], False, 0
        self._try(waiters, closes)

    def _try(self, waiters: list[Callable[[], object]], closes: bool) -> None:
        def done(result: Exception | None) -> None:
            self._busy_since = None
            self._tried(result, waiters, closes)

        self._busy_since = time.monotonic()
        self._loop.in_thread(lambda: self._write(bool(waiters), closes), done)

    def _write(self, flushes: bool, closes: bool) -> OSError | None:
        """Raises `_Unfinished` if it can go on later. Returns the error that has lost output."""
        try:
            for file in self._files:
                if file.unwritten and file.descriptor is None:
                    file.descriptor = self._reopen(file)
                if file.descriptor is None:
                    file.unwritten = memoryview(b"")
                else:
                    file.write()
        except OSError as error:
            if error.errno not in _PASSING:
                return error
            if error.errno == errno.EBADF:
                file.close()
            raise _Unfinished(error) from None
        try:
            for file in self._files:
                if closes:
                    file.close()
                elif flushes:
                    file.flush()
                if file.was_let_go and self.is_regular and (closes or flushes):
                    self._confirm(file)
        except OSError as error:  # a network file system reports late, and has dropped the data
            return None if error.errno in NO_RESOURCES else error
        return None

    def _confirm(self, file: _File) -> None:
        """Raises the late error that a close would have reported, had the file not been let go."""
        file.close()
        file.was_let_go = False
        if (descriptor := self._reopen(file)) is not None:
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _tried(self, result: object, waiters: list[Callable[[], object]], closes: bool) -> None:
        if isinstance(result, _Unfinished):
            if result.error.errno != errno.EBADF:
                self.shortage = self._failure(result.error)
            pause = _RETRY_INTERVAL if self.shortage else 0
            self._loop.after(pause, lambda: self._try(waiters, closes))
            return
        if isinstance(result, OSError):
            self._wants_close |= not self.error
            self.error = self.error or self._failure(result)
        elif isinstance(result, Exception):
            raise result
        self.shortage, self._is_busy = None, False
        if self._size or self._waiters or self._wants_close:
            self._plan()
        elif all(file.descriptor is None for file in self._files):
            del self._active[self]
            self._fell_idle()
        for then in waiters:
            then()

    def _failure(self, error: OSError) -> LaunchError:
        return LaunchError(f"write the task's output to {self.shown}", error, folder=self.folder)


class _Unfinished(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


class PackWriter(Writer):
    """The data and index files in which this worker packs the output of one array."""

    def __init__(self, writers: Writers, stem: str) -> None:
        folder = os.path.dirname(stem)
        super().__init__(writers, [stem + end for end in _PACK_ENDINGS], folder, folder)
        self.is_made = False
        self._making = threading.Lock()
        self._packer = packed.Packer(lambda data: self._add(1, data), lambda d: self._add(0, d))

    def make(self) -> None:
        """Makes the files, outside the loop and before any `write`. May raise `OSError`."""
        with self._making:
            if not self.is_made:
                for file, start in zip(self._files, (b"", packed.HEADER), strict=True):
                    with open(open_plain(file.path, Mode.FRESH), "wb") as made:
                        made.write(start)
                self.is_made = True

    def write(self, task: int, attempt: int, stream: int, data: bytes) -> None:
        self._packer.write(task, attempt, stream, data)

    def _reopen(self, file: _File) -> int:
        return os.open(file.path, os.O_WRONLY | os.O_APPEND)


class RemotePack:
    """Like `PackWriter`, but the server writes the files."""

    def __init__(self, sender: Sender, stem: str, umask: int) -> None:
        self.path = os.path.dirname(stem)
        data, index = self._files = [RemoteFile(sender, stem + end) for end in _PACK_ENDINGS]
        for file in self._files:
            opening = relay.FileOperation(relay.OPEN, file.path, int(Mode.APPEND), umask=umask)
            sender.ask(opening, lambda _: None)  # a write would report the same fault
        self._has_header = False
        self._packer = packed.Packer(index.append, data.append)

    @property
    def error(self) -> str | None:
        return self._files[0].error or self._files[1].error

    def write(self, task: int, attempt: int, stream: int, data: bytes) -> None:
        try:
            if not self._has_header:
                self._has_header = True
                self._files[1].append(packed.HEADER)
            if not self.error:
                self._packer.write(task, attempt, stream, data)
        except OSError as error:  # the files may end in a torn write, so new ones must follow
            self._files[0].error = error.strerror
            raise


class PlainWriter(Writer):
    """A run's own file. The command writes to it directly, and this adds what comes otherwise."""

    def __init__(
        self, writers: Writers, path: str, mode: Mode, is_own: bool, descriptor: int
    ) -> None:
        super().__init__(writers, [path], path, os.path.dirname(path))
        found = os.fstat(descriptor)
        self.path, self.is_own, self.is_regular = path, is_own, stat.S_ISREG(found.st_mode)
        self.start = 0 if mode == Mode.FRESH else found.st_size
        self.is_appended_to = is_own and self.is_regular and mode != Mode.FRESH
        self.descriptor: int | None = descriptor  # for the command
        self._found = found
        self._before = self._bytes_before_start() if self.is_appended_to and self.start else b""
        self._handle: int | None = None
        self._is_done = False

    def follow(self) -> None:
        """Outside the loop: makes later writes reach this file even if the task renames it."""
        with contextlib.suppress(OSError):  # closing such a descriptor never blocks
            self._handle = os.open(f"/proc/self/fd/{self.descriptor}", os.O_PATH)

    def read_end(self, most: int) -> tuple[bytes, int | None]:
        """Outside the loop: the last bytes that the run wrote, and the file's size, if known."""
        if not (self.is_own and self.is_regular):
            return b"", None
        touch(self.path)
        with contextlib.suppress(OSError), _opened_to_read(self.path) as file:
            found = os.fstat(file.fileno())
            if os.path.samestat(found, self._found):  # or a later attempt has replaced it
                self.start = 0 if self.start and self._was_emptied(found) else self.start
                offset = max(found.st_size - most, self.start)
                return os.pread(file.fileno(), most, offset), found.st_size
        return b"", None

    def finish(self) -> None:
        """Nothing more will be added."""
        self._is_done = True
        if self.is_idle:
            self._fell_idle()

    def append(self, data: bytes) -> None:
        self._add(0, data)

    def hand_over(self) -> None:
        """Closes the command's descriptor: see `_File.let_go` for why none is kept open."""
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            self._loop.in_thread(lambda: os.close(descriptor), lambda _: None)

    def _was_emptied(self, now: os.stat_result) -> bool:
        """A task does that with `echo >/dev/stderr`."""
        if now.st_size == self.start:
            return now.st_mtime_ns != self._found.st_mtime_ns
        return now.st_size < self.start or self._bytes_before_start() != self._before

    def _bytes_before_start(self) -> bytes:
        size = min(self.start, _LANDMARK_BYTES)
        with contextlib.suppress(OSError), _opened_to_read(self.path) as file:
            return os.pread(file.fileno(), size, self.start - size)
        return b""

    def _plan(self) -> None:
        self._wants_close = self._wants_close or bool(self._size)
        super()._plan()

    def _fell_idle(self) -> None:
        if self._is_done and self._handle is not None:
            os.close(self._handle)
            self._handle = None

    def _reopen(self, file: _File) -> int | None:
        path = self.path if self._handle is None else f"/proc/self/fd/{self._handle}"
        with contextlib.suppress(FileNotFoundError):
            return reopen_plain(path, self._found)
        return None


def _opened_to_read(path: str) -> BinaryIO:
    return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", 0)
