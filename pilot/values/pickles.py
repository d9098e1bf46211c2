"""An object as a small *body* and a list of files, and back. Clients and runners share this.

A runner loads a copy of this file, so it imports nothing of pq's.

A body is a plain pickle if the object is small. Otherwise it holds the pickle's *pieces*, each as
bytes or as a file's place in the list, and its *parts*. A part is what was cut out of the pickle
and replaced by the opcode for an out-of-band buffer, with which pickle takes any object.
"""

import contextlib
import io
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

File = TypeVar("File")
Chunks = Sequence[bytes | memoryview]
Store = Callable[[Chunks], int]  # makes a file of these, and gives its place
Part = tuple[int, Any]  # a kind, and what that kind needs
# Gives a class that came by value its attributes. It is told whether they are from a part.
Define = Callable[[type, Any, bool], object]

PROTOCOL = 5
INLINE_BYTES = 1 << 16  # from this size on, pickle also writes a string by itself

# These kinds need a place. Calls may share the objects of the first two.
BYTES, TEXT, OWN_BYTES, BYTEARRAY, BUFFER = range(5)
NESTED = 5  # needs a body, and the places of its files
PARENT = 6  # needs a place among the call's parents

ATOMS = frozenset((type(None), bool, int, float, str, bytes))

_PLAIN, _IN_PIECES, _STORED = pickle.PROTO, b"P", b"S"  # a body's first byte
_STRINGS = (
    (pickle.BINBYTES, 4, BYTES),
    (pickle.BINBYTES8, 8, BYTES),
    (pickle.BINUNICODE, 4, TEXT),
    (pickle.BINUNICODE8, 8, TEXT),
    (pickle.BYTEARRAY8, 8, BYTEARRAY),
)
_SETS_CLASS = "_class_setstate"  # cloudpickle's function
_SETS_CLASS_BYTES = _SETS_CLASS.encode()
_OWN_PIECE_BYTES = 1 << 14
_PARTS_PER_DOUBLING = 16  # of the least size, so that no object makes thousands of files
_LEAST_MAPPED_BYTES = 1 << 18
_MOST_MAPS = 200  # each holds a descriptor
_HUGE_PAGE_BYTES = 1 << 21

_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class Cutter:
    """Both the file and the `buffer_callback` of a pickler. Call `cut` after each `dump`."""

    def __init__(self) -> None:
        self.size = 0  # of the pickle without its parts
        self._dumps: list[list[bytes | memoryview]] = []
        self._written: list[bytes | memoryview] = []  # by the present dump
        self._parts: list[Part] = []  # those that need a place have their data instead
        self._least = INLINE_BYTES
        self._large_parts = 0
        self._ends_with_header = False
        self._stand_in: tuple[pickle.PickleBuffer, Part] | None = None

    def write(self, data: Any) -> None:
        if not self._ends_with_header:
            self._ends_with_header = _goes_beyond_frame(data)
        else:
            self._ends_with_header = False
            data = data if type(data) is bytes else pickle.PickleBuffer(data).raw()
            if len(data) >= self._least and self._cut_out(data):
                return
        self._written.append(data)
        self.size += len(data)

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if self._stand_in and self._stand_in[0] is buffer:
            self._parts.append(self._stand_in[1])
        elif (data := buffer.raw()).nbytes >= self._least:
            self._add_large(BUFFER, data)
        else:
            return True
        return False

    def reduced_to(self, part: Part) -> tuple[Any, ...]:
        """What `reducer_override` returns for an object that is to load as this part."""
        self._stand_in = pickle.PickleBuffer(bytearray()), part
        return next, (self._stand_in[0],)

    def cut(self) -> None:
        self._dumps.append(self._written)
        self._written, self._ends_with_header = [], False

    def body(self, store: Store) -> bytes:
        """It loads as the object of the last dump. The cutter then lets go of all buffers."""
        try:
            return self._body(store)
        finally:
            self._dumps, self._parts = [], []

    def _body(self, store: Store) -> bytes:
        if not self._parts and len(self._dumps) == 1 and self.size <= INLINE_BYTES:
            return b"".join(self._dumps[0])
        pieces = [
            store(chunks) if _size(chunks) >= _OWN_PIECE_BYTES else b"".join(chunks)
            for chunks in self._pieces()
        ]
        parts = [(kind, store([of]) if kind < NESTED else of) for kind, of in self._parts]
        body = _IN_PIECES + pickle.dumps((pieces, parts), PROTOCOL)
        return body if len(body) <= INLINE_BYTES else stored_body(store([body]))

    def _pieces(self) -> list[list[bytes | memoryview]]:
        """Each large dump by itself, so that it is the same file whatever stands beside it."""
        pieces: list[list[bytes | memoryview]] = [[]]
        for dump in self._dumps:
            chunks = [*dump[:-1], dump[-1][:-1]]  # without the opcode that stops
            if _size(chunks) >= _OWN_PIECE_BYTES:
                pieces += [chunks, []]
            else:
                pieces[-1] += chunks
            pieces[-1].append(pickle.STOP if dump is self._dumps[-1] else pickle.POP)
        return [piece for piece in pieces if piece]

    def _cut_out(self, data: bytes | memoryview) -> bool:
        before = bytes(self._written[-1])
        for opcode, width, kind in _STRINGS:
            header = opcode + len(data).to_bytes(8, "little")[:width]
            if len(data) < 1 << 8 * width and before.endswith(header):
                self._written[-1] = before[: -len(header)] + pickle.NEXT_BUFFER
                self._add_large(OWN_BYTES if kind == BYTES and self._has_arrays() else kind, data)
                return True
        return False

    def _has_arrays(self) -> bool:
        """NumPy's `_reconstruct` makes an array that writes into the bytes that it was given."""
        written = (chunk for dump in (*self._dumps, self._written) for chunk in dump)
        return any(type(chunk) is bytes and b"reconstruct" in chunk for chunk in written)

    def _add_large(self, kind: int, data: bytes | memoryview) -> None:
        self._parts.append((kind, data))
        self._large_parts += 1
        self._least = INLINE_BYTES << self._large_parts // _PARTS_PER_DOUBLING


