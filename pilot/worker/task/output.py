"""A run's stdout and stderr, from their opening until readers can see all of them."""

from __future__ import annotations  # or each task would evaluate those of inner functions

import errno
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

from pilot.model.errors import NO_SPACE
from pilot.output.paths import STDERR
from pilot.output.sender import RemoteFile, Sender
from pilot.protocol.messages import Ended, Run
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import PATIENCE, STALL, Waits, unanswered
from pilot.worker.task.output_ends import End, Ends
from pilot.worker.task.output_writers import PackWriter, PlainWriter, RemotePack, Writer
from pilot.worker.task.space import Space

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
        *("_opened", "_place", "_run", "_targets", "_writers", "_wrote"),
        *("_ends", "_files", "error", "lack_of_space"),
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
        self._ends = Ends(targets, self.is_merged)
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
        self._ends.keep(stream, data)
        self._wrote = True
        try:
            if isinstance(target, PackWriter | RemotePack):
                target.write(self._run.task, self._run.attempt, stream, data)
            else:
                target.append(data)
        except OSError as error:  # of the relay's file on this node
            self.error = LaunchError("write the task's output", error)
        self._note_errors()

    def stderr_tail(self) -> str:
        """After `close`: its last lines as they are."""
        return self._ends.stderr_tail()

    def described(self, ended: Ended, has_failed: bool) -> Ended:
        """After `close`: the report, with where the output lies and how a failure's ended."""
        if has_failed:
            return self._ends.with_extents(self._ends.with_tails(ended))
        is_relayed = self._place and self._place.sender
        # Output that the report says nothing of began an empty file, or is packed.
        if self._ends.found or is_relayed or self._run.attempt > 1:
            return self._ends.with_extents(ended)
        return ended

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
            is_urgent = is_hurried or (has_failed and bool(self.lack_of_space))
            written = partial(self._measure, then, is_urgent) if self._ends.found else then
            self.when_written(written, is_urgent)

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
        if not has_failed and all(
            place.space.had_room_just_now(file.folder) and not file.is_appended_to for file in files
        ):
            then()
            return

        def inspected(found: tuple[list[End], LaunchError | None] | LaunchError) -> None:
            if isinstance(found, tuple):
                self._ends.found, self.lack_of_space = found
            then()

        self._work(partial(self._look, place, files, has_failed), inspected, is_hurried)

    def _measure(self, then: Callable[[], object], is_hurried: bool) -> None:
        """Reads the files' ends once more, if the worker was still writing when it inspected."""
        is_known = all(end.is_final for end in self._ends.found)
        if is_known or not all(file.is_idle for file in self._files):
            then()
            return

        def measured(found: list[End] | LaunchError) -> None:
            if not isinstance(found, LaunchError):
                self._ends.found = found
            then()

        self._work(self._ends.read, measured, is_hurried)

    def _work(self, work: Callable[[], Any], then: Callable[[Any], None], is_hurried: bool) -> None:
        assert self._place
        self._place.waits.work(self._run.id, work, then)
        if is_hurried:
            self._place.waits.hurry(self._run.id)

    def _look(
        self, place: Place, files: list[PlainWriter], has_failed: bool
    ) -> tuple[list[End], LaunchError | None]:
        needs_ends = has_failed or any(file.is_appended_to for file in files)
        ends = self._ends.read() if needs_ends else []
        tells = has_failed and _tells_of_no_space(ends[STDERR].tail)
        # A task need not say why it failed, and one that is out of quota cannot.
        has_pack = any(type(writer) is PackWriter for writer in self._writers)
        needs_cwd = tells or (has_failed and has_pack)
        folders = dict.fromkeys([*(file.folder for file in files), *([place.cwd] * needs_cwd)])
        lacks = chain(
            (place.space.lack(folder, writes=has_failed) for folder in folders),
            (place.space.recent_lack(folder) for folder in folders if tells),
        )
        return ends, next(filter(None, lacks), None)


def error_from_words(what: str, words: str, folder: str) -> LaunchError:
    """The server reports its errors in words."""
    code = _ERRORS_BY_TEXT.get(words)
    return LaunchError(what, OSError(code, words) if code else words, folder=folder)


def _tells_of_no_space(tail: str) -> bool:
    text = tail.lower()
    return any(sign in text for sign in _SIGNS_OF_NO_SPACE)
