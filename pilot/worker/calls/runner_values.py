"""How a runner reads `Packed` calls and writes their results. It imports nothing of pq's.

The worker has put all files of a call on this node, and checked them. It sends a pickle of a
`Staged`. A result goes back as the number of files that were written for it, and its body.
"""

import os
import pickle
import struct
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING or __package__ != "pq_runner":
    from pilot.values import pickles as pickles
else:
    from . import pickles

FILE_COUNT = struct.Struct("<I")

Local = tuple[bytes, Sequence[str]]  # a body, and the paths of its files
Loaded = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
Write = Callable[[str, pickles.Chunks], object]  # a result's file, by its path

_KEPT_FUNCTIONS, _KEPT_LARGE_FUNCTIONS = 64, 4
_MOST_COUNTED = 10_000
_NOTABLE_BYTES = 1 << 20


class Staged(NamedTuple):
    """A call as it lies on this node. It travels as a plain tuple."""

    body: bytes
    files: Sequence[str]
    parents: Sequence[Local]  # their results
    initializer_files: Sequence[str]
    drafts: str  # a result's files get this path, with ".0", ".1" and so on


class FileTrouble(BaseException):
    """One of pq's own files cannot be read or written, which is no fault of the function's."""

    def __init__(self, path: str, error: OSError) -> None:
        super().__init__(f"{error.errno or 0} {path}")


class Values:
    """Loads a process's calls, and keeps for the next one what no call can change."""

    def __init__(self, spare_bytes: int, on_freed: Callable[[], object]) -> None:
        """It keeps up to `spare_bytes` of strings that the present call has no use for.

        Those are only the ones that it has had to read twice, as when calls take turns.
        """
        self._spare_bytes, self._on_freed = spare_bytes, on_freed
        self._strings: dict[tuple[str, int], bytes | str] = {}  # the last used comes last
        self._reads: Counter[tuple[str, int]] = Counter()
        self._functions: dict[object, Callable[..., Any]] = {}  # likewise
        self._large_functions: dict[object, Callable[..., Any]] = {}

    def staged(self, message: bytes) -> Staged:
        return Staged(*pickle.loads(message))

    def load(self, body: bytes, files: Sequence[str], parents: Sequence[Local] = ()) -> Loaded:
        """A call's function, arguments and keywords. `pilot.client.packing` is the other end."""
        if self._strings:
            self._drop_strings(set(map(_digest, chain(files, *(each for _, each in parents)))))
        function, own_files, may_keep, arguments = pickle.loads(body)
        function = pickles.unstored(function, files, self._read)
        if may_keep:
            function = self._kept_function(function, files[:own_files])
        else:
            function = pickles.load(function, files, self._read, parents)
        return function, *pickles.load(arguments, files, self._read, parents)

    @staticmethod
    def result(value: object, drafts: str, write: Write) -> bytes:
        if pickles.is_small_atom(value):
            return FILE_COUNT.pack(0) + pickle.dumps(value)
        import cloudpickle

        paths: list[str] = []

        def store(chunks: "pickles.Chunks") -> int:
            paths.append(f"{drafts}.{len(paths)}")
            write(paths[-1], chunks)
            return len(paths) - 1

        cutter = pickles.Cutter()
        cloudpickle.Pickler(cutter, pickles.PROTOCOL, cutter.keeps_in_band).dump(value)
        cutter.cut()
        body = cutter.body(store)
        return FILE_COUNT.pack(len(paths)) + body

    def _kept_function(self, body: bytes, files: Sequence[str]) -> Callable[..., Any]:
        kept = self._large_functions if files else self._functions
        key = (body, *map(_digest, files)) if files else body
        function = kept.pop(key, None) or pickles.load(body, files, self._read)
        kept[key] = function
        if len(kept) > (_KEPT_LARGE_FUNCTIONS if files else _KEPT_FUNCTIONS):
            del kept[next(iter(kept))]
        return function

    def _read(self, path: str, kind: int) -> Any:
        key = _digest(path), kind
        if (value := self._strings.pop(key, None)) is None:
            try:
                value = pickles.read_file(path, kind, may_map=True)
            except OSError as error:
                raise FileTrouble(path, error) from None
            if kind not in (pickles.BYTES, pickles.TEXT):
                return value
            if len(self._reads) >= _MOST_COUNTED:
                self._reads.clear()
            self._reads[key] += 1
        self._strings[key] = value
        return value

    def _drop_strings(self, needed: set[str]) -> None:
        room, dropped = self._spare_bytes, 0
        for key in [key for key in reversed(self._strings) if key[0] not in needed]:
            size = sys.getsizeof(self._strings[key])
            if self._reads[key] > 1 and size <= room:
                room -= size
            else:
                dropped += size
                del self._strings[key]
        if dropped >= _NOTABLE_BYTES:
            self._on_freed()


def _digest(path: str) -> str:
    """A file is named after its value, which may lie at another path for each call."""
    return path.rpartition("/")[2].partition(".")[0]


def write_file(path: str, chunks: "pickles.Chunks") -> None:
    try:
        if not os.path.isdir(folder := os.path.dirname(path)):
            os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
            os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise FileTrouble(path, error) from None
