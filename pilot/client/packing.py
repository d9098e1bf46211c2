"""Calls into `Packed` records, and results out of them. Large parts become stored values.

A call's body is a pickle of (the function's body, how many of the call's values are the function's,
whether it may be kept, the body of its arguments and keywords). A failed call's result loads as
`pilot.client.pickling` describes. `pilot.values.pickles` says what a body is.
"""

import marshal
import operator
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import cloudpickle

from pilot.client import pickling, sent_classes, tables
from pilot.client.errors import CallFailed
from pilot.client.function_parts import parts_of
from pilot.client.own_modules import globals_of, latest_import
from pilot.client.session import Session
from pilot.model.errors import Refused
from pilot.protocol.calls import Packed, StoredValue
from pilot.protocol.views import CallResult
from pilot.values import files, pickles
from pilot.values.writer import LeaseWriter

T = TypeVar("T", covariant=True)

_SHARED_BYTES = 1024  # a shorter body costs less than its file would
_REMEMBERED_FUNCTIONS = 256
_MARSHAL_VERSION = 2  # the bytes of later ones vary with the counts of references
_MOST_ARGUMENTS = 32  # that are looked at one by one


class NotInACall(pickle.PicklingError):
    """A future or a `Value` is pickled, but not by a `Packer`."""


class Parent:
    """A future of pq's. Anywhere in a call, it stands for its result."""

    _identity = b""  # if its executor has a key

    def __reduce__(self) -> NoReturn:
        raise NotInACall(
            "A future can only be pickled as part of a call to an executor of pq's. "
            "Use its result() here."
        )


class Value(Generic[T]):
    """What `Client.put` returns. Anywhere in a call, it stands for the object that was put."""

    def __init__(self, session: Session, lease: str, value: T) -> None:
        """Stores the value in the folder of a lease that the caller has taken."""
        self._root = session.folder.values
        writer = self._writer = LeaseWriter(self._root, lease)  # others link to what it knows
        contents = _Contents(writer)
        body = contents.body_from(contents.pickled(value))
        if contents.parents:
            raise Refused(
                "A future cannot be put. Pass it to the call itself, or put its result()."
            )
        self._body = contents.as_file(body) if len(body) > _SHARED_BYTES else body
        self._values = tuple(contents.values)
        writer.sync()
        if not all(files.is_there(self._root, each) for each in self._values):
            raise Refused(f"The value could not be stored in {self._root}. Check its disk.")

    def __reduce__(self) -> NoReturn:
        raise NotInACall(
            "What `put` returns can only be pickled as part of a call to an executor of pq's. "
            "Use the object itself here."
        )

    def __copy__(self) -> "Value[T]":
        return self

    def __deepcopy__(self, memo: object) -> "Value[T]":
        return self

    def _load(self, define: pickles.Define = sent_classes.define) -> T:
        """A fresh copy of the object."""
        read = partial(_read, self._root)
        try:
            loaded: T = pickles.load(self._body, self._values, read, define=define)
        except _Unreadable as error:
            raise Refused(f"A value that was put is lost: {error}. Put it again.") from None
        return loaded

    def _adopted_by(self, writer: LeaseWriter) -> list[StoredValue]:
        try:
            return [writer.adopt(self._root, each) for each in self._values]
        except Refused:
            if all(files.is_there(self._root, each) for each in self._values):
                raise
        raise Refused(
            f"A value that was put is gone from {self._root}, as happens once its client has "
            "closed or has long been away. Put it again."
        )


class PackedCall(NamedTuple):
    body: bytes
    values: tuple[StoredValue, ...]
    parents: tuple[Parent, ...]
    is_one: bool = False  # the function and the arguments share an object


class PackedFunction(NamedTuple):
    body: bytes
    values: tuple[StoredValue, ...]
    parents: tuple[Parent, ...]
    may_keep: bool
    carrier: "_Carrier | None"


class _KnownPickle(NamedTuple):
    parts: list[object]  # see `parts_of`
    imports: object
    packed: PackedFunction

    def holds_for(self, parts: list[object], imports: object) -> bool:
        is_alike = len(parts) == len(self.parts) and imports == self.imports
        return is_alike and all(map(operator.is_, parts, self.parts))


