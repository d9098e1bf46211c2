"""An array's output: two files for each worker, however many tasks it runs.

`STORE-WORKER.data` holds chunks of output as they came. `STORE-WORKER.index` holds a header and
then a fixed-size record per chunk, so that one search through its bytes finds a task's. Both only
grow, and each has one writer, so no attempt can touch another's output.
"""

import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pilot.model.errors import Refused

VERSION = 1
INDEX, DATA = ".index", ".data"

_RECORD = struct.Struct("<QIIQI4x")  # task, stream, attempt, offset, length
_KEY = struct.Struct("<QI")
_HEADER = struct.Struct("<16sI12x")
_MAGIC = b"pq packed output"
HEADER = _HEADER.pack(_MAGIC, VERSION)  # of an index
_BLOCK = _RECORD.size << 15


class Chunk(NamedTuple):
    task: int
    attempt: int
    path: str
    offset: int
    length: int


def stem(folder: str, store: str, writer: str) -> str:
    return f"{folder}/{store}-{writer}"


class Packer:
    """Writes through two functions that append to a new data file, and to an index's `HEADER`."""

    def __init__(self, index: Callable[[bytes], None], data: Callable[[bytes], None]) -> None:
        self._index, self._data = index, data
        self._size = 0

    def write(self, task: int, attempt: int, stream: int, data: bytes) -> None:
        self._data(data)
        self._index(_RECORD.pack(task, stream, attempt, self._size, len(data)))
        self._size += len(data)


class Unpacker:
    """Reads one stream of one task, or of all, from where it last stopped."""

    def __init__(self, folder: str, store: str, task: int | None, stream: int) -> None:
        self._folder, self._store, self._task, self._stream = folder, store, task, stream
        self._positions: dict[str, int] = {}
        self._latest: dict[int, int] = {}  # each task's attempt, where it is not the first
        self.waiting: list[Chunk] = []  # in an index, but not yet in its data file

    def read(self) -> Iterator[bytes]:
        return (data for _, data in self.chunks())

    def chunks(self, attempt: int | None = None) -> Iterator[tuple[Chunk, bytes]]:
        """Those of one attempt, or of all; always the same for one `Unpacker`."""
        chunks, self.waiting = self.waiting, []
        for index in self._indexes():
            chunks += (each for each in self._new_chunks(index) if attempt in (None, each.attempt))
        chunks.sort()
        for chunk in chunks:
            if chunk.attempt < self._latest.get(chunk.task, 1):
                continue  # a later attempt's output has been shown already
            behind = self.waiting and self.waiting[-1].task == chunk.task
            data = b"" if behind else _content(chunk)
            if len(data) < chunk.length:  # a network file system may show the index first
                self.waiting.append(chunk)
                continue
            if chunk.attempt > 1:
                self._latest[chunk.task] = chunk.attempt
            yield chunk, data

    def _indexes(self) -> list[str]:
        try:
            names = os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        ours = (name for name in names if name.startswith(f"{self._store}-"))
        return [f"{self._folder}/{name}" for name in ours if name.endswith(INDEX)]

    def _new_chunks(self, index: str) -> Iterator[Chunk]:
        path = index.removesuffix(INDEX) + DATA
        position = self._positions.get(index, 0)
        with open(index, "rb") as file:
            if not position:
                if len(header := file.read(_HEADER.size)) < _HEADER.size:
                    return
                _check(header, index)
                position = _HEADER.size
            file.seek(position)
            while len(block := file.read(_BLOCK)) >= _RECORD.size:
                block = block[: len(block) - len(block) % _RECORD.size]
                position += len(block)
                file.seek(position)
                for task, stream, attempt, offset, length in self._records(block):
                    if stream == self._stream and length:
                        yield Chunk(task, attempt, path, offset, length)
        self._positions[index] = position

    def _records(self, block: bytes) -> Iterator[tuple[int, ...]]:
        if self._task is None:
            yield from _RECORD.iter_unpack(block)
            return
        key = _KEY.pack(self._task, self._stream)
        at = block.find(key)
        while at >= 0:
            if at % _RECORD.size == 0:
                yield _RECORD.unpack_from(block, at)
            at = block.find(key, at - at % _RECORD.size + _RECORD.size)


def _content(chunk: Chunk) -> bytes:
    descriptor = os.open(chunk.path, os.O_RDONLY)
    try:
        return os.pread(descriptor, chunk.length, chunk.offset)
    finally:
        os.close(descriptor)


def _check(header: bytes, path: str) -> None:
    magic, version = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise Refused(f"{path} is damaged. Move it away to read the other tasks' output.")
    if version != VERSION:
        raise Refused(
            f"{path} has format version {version}, and this pq reads {VERSION}. "
            "Use the pq that the workers ran."
        )