def _goes_beyond_frame(data: bytes) -> bool:
    """Pickle writes the header of a large string after a frame's end, and then the string."""
    start = 2 if data[:1] == pickle.PROTO else 0
    if data[start : start + 1] != pickle.FRAME:
        return True
    return len(data) > start + 9 + int.from_bytes(data[start + 1 : start + 9], "little")


def _size(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def is_small_atom(value: object) -> bool:
    """True if plain `pickle.dumps` gives a body for it, which is much quicker."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) < 1024  # type: ignore[arg-type]
    return kind in ATOMS and (kind is not int or value.bit_length() < 1024)  # type: ignore[attr-defined]


def stored_body(place: int) -> bytes:
    """A body that stands for the one in this file."""
    return _STORED + b"%d" % place


def unstored(body: bytes, files: Sequence[File], read: Callable[[File, int], Any]) -> bytes:
    while body[:1] == _STORED:
        body = read(files[int(body[1:])], BYTES)
    return body


def load(
    body: bytes,
    files: Sequence[File],
    read: Callable[[File, int], Any],
    parents: Sequence[tuple[bytes, Sequence[File]]] = (),
    define: Define | None = None,
    is_nested: bool = False,
) -> Any:
    """`read` gives a file as an object of some kind."""
    if body[:1] == _PLAIN:
        return loads(body, define, is_nested)
    if body[:1] == _STORED:
        return load(unstored(body, files, read), files, read, parents, define, is_nested)
    pieces, parts = pickle.loads(memoryview(body)[1:])

    def loaded(kind: int, of: Any) -> Any:
        if kind == NESTED:
            return iter([load(of[0], [files[place] for place in of[1]], read, (), define, True)])
        if kind == PARENT:
            return iter([load(parents[of][0], parents[of][1], read, (), define, True)])
        return read(files[of], kind)

    stream = b"".join(read(files[each], BUFFER) if type(each) is int else each for each in pieces)
    return loads(stream, define, is_nested, (loaded(*part) for part in parts))


def loads(
    stream: bytes, define: Define | None, is_nested: bool = False, buffers: Iterable[Any] = ()
) -> Any:
    if not (define and _SETS_CLASS_BYTES in stream):
        return pickle.loads(stream, buffers=buffers)
    unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
    unpickler.define = lambda kind, state: define(kind, state, is_nested)
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    define: Callable[[type, Any], object]

    def find_class(self, module: str, name: str) -> Any:
        if name == _SETS_CLASS and module.startswith("cloudpickle."):
            return self.define
        return super().find_class(module, name)


def open_private(path: str, flags: int = 0) -> int:
    """For writing. Its owner can read and write it whatever the umask is."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, 0o600)
    return descriptor


def make_private_folder(path: str) -> bool:
    """False if it was there."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        return False
    with contextlib.suppress(OSError):  # a set-group-ID bit must stay, for the group's quota
        os.chmod(path, os.stat(path).st_mode | 0o700)
    return True


def read_file(path: str, kind: int, may_map: bool = False) -> Any:
    """Writing to the object never changes the file. With `may_map`, the file must not change."""
    with open(path, "rb") as file:
        if kind in (BYTES, OWN_BYTES):
            return file.read()
        if kind == TEXT:
            return file.read().decode(errors="surrogatepass")
        size = os.fstat(file.fileno()).st_size
        if kind == BUFFER and may_map and size >= _LEAST_MAPPED_BYTES and len(_maps) < _MOST_MAPS:
            try:
                mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
            except OSError:
                pass  # some file systems cannot
            else:
                _maps.add(mapped)
                return mapped
        data = _memory(size) if kind == BUFFER else bytearray(size)
        if file.readinto(data) != size:
            raise OSError(f"{path} has shrunk")
        return data


def _memory(size: int) -> bytearray | mmap.mmap:
    """Huge pages fill several times faster than small ones."""
    if size < 2 * _HUGE_PAGE_BYTES:
        return bytearray(size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