class Packer:
    """Packs the calls of one lease. Any number of threads may share it."""

    def __init__(self, session: Session, lease: str) -> None:
        self._writer = LeaseWriter(session.folder.values, lease)
        self._functions: dict[int, None] = {}  # the hashes of the bodies that have been sent
        self._known_pickles: dict[object, _KnownPickle] = {}

    def function(self, function: Callable[..., Any]) -> PackedFunction:
        """A loop of submits pickles its function once, if nothing in that can have changed."""
        parts, imports = parts_of(function), latest_import()  # a pickle names loaded submodules
        known = self._known_pickles.get(function) if parts else None
        if known and parts and known.holds_for(parts, imports):
            return known.packed
        packed = self._pickled(function)
        if parts and not packed.values:
            known = _KnownPickle(parts, imports, packed)
            if known.holds_for(parts_of(function) or [], latest_import()):  # threads may edit it
                if len(self._known_pickles) >= _REMEMBERED_FUNCTIONS:
                    self._known_pickles.clear()
                self._known_pickles[function] = known
        return packed

    def _pickled(self, function: Callable[..., Any]) -> PackedFunction:
        contents = _Contents(self._writer)
        pickler = contents.pickled(function)
        body = contents.body_from(pickler)
        # Each call has its own copy of a future's result or a put, also as a global.
        is_plain = pickling.may_keep(function)
        may_keep, values = is_plain and not contents.has_stand_ins, tuple(contents.values)
        carrier = None if is_plain else _Carrier(function, pickler)
        return PackedFunction(body, values, contents.all_parents(), may_keep, carrier)

    def call(
        self, function: PackedFunction, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> PackedCall:
        """Once this returns, the caller may change its objects."""
        body, values, parents, may_keep, carrier = function
        is_repeated = len(body) > _SHARED_BYTES and self._has_come_before(body)
        is_simple = not keywords and len(arguments) <= _MOST_ARGUMENTS
        is_simple = is_simple and all(map(pickles.is_small_atom, arguments))
        given = pickle.dumps((arguments, {})) if is_simple else b""
        if is_repeated or not is_simple:
            contents = _Contents(self._writer, values, parents)
            body = contents.as_file(body) if is_repeated else body
            each = (*arguments[:_MOST_ARGUMENTS], *list(keywords.values())[:_MOST_ARGUMENTS])
            if not given:
                pickler = contents.pickled((arguments, dict(keywords)), each)
                if carrier and carrier.shares_with(pickler):
                    return self._as_one(carrier.function, arguments, keywords, each)
                given = contents.body_from(pickler)
            values, parents = tuple(contents.values), contents.all_parents()
        call = pickle.dumps((body, len(function.values), may_keep, given))
        return PackedCall(call, values, parents)

    def wait_until_stored(self) -> None:
        """Returns once the values of all calls packed so far are safe on the server's disk."""
        self._writer.sync()

    def _as_one(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        members: Sequence[object],
    ) -> PackedCall:
        """In `submit(graph.remove, node)`, the node must arrive as that graph's own."""
        contents, whole = _Contents(self._writer), partial(function, *arguments, **keywords)
        body = contents.body_from(contents.pickled(whole, (function, *members)))
        call = pickle.dumps((body, len(contents.values), False, pickle.dumps(((), {}))))
        return PackedCall(call, tuple(contents.values), contents.all_parents(), is_one=True)

    def _has_come_before(self, body: bytes) -> bool:
        """A function is stored from its second call on, so that one-off closures make no files."""
        if hash(body) in self._functions:
            return True
        if len(self._functions) >= _REMEMBERED_FUNCTIONS:
            self._functions.clear()
        self._functions[hash(body)] = None
        return False


class _Carrier:
    """A function that carries data, such as a bound method."""

    def __init__(self, function: Callable[..., Any], pickler: tables.Pickler) -> None:
        self.function, self._pickler = function, pickler

    def shares_with(self, other: tables.Pickler) -> bool:
        """Whether both picklers have met some mutable object."""
        own = self._mutables
        return bool(own) and not own.keys().isdisjoint(other.memo.copy())

    @cached_property
    def _mutables(self) -> dict[int, object]:
        met = self._pickler.memo.copy()
        kinds = {type(each) for _, each in met.values()}
        mutable = {kind for kind in kinds if not pickling.is_immutable(kind)}
        return {key: each for key, (_, each) in met.items() if type(each) in mutable}


class _Contents:
    """The values and parents of one call or put, which its bodies refer to by their places."""

    def __init__(
        self,
        writer: LeaseWriter,
        values: Sequence[StoredValue] = (),
        parents: Sequence[Parent] = (),
    ) -> None:
        self._writer = writer
        self.values = {value: place for place, value in enumerate(values)}
        self.parents = {id(parent): (place, parent) for place, parent in enumerate(parents)}
        self.has_stand_ins = False

    def all_parents(self) -> tuple[Parent, ...]:
        return tuple(parent for _, parent in self.parents.values()) if self.parents else ()

    def pickled(self, value: object, members: Sequence[object] = ()) -> tables.Pickler:
        """If it is large, its tables and then these members of it are pickled one by one."""
        return tables.pickled(partial(_Pickler, self), value, members)

    def body_from(self, pickler: tables.Pickler) -> bytes:
        return pickler.cutter.body(self._store)

    def as_file(self, body: bytes) -> bytes:
        return pickles.stored_body(self._store([body]))

    def part_for(self, stand_in: "Parent | Value[Any]") -> pickles.Part:
        self.has_stand_ins = True
        if isinstance(stand_in, Parent):
            place, _ = self.parents.setdefault(id(stand_in), (len(self.parents), stand_in))
            return pickles.PARENT, place
        places = [self._place_of(value) for value in stand_in._adopted_by(self._writer)]
        return pickles.NESTED, (stand_in._body, places)

    def _store(self, chunks: pickles.Chunks) -> int:
        return self._place_of(self._writer.store(chunks))

    def _place_of(self, value: StoredValue) -> int:
        return self.values.setdefault(value, len(self.values))


class _Pickler(tables.Pickler):
    def __init__(self, contents: _Contents, cutter: pickles.Cutter) -> None:
        super().__init__(cutter)
        self._contents = contents

    def reducer_override(self, value: object) -> Any:
        if type(value) is FunctionType:
            if value in _OF_CLOUDPICKLE:
                return NotImplemented
        elif type(value) is CodeType:
            try:  # much quicker than field by field; the runner's Python is of the same version
                return marshal.loads, (marshal.dumps(value, _MARSHAL_VERSION),)
            except ValueError:
                pass  # some tool has put an object among its constants
        elif issubclass(type(value), type):
            sent_classes.note(value, _mark_of)  # type: ignore[arg-type]
        elif isinstance(value, _STAND_INS):
            return self.cutter.reduced_to(self._contents.part_for(value))
        elif _is_strided_array(value):
            # Only a contiguous array is pickled as a buffer, which calls can share.
            return value.copy().__reduce_ex__(pickles.PROTOCOL)  # type: ignore[attr-defined]
        return super().reducer_override(value)


_STAND_INS = (Parent, Value)
# Every function's pickle names several of these. cloudpickle is slow to see that they are imported.
_OF_CLOUDPICKLE = frozenset(
    each for each in vars(cloudpickle.cloudpickle).values() if type(each) is FunctionType
)


def _mark_of(value: object) -> bytes | None:
    """What tells a put or a future from others, if a class holds it."""
    if isinstance(value, Value):
        return b"".join([value._body, *(each.digest for each in value._values)])
    return (value._identity or os.urandom(16)) if isinstance(value, Parent) else None


def _is_strided_array(value: Any) -> bool:
    is_array = type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and not value.flags.forc and not value.dtype.hasobject


class _Unreadable(Exception):
    """A value's file is missing or damaged."""


def _read(root: str, value: StoredValue, kind: int) -> Any:
    path = files.path_of(root, value)
    try:
        data = pickles.read_file(path, pickles.BYTES if kind == pickles.TEXT else kind)
        if files.identify(value.lease, [data]) != value:
            raise files.Damaged(path)
    except OSError as error:
        raise _Unreadable(f"cannot read {path}: {error.strerror or error}") from None
    return data.decode(errors="surrogatepass") if kind == pickles.TEXT else data


def _loaded(session: Session, name: str, result: Packed) -> Any:
    read = partial(_read, session.folder.values)
    try:
        return pickles.load(result.body, result.values, read, define=sent_classes.define)
    except _Unreadable as error:
        raise CallFailed(f"The result of call {name} is lost: {error}.") from None
    except BaseException as error:
        raise CallFailed(
            f"Call {name} returned a value that cannot be unpickled here: {error!r}."
        ) from error


def expect_own_classes() -> None:
    """Another run's results are then instances of this script's classes, where those are equal."""
    for each in [*globals_of(sys.modules.get("__main__")).values()]:
        if issubclass(type(each), type):
            sent_classes.note(each, _mark_of)


def value_of(session: Session, job: int, task: int, result: Packed) -> Any:
    """What a finished call returned. Raises `CallFailed` if that cannot be read."""
    return _loaded(session, f"{job}.{task}", result)


def failure_of(session: Session, job: int, row: CallResult) -> BaseException:
    """What a failed call raised if possible, else a `CallFailed`. Its value is a `Packed`."""
    try:
        return pickling.failure_of(
            job,
            row,
            lambda value: _loaded(session, f"{job}.{row.task}", Packed.read(value)),
            partial(pickles.loads, define=sent_classes.define),
        )
    except CallFailed as error:
        return CallFailed(f"{error} It had raised {row.message}")
