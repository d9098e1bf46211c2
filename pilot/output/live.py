"""Reads both streams of an array as they grow, at a cost that ended tasks do not add to."""

import contextlib
import itertools
import math
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pilot.output import paths
from pilot.output.packed import Unpacker
from pilot.output.reader import is_left_over
from pilot.protocol.views import OutputView, TaskView

_BLOCK = 1 << 20


class Source(NamedTuple):
    """A task's stream, or a file that tasks share."""

    stream: int
    job: int = 0
    task: int = 0
    path: str = ""


Output = tuple[Source, int, bytes]  # with the attempt, where that is known


class SharedFiles(dict[str, int]):
    """How far each file has been read that tasks share. Several jobs may append to one."""

    def skip_older_output(
        self, pattern: str, cwd: str, name: str, job: int = 0, submitted: float = math.inf
    ) -> None:
        """Tasks append to such a file, so it may hold an earlier program's output."""
        if not paths.is_shared(pattern, True) or ("{job" in pattern and not job):
            return
        for attempt in itertools.count(1):
            path = os.path.normpath(paths.plain_path(pattern, cwd, job, 0, attempt, name))
            found = _status(path)
            is_older = found and ("{job" not in pattern or found.st_mtime < submitted)
            self.setdefault(path, found.st_size if found and is_older else 0)
            if not (found and "{attempt" in pattern):
                return


class LiveOutput:
    """`ask` gives one task, or those that run for None. It gives None if the server is away."""

    def __init__(
        self,
        view: OutputView,
        shared: SharedFiles,
        ask: Callable[[int | None], list[TaskView] | None],
    ) -> None:
        self._view, self._shared, self._ask = view, shared, ask
        self._packed: dict[int, Unpacker] = {}
        self._patterns: dict[int, str] = {}
        self._positions: dict[int, dict[str, int]] = {}  # by task, in its own files
        self._running: dict[int, TaskView] = {}  # as the server last said
        self._skipped_at = 0.0
        folder = paths.packed_folder(view["cwd"], view["job"])
        for stream, given in zip(paths.STREAMS, (view["stdout"], view["stderr"]), strict=True):
            if given is None:
                self._packed[stream] = Unpacker(folder, view["store"], None, stream)
            elif self._whole(given) not in map(self._whole, self._patterns.values()):
                self._patterns[stream] = given
                shared.skip_older_output(
                    given, view["cwd"], view["name"], view["job"], view["submitted"]
                )

    def read(self, ended: Sequence[int] | None) -> Iterator[Output]:
        """What is new: at least that of these tasks, which have ended, or else of all that run."""
        job = self._view["job"]
        for stream, unpacker in self._packed.items():
            for chunk, data in unpacker.chunks():
                yield Source(stream, job, chunk.task), chunk.attempt, data
        if not self._patterns:
            return
        if ended is None:
            if (running := self._ask(None)) is not None:
                self._running = {task["task"]: task for task in running}
            for number, task in self._running.items():
                yield from self._read_files(number, task)
            return
        for number in ended:
            last_seen = self._running.pop(number, None)
            if self._may_have_more(number):
                yield from self._read_files(number, next(iter(self._ask(number) or ()), last_seen))

    def skip_to_the_end(self) -> None:
        self._skipped_at = time.time()
        for unpacker in self._packed.values():
            for _ in unpacker.chunks():
                pass
        for pattern in self._patterns.values():
            path = self._path(pattern, 0, 1)
            if "{job" in pattern and path in self._shared and (found := _status(path)):
                self._shared[path] = found.st_size

    def lags(self, tasks: Sequence[int]) -> bool:
        """Whether some of their output is known to be on its way."""
        return any(chunk.task in tasks for each in self._packed.values() for chunk in each.waiting)

    def sources_of(self, tasks: Sequence[int]) -> Iterator[Source]:
        for stream in paths.STREAMS:
            pattern = self._patterns.get(stream)
            if pattern and paths.is_shared(pattern, True):
                yield Source(stream, path=self._path(pattern, 0, 1))
            else:
                yield from (Source(stream, self._view["job"], task) for task in tasks)

    def _whole(self, pattern: str) -> str:
        return os.path.normpath(os.path.join(self._view["cwd"], pattern))

    def _path(self, pattern: str, task: int, attempt: int, node: str = "") -> str:
        view = self._view
        path = paths.plain_path(
            pattern, view["cwd"], view["job"], task, attempt, view["name"], node
        )
        return os.path.normpath(path)

    def _may_have_more(self, task: int) -> bool:
        """Spares the server a question about a task that has printed nothing."""
        for pattern in self._patterns.values():
            if "{attempt" in pattern or "{node" in pattern:
                return True
            path = self._path(pattern, task, 1)
            position = self._shared.get(path) or self._positions.get(task, {}).get(path, 0)
            if (found := _status(path)) and found.st_size != position:
                return True
        return False

    def _read_files(self, number: int, task: TaskView | None) -> Iterator[Output]:
        latest = task["attempt"] if task else 1
        node = "".join(task["nodes"][:1]) if task else ""
        for stream, pattern in self._patterns.items():
            first = 1 if "{attempt" in pattern else max(latest, 1)
            for attempt in range(first, latest + 1):
                path = self._path(pattern, number, attempt, node)
                if paths.is_shared(pattern, True):
                    source = Source(stream, path=self._path(pattern, 0, 1))
                    yield from ((source, 0, data) for data in _more_of(path, self._shared))
                    continue
                positions, found = self._positions.get(number, {}), _status(path)
                if not (found and found.st_size):
                    continue
                if path not in positions and is_left_over(found, self._view["submitted"], task):
                    continue
                if found.st_mtime < self._skipped_at:
                    positions.setdefault(path, found.st_size)
                self._positions[number] = positions
                source = Source(stream, self._view["job"], number)
                part = attempt if "{attempt" in pattern else 0
                yield from ((source, part, data) for data in _more_of(path, positions))


def _opened(path: str) -> int | None:
    try:
        # Opening a named pipe would take the output from its reader.
        if stat.S_ISREG(os.stat(path).st_mode):
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


def _status(path: str) -> os.stat_result | None:
    """Of a regular file. On NFS, only opening it brings its size up to date."""
    if (descriptor := _opened(path)) is None:
        return None
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _more_of(path: str, positions: dict[str, int]) -> Iterator[bytes]:
    if (descriptor := _opened(path)) is None:
        return
    try:
        found = os.fstat(descriptor)
        if _is_own_output(found):
            return
        position = positions.setdefault(path, 0)
        if position > found.st_size:  # somebody has emptied it
            position = positions[path] = 0
        while position < found.st_size and (data := os.pread(descriptor, _BLOCK, position)):
            positions[path] = position = position + len(data)
            yield data
    finally:
        os.close(descriptor)


def _is_own_output(found: os.stat_result) -> bool:
    """Showing a file in itself would never end."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(found, os.fstat(descriptor)):
                return True
    return False
