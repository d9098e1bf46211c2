"""How a runner reads `Packed` calls and writes their results. It imports nothing of pq's.

The worker has put all files of a call on this node, and checked them. It sends a pickle of a
`Staged`. A result goes back as the number of files that were written for it, and its body.
"""

import errno
import os
import pickle
import struct
import sys
import weakref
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
Stamp = tuple[int, int]  # a file's size and date
States = dict[type, Any]  # the attributes that a pickle has brought for its classes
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
    stamps: Mapping[str, Stamp] = {}  # of the files, when the worker checked them


class FileTrouble(BaseException):
    """One of pq's own files cannot be read or written, which is no fault of the function's."""

    def __init__(self, path: str, error: OSError) -> None:
        super().__init__(f"{error.errno or 0} {path}")


def stamp_of(path: str) -> Stamp:
    found = os.stat(path)
    return found.st_size, found.st_mtime_ns


def check_unchanged(path: str, stamps: Mapping[str, Stamp]) -> None:
    if path in stamps and stamp_of(path) != stamps[path]:
        raise OSError(errno.ESTALE, "it has changed")


class _Classes:
    """A process has each of the driver's classes once, and each pickle of it overwrites that.

    A call must see it as at its own submit: not as a later call, a put or a parent has it.
    """

    def __init__(self) -> None:
        self.wanted: States = {}  # by the present call
        self._present: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()

    def define(self, kind: type, state: Any, is_nested: bool = False) -> None:
        from cloudpickle import cloudpickle

        cloudpickle._class_setstate(kind, state)
        self._present[kind] = id(state)
        if not is_nested:
            self.wanted[kind] = state

    def restore(self) -> None:
        from cloudpickle import cloudpickle

        for kind, state in self.wanted.items():
            if self._present[kind] != id(state):
                # The lookup lets `runner_definitions` note that the class has arrived anew.
                self.define(cloudpickle._lookup_class_or_track(None, kind), state)


class Values:
    """Loads a process's calls, and keeps for the next one what no call can change."""

    def __init__(self, spare_bytes: int, on_freed: Callable[[], object]) -> None:
        """It keeps up to `spare_bytes` of strings that the present call has no use for.

        Those are only the ones that it has had to read twice, as when calls take turns.
        """
        self._spare_bytes, self._on_freed = spare_bytes, on_freed
        self._strings: dict[tuple[str, int], bytes | str] = {}  # the last used comes last
        self._reads: Counter[tuple[str, int]] = Counter()
        self._functions: dict[object, tuple[Callable[..., Any], States]] = {}  # likewise
        self._large_functions: dict[object, tuple[Callable[..., Any], States]] = {}
        self._classes = _Classes()
        self._stamps: Mapping[str, Stamp] = {}

    def staged(self, message: bytes) -> Staged:
        staged = Staged(*pickle.loads(message))
        self._stamps = staged.stamps
        return staged

    def load(self, body: bytes, files: Sequence[str], parents: Sequence[Local] = ()) -> Loaded:
        """A call's function, arguments and keywords. `pilot.client.packing` is the other end."""
        if self._strings:
            self._drop_strings(set(map(_digest, chain(files, *(each for _, each in parents)))))
        function, own_files, may_keep, arguments = pickle.loads(body)
        function = pickles.unstored(function, files, self._read)
        classes = self._classes
        classes.wanted = {}
        if may_keep:
            function = self._kept_function(function, files[:own_files])
        else:
            function = pickles.load(function, files, self._read, parents, classes.define)
        given, keywords = pickles.load(arguments, files, self._read, parents, classes.define)
        if classes.wanted:
            classes.restore()
        return function, given, keywords

    @staticmethod
    def result(value: object, drafts: str, write: Write) -> bytes:
        if pickles.is_small_atom(value):
            return FILE_COUNT.pack(0) + pickle.dumps(value)
        from .runner_definitions import Pickler  # it needs cloudpickle

        paths: list[str] = []

        def store(chunks: "pickles.Chunks") -> int:
            paths.append(f"{drafts}.{len(paths)}")
            write(paths[-1], chunks)
            return len(paths) - 1

        cutter = pickles.Cutter()
        Pickler(cutter, pickles.PROTOCOL, cutter.keeps_in_band).dump(value)
        cutter.cut()
        body = cutter.body(store)
        return FILE_COUNT.pack(len(paths)) + body

    def _kept_function(self, body: bytes, files: Sequence[str]) -> Callable[..., Any]:
        kept = self._large_functions if files else self._functions
        key = (body, *map(_digest, files)) if files else body
        if (found := kept.pop(key, None)) is None:
            function = pickles.load(body, files, self._read, define=self._classes.define)
            found = function, self._classes.wanted
        function, states = kept[key] = found
        self._classes.wanted = states.copy()
        if len(kept) > (_KEPT_LARGE_FUNCTIONS if files else _KEPT_FUNCTIONS):
            del kept[next(iter(kept))]
        return function

    def _read(self, path: str, kind: int) -> Any:
        key = _digest(path), kind
        if (value := self._strings.pop(key, None)) is None:
            try:
                value = pickles.read_file(path, kind, may_map=True)
                check_unchanged(path, self._stamps)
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
            pickles.make_private_folder(os.path.dirname(folder))
            pickles.make_private_folder(folder)
        with open(pickles.open_private(path, os.O_TRUNC), "wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise FileTrouble(path, error) from None
