"""A run's stdout and stderr, from their opening until readers can see all of them."""

from __future__ import annotations  # or each task would evaluate those of inner functions

import contextlib
import errno
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

from pilot.model.errors import NO_SPACE
from pilot.output.paths import STDERR
from pilot.output.sender import RemoteFile, Sender
from pilot.protocol.messages import Run
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import PATIENCE, STALL, Waits, touch, unanswered
from pilot.worker.task.output_writers import PackWriter, PlainWriter, RemotePack, Writer
from pilot.worker.task.space import Space

_TAIL_BYTES = 2048
_ERRORS_BY_TEXT = {os.strerror(code): code for code in (*NO_SPACE, errno.EMFILE, errno.ENFILE)}
_SIGNS_OF_NO_SPACE = ("no space left", "quota exceeded")


class Appender(Protocol):
    def append(self, data: bytes) -> None: ...


Target = PackWriter | RemotePack | PlainWriter | Appender | None


class Place(NamedTuple):
    """Where a run's output is written, and what it takes to wait for that."""

    waits: Waits
    space: Space
    cwd: str
    sender: Sender | None  # if the server writes it
    may_run_again: bool


class Output:
    """A run's two streams. Without a `place`, its targets take all at once."""

    __slots__ = (
        *("_opened", "_place", "_run", "_tail", "_targets", "_writers", "_wrote"),
        *("_files", "error", "lack_of_space"),
    )

    def __init__(self, run: Run, targets: Sequence[Target], place: Place | None = None) -> None:
        self._run, self._targets, self._place = run, targets, place
        self._writers: list[Writer] = []
        self._files: list[PlainWriter] = []
        for target in targets[:1] if targets[0] is targets[1] else targets:
            if isinstance(target, Writer):
                self._writers.append(target)
                if type(target) is PlainWriter:
                    self._files.append(target)
        self._opened = time.monotonic()
        self._tail = b""
        self._wrote = False
        self.error: LaunchError | None = None  # why some of it was lost
        self.lack_of_space: LaunchError | None = None  # as found by `close`

    @property
    def is_merged(self) -> bool:
        first, second = self._targets
        return first is second and not isinstance(first, PackWriter | RemotePack)

    @property
    def is_full(self) -> bool:
        """True if nothing more should be written before `when_written`."""
        return any(writer.is_full for writer in self._writers)

    def descriptor(self, stream: int, null: int) -> int | None:
        """A descriptor for the command to write to, or None if the stream goes through `write`."""
        target = self._targets[stream]
        if target is None:
            return null
        return target.descriptor if type(target) is PlainWriter else None

    def hand_over(self) -> None:
        """The command has its descriptors, or will not need them."""
        for file in self._files:
            file.hand_over()

    def discard(self) -> None:
        """Nothing more will be written."""
        self.hand_over()
        for file in self._files:
            file.finish()

    def write(self, stream: int, data: bytes) -> None:
        target = self._targets[stream]
        if target is None or self.error:
            return
        if stream == STDERR or self.is_merged:
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._wrote = True
        try:
            if isinstance(target, PackWriter | RemotePack):
                target.write(self._run.task, self._run.attempt, stream, data)
            else:
                target.append(data)
        except OSError as error:  # of the relay's file on this node
            self.error = LaunchError("write the task's output", error)
        self._note_errors()

    def stderr_tail(self) -> str | None:
        """After `close`."""
        return self._tail.decode(errors="replace") or None

    def when_written(self, then: Callable[[], object], is_hurried: bool = False) -> None:
        """Runs `then` once readers can see what has been written, or once there is an `error`.

        It waits for as long as running the task again would take.
        """
        if not (self._place and self._wrote):
            then()
            return
        waits, sender, left = self._place.waits, self._place.sender, len(self._writers) or 1

        def ended(error: LaunchError | None) -> None:
            self.error = self.error or error
            self._note_errors()
            then()

        def one_is_written() -> None:
            nonlocal left
            if not (left := left - 1):
                waits.finish(wait)

        patience = max(PATIENCE, time.monotonic() - self._opened)
        patience = patience if self._place.may_run_again else math.inf
        wait = waits.begin(self._run.id, ended, patience=STALL if is_hurried else patience)
        wait.explain = self._hindrance
        if sender:
            sender.when_delivered(one_is_written, wait.restart)
        for writer in self._writers:
            writer.when_written(one_is_written)

    def close(
        self, then: Callable[[], object], has_failed: bool = False, is_hurried: bool = False
    ) -> None:
        """Runs `then` once readers can see all of the output, possibly at once."""
        if not (self._wrote or self._files or has_failed):
            then()
            return
        self.discard()

        def inspected() -> None:
            # A run that failed for lack of space will run again, so its output need not wait.
            self.when_written(then, is_hurried or (has_failed and bool(self.lack_of_space)))

        self._inspect(inspected, has_failed, is_hurried)

    def _hindrance(self) -> LaunchError:
        if busy := [writer for writer in self._writers if not writer.is_idle]:
            return busy[0].hindrance()
        assert self._place
        return unanswered(f"{self._place.cwd} through the server")

    def _note_errors(self) -> None:
        for target in self._targets:
            if isinstance(target, Writer):
                self.error = self.error or target.error
            elif isinstance(target, RemotePack | RemoteFile) and target.error and not self.error:
                what = f"write the task's output to {target.path}"
                self.error = error_from_words(what, target.error, os.path.dirname(target.path))

    def _inspect(self, then: Callable[[], object], has_failed: bool, is_hurried: bool) -> None:
        """Only the command sees its own writes fail, so this looks for their cause."""
        place = self._place
        if place is None or place.sender:
            then()
            return
        files = [file for file in self._files if file.is_regular]
        if not has_failed and all(place.space.had_room_just_now(file.folder) for file in files):
            then()
            return

        def inspected(found: tuple[bytes, LaunchError | None] | LaunchError) -> None:
            if isinstance(found, tuple):
                self._tail, self.lack_of_space = found
            then()

        place.waits.work(self._run.id, partial(self._look, place, files, has_failed), inspected)
        if is_hurried:
            place.waits.hurry(self._run.id)

    def _look(
        self, place: Place, files: list[PlainWriter], has_failed: bool
    ) -> tuple[bytes, LaunchError | None]:
        tail, errors = self._tail, self._targets[STDERR]
        if has_failed and type(errors) is PlainWriter:
            unwritten = b"" if errors.is_idle else tail
            tail = _tail_of(errors)
            tail = tail if tail.endswith(unwritten) else (tail + unwritten)[-_TAIL_BYTES:]
        tells = has_failed and _tells_of_no_space(tail)
        # A task need not say why it failed, and one that is out of quota cannot.
        has_pack = any(type(writer) is PackWriter for writer in self._writers)
        needs_cwd = tells or (has_failed and has_pack)
        folders = dict.fromkeys([*(file.folder for file in files), *([place.cwd] * needs_cwd)])
        lacks = chain(
            (place.space.lack(folder, writes=has_failed) for folder in folders),
            (place.space.recent_lack(folder) for folder in folders if tells),
        )
        return tail, next(filter(None, lacks), None)


def error_from_words(what: str, words: str, folder: str) -> LaunchError:
    """The server reports its errors in words."""
    code = _ERRORS_BY_TEXT.get(words)
    return LaunchError(what, OSError(code, words) if code else words, folder=folder)


def _tells_of_no_space(tail: bytes) -> bool:
    text = tail.decode(errors="replace").lower()
    return any(sign in text for sign in _SIGNS_OF_NO_SPACE)


def _tail_of(file: PlainWriter) -> bytes:
    if file.is_own and file.is_regular:
        touch(file.path)
        with (
            contextlib.suppress(OSError),
            open(os.open(file.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as opened,
        ):
            opened.seek(max(os.fstat(opened.fileno()).st_size - _TAIL_BYTES, file.start))
            return opened.read(_TAIL_BYTES)
    return b""
