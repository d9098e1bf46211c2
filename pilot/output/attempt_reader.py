"""Reads a job's output attempt by attempt: only one of them, or all, each with its number."""

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from pilot.model.errors import Refused
from pilot.model.job import ENDED_STATES, FAILED, RUNNING
from pilot.model.placeholders import common_folder
from pilot.model.units import counted
from pilot.output import paths
from pilot.output.attempts import NOBODY, UNKNOWN, Extent, Section, is_overwritten, sections
from pilot.output.packed import Chunk
from pilot.output.reader import TIME_TO_OPEN, Piece, Reader, passes
from pilot.protocol.rpc import Api
from pilot.protocol.views import OutputView, TaskView


class Origin(NamedTuple):
    """Who wrote some output. It names several attempts if they cannot be told apart."""

    task: int | None  # None in a file that the tasks share
    first: int  # `NOBODY` if some of it may be from outside the job
    last: int


Marked = tuple[Origin | None, bytes]  # the origin is None for a task that ran only once


def read_attempts(
    server: Api,
    view: OutputView,
    task: int | None = None,
    *,
    stderr: bool = False,
    follow: bool = False,
    attempt: int | None = None,
) -> Iterator[Marked]:
    """As `read_output`. With `attempt`, it gives only that of each task, or refuses."""
    if attempt is not None and (type(attempt) is not int or attempt < 1):
        raise Refused(f"There is no attempt {attempt!r}: attempts count from 1.")
    reader = AttemptReader(server, view, task, stderr, attempt)
    if not follow:
        reader.check_attempt()
    yield from passes(reader.marked, reader.has_ended if follow else None)
    if follow:
        reader.check_attempt()


def is_shared(view: OutputView, stderr: bool) -> bool:
    """Whether several of the job's tasks write this stream to one file."""
    pattern = view["stderr"] if stderr else view["stdout"]
    own_folders = bool(view.get("placeholders")) and common_folder(view["cwd"]) != view["cwd"]
    return pattern is not None and paths.is_shared(pattern, view["array"], own_folders)


