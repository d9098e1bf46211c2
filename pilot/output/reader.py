"""Reads a job's output, byte for byte, wherever it went."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from pilot.model.errors import Refused
from pilot.model.job import DISCARD, ENDED_STATES, FAILED, FINISHED, RUNNING
from pilot.model.placeholders import common_folder
from pilot.model.ranges import TaskIds
from pilot.model.slurm_ids import SlurmIds
from pilot.output import paths
from pilot.output.packed import Chunk, Unpacker
from pilot.protocol import legacy
from pilot.protocol.rpc import Api, list_jobs, list_tasks
from pilot.protocol.views import OutputView, TaskView

_BLOCK = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
TIME_TO_OPEN = 5.0  # from a task's start until its worker has surely emptied an older file
_CLOCK_TICK = 0.05

T = TypeVar("T")


class Piece(NamedTuple):
    """Some bytes of a plain file."""

    task: TaskView
    attempt: int  # the one that the path was made for
    path: str
    offset: int
    data: bytes


def read_output(
    server: Api,
    view: OutputView,
    task: int | None = None,
    *,
    stderr: bool = False,
    follow: bool = False,
) -> Iterator[bytes]:
    """With `follow`, until the task has ended, or the whole job if `task` is None."""
    reader = Reader(legacy.as_api(server), view, task, stderr=stderr)
    yield from passes(reader.read, reader.has_ended if follow else None)


def passes(read: Callable[[], Iterator[T]], until: Callable[[], bool] | None) -> Iterator[T]:
    """Reads once, or else again and again, and for the last time when `until` is true."""
    pause = _FIRST_PAUSE
    while until and not until():
        for data in read():
            pause = _FIRST_PAUSE
            yield data
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    yield from read()


class Reader:
    """One stream of one task, or of a whole job."""

    def __init__(
        self, server: Api, view: OutputView, task: int | None = None, *, stderr: bool = False
    ) -> None:
        self.server, self._view = server, view
        self._task = task if view["array"] else task or 0
        stream = paths.STDERR if stderr else paths.STDOUT
        given = view["stderr"] if stderr else view["stdout"]
        self.discarded = given == DISCARD
        self._pattern = given or paths.default_pattern(stream)
        self._task_ids = TaskIds(tuple(view.get("spans") or [(0, 1, 1)]))
        self._positions: dict[str, int] = {}
        self._complete: set[tuple[int, int]] = set()  # tasks and attempts
        self._packed = None
        if view["array"] and given is None:
            cwd = common_folder(view["cwd"]) if view.get("placeholders") else view["cwd"]
            folder = paths.packed_folder(cwd, view["job"])
            self._packed = Unpacker(folder, view["store"], task, stream)
        if task is not None and not any(self._tasks()):
            raise Refused(f"Job {view['job']} has no task {task}. See `pq tasks {view['job']}`.")

    def read(self) -> Iterator[bytes]:
        """What is new since the last time; of an array, task by task."""
        return (each.data if isinstance(each, Piece) else each[1] for each in self.pieces())

    def pieces(self) -> Iterator[Piece | tuple[Chunk, bytes]]:
        try:
            if self._packed:
                yield from self._chunks()
            elif not self.discarded:
                yield from self._read_plain()
        except OSError as error:
            raise Refused(
                f"Cannot read {error.filename or 'the output'}: {error.strerror}. "
                "Try on a host that sees the job's folder."
            ) from None

    def has_ended(self) -> bool:
        if self._task is not None:
            return all(task["state"] in ENDED_STATES for task in self._tasks())
        jobs = list_jobs(self.server, (str(self._view["job"]),))
        return all(job["state"] in ENDED_STATES for job in jobs)

    def _tasks(self) -> Iterator[TaskView]:
        return list_tasks(self.server, str(self._view["job"]), self._task)

    def _chunks(self) -> Iterator[tuple[Chunk, bytes]]:
        assert self._packed
        return self._packed.chunks()

    def _paths(self, task: TaskView) -> list[tuple[int, str]]:
        """The task's files, each with its attempt."""
        first = 1 if "{attempt}" in self._pattern else task["attempt"]
        return [(each, self._path(task, each)) for each in range(first, task["attempt"] + 1)]

    def _path(self, task: TaskView, attempt: int, node: str | None = None) -> str:
        view, node = self._view, node or "".join(task["nodes"][:1])
        cwd, job = task.get("cwd", view["cwd"]), view["job"]
        number, name = task["task"], view["name"]
        ids = SlurmIds(view.get("serial", 0), self._task_ids.count)
        slurm_ids = ids.of_job, ids.at(self._task_ids.position(number) or 0)
        return paths.plain_path(self._pattern, cwd, job, number, attempt, name, node, slurm_ids)

    def _read_plain(self) -> Iterator[Piece]:
        for task in self._tasks():
            number, latest = task["task"], task["attempt"]
            if not latest or (number, latest) in self._complete:
                continue
            for attempt, path in self._paths(task):
                yield from self._read_file(path, task, attempt)
            if task["state"] in (FINISHED, FAILED):
                self._complete.add((number, latest))

    def _read_file(self, path: str, task: TaskView, attempt: int) -> Iterator[Piece]:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except (FileNotFoundError, NotADirectoryError):
            return
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode):
                return
            if path not in self._positions and self._is_left_over(found, task):
                return
            position = self._positions.setdefault(path, 0)
            while position < found.st_size and (data := os.pread(descriptor, _BLOCK, position)):
                piece = Piece(task, attempt, path, position, data)
                self._positions[path] = position = position + len(data)
                yield piece
        finally:
            os.close(descriptor)

    def _is_left_over(self, found: os.stat_result, task: TaskView) -> bool:
        return is_left_over(found, self._view["submitted"], task)


def is_left_over(found: os.stat_result, submitted: float, task: TaskView | None) -> bool:
    """Whether the file is an earlier job's, which this one has not emptied yet.

    The file server's clock may be behind, so a task that has surely begun overrules it.
    """
    tick = _CLOCK_TICK if found.st_mtime_ns % 10**9 else 1.0
    if found.st_mtime + tick >= submitted or (task and task["exit_code"] is not None):
        return False
    started = task["started"] if task and task["state"] == RUNNING else None
    return started is None or time.time() - started < TIME_TO_OPEN
