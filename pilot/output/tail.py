"""Follows the end of one task's output, and never reads much, however large it is."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator

from pilot.output.attempt_reader import AttemptReader
from pilot.output.packed import Chunk, Unpacker
from pilot.output.reader import Piece
from pilot.protocol.rpc import Api
from pilot.protocol.views import OutputView, TaskView


class TailReader(AttemptReader):
    """Each call of `marked` reads about `most` bytes of a file, and calls `skip` for any gap."""

    def __init__(
        self,
        server: Api,
        view: OutputView,
        task: int,
        stderr: bool,
        most: int,
        skip: Callable[[], None],
    ) -> None:
        super().__init__(server, view, task, stderr, None)
        self._most, self._skip = most, skip
        self._packed = self._packed and _TailUnpacker(self._packed, most, skip)
        self.is_rewritten = False  # a file has shrunk, so what was read of it no longer holds

    def _read_file(self, path: str, task: TaskView, attempt: int) -> Iterator[Piece]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found = os.stat(path)
            if path in self._positions or not self._is_left_over(found, task):
                unread = found.st_size - self._positions.get(path, 0)
                self.is_rewritten |= unread < 0
                if unread > self._most:
                    self._positions[path] = found.st_size - self._most
                    self._skip()
        yield from super()._read_file(path, task, attempt)


class _TailUnpacker(Unpacker):
    def __init__(self, whole: Unpacker, most: int, skip: Callable[[], None]) -> None:
        super().__init__(whole._folder, whole._store, whole._task, whole._stream)
        self._most, self._skip = most, skip

    def _new_chunks(self, index: str) -> Iterator[Chunk]:
        kept, size = deque[Chunk](), 0
        for chunk in super()._new_chunks(index):
            kept.append(chunk)
            size += chunk.length
            while size - kept[0].length >= self._most:
                size -= kept.popleft().length
                self._skip()
        return iter(kept)