class AttemptReader(Reader):
    def __init__(
        self, server: Api, view: OutputView, task: int | None, stderr: bool, attempt: int | None
    ) -> None:
        super().__init__(server, view, task, stderr=stderr)
        self._attempt = attempt
        self._stream = paths.STDERR if stderr else paths.STDOUT
        self._is_shared = is_shared(view, stderr) and not self.discarded
        self._has_file_each = "{attempt}" in self._pattern
        self._has_history = "open_mode" in view  # an older server keeps none
        self._rerun: set[int] = set()  # tasks with packed output and several attempts
        self._checksums: dict[int, int | None] = {}  # by attempt, of the task last asked about
        if attempt and self._is_shared and (task is not None or not self._has_file_each):
            raise Refused(
                f"The tasks of job {view['job']} all write to {self._pattern}, so nobody can tell "
                "which lines are whose. Leave out --attempt. To keep them apart in a later job, "
                "put {task} in the path."
            )
        if self._packed and not attempt and (task is not None or view.get("has_reruns")):
            self._rerun = {each["task"] for each in self._tasks() if each["attempt"] > 1}

    def check_attempt(self) -> None:
        most = 0
        for task in self._tasks() if self._attempt else ():
            if (most := max(most, task["attempt"])) >= (self._attempt or 0):
                return
        if self._attempt:
            job = self._view["job"]
            who = f"The tasks of job {job} have had at most"
            if self._task is not None:
                who = f"{self._named(self._task).capitalize()} has had"
            raise Refused(f"There is no attempt {self._attempt}. {who} {counted(most, 'attempt')}.")

    def has_ended(self) -> bool:
        if self._attempt and self._task is not None:
            return all(_is_past(task, self._attempt) for task in self._tasks())
        return super().has_ended()

    def marked(self) -> Iterator[Marked]:
        for piece in self.pieces():
            if isinstance(piece, Piece):
                yield from self._divided(piece)
                continue
            chunk, data = piece
            if chunk.attempt > 1:
                self._rerun.add(chunk.task)
            is_rerun = chunk.task in self._rerun
            yield Origin(chunk.task, chunk.attempt, chunk.attempt) if is_rerun else None, data

    def _chunks(self) -> Iterator[tuple[Chunk, bytes]]:
        assert self._packed
        return self._packed.chunks(self._attempt)

    def _divided(self, piece: Piece) -> Iterator[Marked]:
        task, number = piece.task, piece.task["task"]
        if self._is_shared:
            is_marked = self._has_file_each and (piece.attempt > 1 or self._view.get("has_reruns"))
            yield Origin(None, piece.attempt, piece.attempt) if is_marked else None, piece.data
            return
        is_only = task["attempt"] == 1 and task["state"] in ENDED_STATES
        if is_only and not (self._attempt and self._view.get("open_mode")):
            yield None, piece.data
            return
        # The server is asked after the file was read, so that it knows of all who wrote this.
        files = self._files(task)
        is_rerun = any(each > 1 for extents in files.values() for each, _ in extents)
        for start, end, first, last in self._sections(files, piece.path) or [
            Section(0, None, NOBODY, NOBODY)
        ]:
            stop = None if end is None else max(end - piece.offset, 0)
            if not (data := piece.data[max(start - piece.offset, 0) : stop]):
                continue
            if self._attempt is None:
                yield Origin(number, first, last) if is_rerun else None, data
            elif first == last == self._attempt:
                yield None, data
            elif first <= self._attempt <= last:
                raise self._mixed(task, piece.path, first, last)

    def _paths(self, task: TaskView) -> list[tuple[int, str]]:
        attempt = self._attempt
        if attempt is None:
            return super()._paths(task)
        if task["attempt"] < attempt:
            return []
        if self._is_shared or (task["attempt"] == 1 and task["state"] != FAILED):
            return [(attempt, self._path(task, attempt))]
        files = self._files(task)
        path = next(path for path, extents in files.items() if attempt in dict(extents))
        if not any(each.first <= attempt <= each.last for each in self._sections(files, path)):
            cause = "its script's --open-mode=truncate" if self._truncates else "someone"
            raise Refused(
                f"The output of attempt {attempt} of {self._named(task['task'])} is gone, since "
                f"{cause} has emptied or rewritten {path}. "
                "{job} and {attempt} in a path give each attempt a file."
            )
        return [(attempt, path)]

    @property
    def _truncates(self) -> bool:
        return self._view.get("open_mode") == "truncate"

    def _is_left_over(self, found: os.stat_result, task: TaskView) -> bool:
        started = task["started"] if task["state"] == RUNNING else None
        if self._attempt and self._truncates and started and time.time() - started < TIME_TO_OPEN:
            return found.st_mtime < started  # it still holds the attempt before
        return super()._is_left_over(found, task)

    def _files(self, task: TaskView) -> dict[str, list[tuple[int, Extent]]]:
        """The attempts that wrote to each path."""
        known = {}
        if self._has_history:
            rows = self.server.output_attempts(str(task["job"]), task["task"])
            known = {row["attempt"]: row for row in rows}
        self._checksums = {
            attempt: row["checksums"][self._stream]
            for attempt, row in known.items()
            if row["checksums"]
        }
        files: dict[str, list[tuple[int, Extent]]] = {}
        for attempt in range(1, max([task["attempt"], *known]) + 1):
            row = known.get(attempt)
            start, end = row["extents"][self._stream] if row and row["extents"] else UNKNOWN
            path = self._path(task, attempt, row["node"] if row else None)
            files.setdefault(path, []).append((attempt, (start, end)))
        return files

    def _sections(self, files: dict[str, list[tuple[int, Extent]]], path: str) -> list[Section]:
        """There are none once another job has written over the file."""
        found = sections(files[path], self._view.get("open_mode")) if path in files else []
        for each in found:
            is_whole = each.end is not None and (each.last, (each.start, each.end)) in files[path]
            expected = self._checksums.get(each.last) if is_whole else None
            if expected is not None and is_overwritten(path, each, expected):
                return []
        return found

    def _mixed(self, task: TaskView, path: str, first: int, last: int) -> Refused:
        others = "the others" if first != NOBODY else "what the file held before"
        cause = "no worker has reported where it begins and ends"
        advice = "Leave out --attempt to see all of it."
        if task["state"] == RUNNING and task["attempt"] == last:
            advice = f"Leave out --attempt, or ask again when attempt {last} has ended."
        return Refused(
            f"Attempt {self._attempt} of {self._named(task['task'])} cannot be told from {others} "
            f"in {path}: {cause}. {advice}"
        )

    def _named(self, task: int) -> str:
        job = self._view["job"]
        return f"task {job}.{task}" if self._view["array"] else f"job {job}"


def _is_past(task: TaskView, attempt: int) -> bool:
    is_over = task["attempt"] == attempt and task["state"] != RUNNING
    return is_over or task["attempt"] > attempt or task["state"] in ENDED_STATES
