"""The pages of a store's two files, read without SQLite, which gives up at the first damage.

See https://www.sqlite.org/fileformat2.html.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

PAGE = 4096

_LOG_HEADER, _FRAME_HEADER = 32, 24
_FRAME = _FRAME_HEADER + PAGE
_MAGIC = b"SQLite format 3\0"
_MAPPED = PAGE // 5  # pages that one page of the pointer map describes
_FREE = 2  # in that map


class _Frame(NamedTuple):
    offset: int
    page: int
    size: int  # of the store in pages, if the frame ends a commit
    salt: bytes
    is_sound: bool


class Pages:
    """Each page as of its last sound frame in the write-ahead log, or else as in the main file."""

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self.outdated: set[int] = set()  # whose last frame is damaged
        self._main, self._log = (_open(path + suffix, stack) for suffix in ("", "-wal"))
        self._logged: dict[int, int] = {}  # the frames' offsets
        self._count = -(-os.fstat(self._main).st_size // PAGE)
        for frame in self._committed_frames():
            if frame.is_sound:
                self._logged[frame.page] = frame.offset
                self._count = frame.size or max(self._count, frame.page)
                self.outdated.discard(frame.page)
            else:
                self.outdated.add(frame.page)

    def read(self, number: int) -> bytes:
        """Short or empty where the file ends."""
        if offset := self._logged.get(number):
            return os.pread(self._log, PAGE, offset + _FRAME_HEADER)
        if not 0 < number <= self._count:
            return b""
        try:
            return os.pread(self._main, PAGE, (number - 1) * PAGE)
        except OSError:  # a bad sector
            return b""

    def version(self) -> int | None:
        first = self.read(1)
        return integer(first, 60) if first.startswith(_MAGIC) else None

    def in_use(self) -> list[int]:
        """Those that are not known to be free, the latest written first."""
        numbers = set(range(2, self._count + 1)).difference(self._free())
        return sorted(numbers, key=lambda number: (-self._logged.get(number, 0), number))

    def _free(self) -> set[int]:
        """By the list of free pages, if that has the length that it should. Else by the map."""
        first, free = self.read(1), set[int]()
        trunk = integer(first, 32)
        while trunk and trunk not in free:
            page = self.read(trunk)
            leaves = min(integer(page, 4), PAGE // 4 - 2)
            free.update([trunk], (integer(page, 8 + 4 * n) for n in range(leaves)))
            trunk = integer(page, 0)
        if first.startswith(_MAGIC) and len(free) == integer(first, 36):
            return free
        maps = ((number, self.read(number)) for number in range(2, self._count, _MAPPED + 1))
        return {
            number + 1 + n
            for number, page in maps
            if page[:1] <= b"\5"  # or it is a table's, in a store that has no map
            for n in range(_MAPPED)
            if page[5 * n : 5 * n + 5] == bytes([_FREE, 0, 0, 0, 0])
        }

    def _committed_frames(self) -> list[_Frame]:
        """The log starts over with a new salt, and older frames stay behind the new ones."""
        header, frames = os.pread(self._log, _LOG_HEADER, 0), list(self._frames())
        salt: bytes | None = header[16:24]
        if len(header) < _LOG_HEADER or not any(header) or _sum(header[:24]) != header[24:]:
            salt = next((frame.salt for frame in frames if frame.is_sound), None)
        frames = [frame for frame in frames if frame.salt == salt]
        while frames and not frames[-1].size:
            frames.pop()
        return frames

    def _frames(self) -> Iterator[_Frame]:
        """A checksum starts from the one before it. Either its stored or its true value will do."""
        header = os.pread(self._log, _LOG_HEADER, 0).ljust(_LOG_HEADER, b"\0")
        seeds, before = [header[24:], _sum(header[:24])], None
        for offset in range(_LOG_HEADER, os.fstat(self._log).st_size - _FRAME + 1, _FRAME):
            data = os.pread(self._log, _FRAME, offset)
            page, size, salt, stored = struct.unpack_from(">II8s8s", data)
            sums = [_sum(data[:8] + data[24:], seed) for seed in dict.fromkeys(seeds) if page]
            is_sound = stored in sums
            if is_sound and before and before.is_sound:
                salt = before.salt  # which no checksum covers
            yield (before := _Frame(offset, page, size, salt, is_sound))
            seeds = [stored] if is_sound else [stored, *sums[:1]]


def integer(data: bytes, offset: int, size: int = 4) -> int:
    return int.from_bytes(data[offset : offset + size], "big")


def _sum(data: bytes, seed: bytes = bytes(8)) -> bytes:
    first, second = struct.unpack(">II", seed)
    for even, odd in struct.iter_unpack("=II", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return struct.pack(">II", first, second)


def _open(path: str, stack: contextlib.ExitStack) -> int:
    """A missing file reads as an empty one."""
    descriptor = os.open(path if os.path.exists(path) else os.devnull, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    return descriptor
