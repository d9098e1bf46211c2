"""Reads a job's output, byte for byte, wherever it went."""

import os
import stat
import time
from collections.abc import Iterator

from pilot.model.errors import Refused
from pilot.model.job import DISCARD, ENDED_STATES, FAILED, FINISHED, RUNNING
from pilot.model.placeholders import common_folder
from pilot.output import paths
from pilot.output.packed import Unpacker
from pilot.protocol import legacy
from pilot.protocol.rpc import Api, list_jobs, list_tasks
from pilot.protocol.views import OutputView, TaskView

_BLOCK = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_TIME_TO_OPEN = 5.0  # from a task's start until its worker has surely emptied an older file
_CLOCK_TICK = 0.05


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
    pause = _FIRST_PAUSE
    while follow and not reader.has_ended():
        for data in reader.read():
            pause = _FIRST_PAUSE
            yield data
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    yield from reader.read()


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
        try:
            if self._packed:
                yield from self._packed.read()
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

    def _read_plain(self) -> Iterator[bytes]:
        view = self._view
        for task in self._tasks():
            number, latest = task["task"], task["attempt"]
            if not latest or (number, latest) in self._complete:
                continue
            cwd, node = task.get("cwd", view["cwd"]), "".join(task["nodes"][:1])
            for attempt in range(1 if "{attempt}" in self._pattern else latest, latest + 1):
                path = paths.plain_path(
                    self._pattern, cwd, view["job"], number, attempt, view["name"], node
                )
                yield from self._read_file(path, task)
            if task["state"] in (FINISHED, FAILED):
                self._complete.add((number, latest))

    def _read_file(self, path: str, task: TaskView) -> Iterator[bytes]:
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
                self._positions[path] = position = position + len(data)
                yield data
        finally:
            os.close(descriptor)

    def _is_left_over(self, found: os.stat_result, task: TaskView) -> bool:
        """Whether the file is an earlier job's, which this one has not emptied yet.

        The file server's clock may be behind, so a task that has surely begun overrules it.
        """
        tick = _CLOCK_TICK if found.st_mtime_ns % 10**9 else 1.0
        if found.st_mtime + tick >= self._view["submitted"] or task["exit_code"] is not None:
            return False
        started = task["started"] if task["state"] == RUNNING else None
        return started is None or time.time() - started < _TIME_TO_OPEN
