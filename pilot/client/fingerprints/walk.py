"""The digest of a value, from all that a pickle of it would carry and nothing of this process.

Each object's digest is the hash of its parts: atoms as they are, other objects by their digests.
A mutable object that is met again counts by the place where it was first met. That ends cycles,
and tells `[a, a]` from `[a, copy(a)]`.
"""

import contextlib
import enum
import functools
import hashlib
import itertools
import marshal
import pickle
import sys
import typing
import weakref
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from pilot.client import pickling
from pilot.client.fingerprints import libraries
from pilot.client.fingerprints.bytecode import Chain, summary_of
from pilot.client.fingerprints.libraries import Buffers
from pilot.client.fingerprints.source import absolute
from pilot.client.own_modules import globals_of, is_own
from pilot.values import generators

Parts = Iterable[object]
# The digest of a chain in a module, of all of the module's globals for (), or its source for None.
Importer = Callable[[str, Chain | None], bytes]

_ATOMS = frozenset((type(None), bool, int, float, complex, str))
_BUILT_IN = frozenset((tuple, list, dict, set, frozenset, bytes, FunctionType, type))
_FORMAT = 2  # the last of marshal's that shows neither sharing nor interning
_SLICE = 1 << 14
_SORTING_DEPTHS = (3, 6, 12)
_DEEPEST = 200_000
# A place is the numbers of the parts that lead to it, as digits of one number modulo a prime.
_PLACE_FACTOR, _PLACES = 0x9E3779B97F4A7C15, 2**127 - 1
MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_NOTHING = object()

_SENT, _OWN, _LIBRARY = "sent", "own", "library"  # how a module's contents get to a worker


class Walk:
    """Digests one value. `imported` is that value, if a worker gets it by an import."""

    def __init__(
        self,
        importer: Importer,
        stand_in: Callable[[object], bytes | None] = lambda _: None,
        imported: object = _NOTHING,
        follows_globals: bool = True,
    ) -> None:
        self._follows_globals = follows_globals
        self._importer, self._stand_in, self._imported = importer, stand_in, imported
        self._met: MutableMapping[int, bytes] = {}  # what stands for each object from now on
        self._kept: list[object] = []  # so that no id is used twice
        self._mutables = 0
        self._depth = _DEEPEST

    def digest(self, value: object) -> bytes:
        met = self._met
        stack: list[tuple[Iterator[tuple[int, object]], Any, object, int, int]] = []
        parts: Iterator[tuple[int, object]] = enumerate((value,))
        hasher, holder, before, place = hashlib.sha256(), value, 0, self._depth
        while True:
            for number, part in parts:
                kind = type(part)
                if kind in _ATOMS:
                    hasher.update(marshal.dumps(part, _FORMAT))  # type: ignore[arg-type]
                elif kind is Buffers:
                    hasher.update(b"*" + part.digest())  # type: ignore[attr-defined]
                elif known := met.get(id(part)):
                    hasher.update(known)
                elif len(stack) < self._depth:
                    stack.append((parts, hasher, holder, before, place))
                    holder, before, hasher = part, self._mutables, hashlib.sha256()
                    place = (place * _PLACE_FACTOR + number + 1) % _PLACES
                    parts = enumerate(self._enter(part, place))
                    break
                elif self._depth == _DEEPEST:
                    raise RecursionError(f"A {kind.__name__} is nested without end.")
            else:
                if not stack:
                    return hasher.digest()
                digest = b"#" + hasher.digest()
                if self._is_constant(holder, before):
                    met[id(holder)] = digest
                    self._kept.append(holder)
                parts, hasher, holder, before, place = stack.pop()
                hasher.update(digest)

    def _is_constant(self, value: object, mutables_before: int) -> bool:
        """Whether a copy of the value is as good as the value itself."""
        kind = type(value)
        if kind is list or kind is dict:
            return False
        if issubclass(kind, (tuple, frozenset)):
            return self._mutables == mutables_before
        return pickling.is_immutable(kind)

    def _enter(self, value: Any, place: int) -> Parts:
        kind = type(value)
        if kind is tuple:
            return _sequence("tuple", value)
        if kind is bytes:
            return "bytes", Buffers([value])
        if kind is frozenset:
            return self._set("frozenset", value)
        if not issubclass(kind, tuple) or hasattr(value, "__dict__"):
            self._met[id(value)] = b"@%d;" % place
            self._kept.append(value)
            self._mutables += 1
        if kind not in _BUILT_IN and (stand_in := self._stand_in(value)) is not None:
            return "stand-in", stand_in
        if kind is list:
            return _sequence("list", value)
        if kind is dict:
            return itertools.chain(
                _sequence("keys", [*value]), _sequence("values", [*value.values()])
            )
        if kind is set:
            return self._set("set", value)
        if kind is FunctionType:
            return self._by_name(value, value.__qualname__) or self._function(value)
        if issubclass(kind, type):
            return self._by_name(value, value.__qualname__) or self._class(value)
        if issubclass(kind, ModuleType):
            return self._module(value, [()])
        return self._object(value)

    def _set(self, tag: str, members: Collection[object]) -> Parts:
        if _are_flat(members):
            return tag, Buffers(sorted(marshal.dumps(each, _FORMAT) for each in members))  # type: ignore[arg-type]
        if self._depth < _DEEPEST:
            return tag, Buffers(sorted(self._outline(each, self._depth - 2) for each in members))
        return tag, *self._sorted(list(members), _SORTING_DEPTHS)

    def _sorted(self, members: list[object], depths: tuple[int, ...]) -> Iterator[object]:
        """By what is near the top of each member, and by more where that is alike."""
        if len(members) == 1 or not depths:
            yield from members
            return
        alike: dict[bytes, list[object]] = {}
        for member in members:
            alike.setdefault(self._outline(member, depths[0]), []).append(member)
        for outline in sorted(alike):
            yield from self._sorted(alike[outline], depths[1:])

    def _outline(self, value: object, depth: int) -> bytes:
        """A digest of the upper levels, which leaves no trace in this walk."""
        walk = Walk(self._importer, self._stand_in, self._imported, self._follows_globals)
        walk._met, walk._depth = ChainMap({}, self._met), depth
        return walk.digest(value)

    def _by_name(self, value: object, name: str) -> Parts | None:
        """None unless a worker finds it under this name."""
        module = getattr(value, "__module__", "")
        if value is self._imported and _origin(module) == _OWN:
            return None
        if (origin := _origin(module)) == _SENT:
            return None
        chain = tuple(name.split("."))
        try:
            if functools.reduce(getattr, chain, sys.modules[module]) is not value:
                return None
        except Exception:
            return None
        if origin == _LIBRARY:
            return "named", module, name
        if self._imported is not _NOTHING and len(chain) > 1:
            return None  # such as a method, whose class would only name it again
        return "named", module, name, self._importer(module, chain)

    def _module(self, module: object, chains: Iterable[Chain]) -> Iterator[object]:
        names = globals_of(module)
        name = names.get("__name__", "")
        yield from ("module", name)
        if module is sys.modules.get("__main__"):
            return
        if (origin := _origin(name) if sys.modules.get(name) is module else _SENT) == _OWN:
            yield from (self._importer(name, chain) for chain in chains)
        elif origin == _SENT:
            yield from _by_key(names, lambda key: not key.startswith("__"))

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, names = function.__code__, function.__globals__
        summary, module = summary_of(code), names.get("__name__")
        origin = _origin(module) if globals_of(sys.modules.get(module or "")) is names else _SENT
        if module == "functools" and "registry" in vars(function):  # the rest is a cache
            yield from ("singledispatch", dict(vars(function)["registry"]))
            return
        if origin == _LIBRARY and (wrapped := self._wrapped_by_library(function)):
            yield from (function.__qualname__, *wrapped)
            return
        if libraries.is_seeded_hash(function):
            return
        yield from ("function", function.__name__, function.__qualname__)
        yield from (summary.digest, function.__doc__)
        yield from (function.__defaults__, function.__kwdefaults__, _annotations(function))
        yield from _by_key(vars(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._variable(name, _content(cell), summary.cells)
        if origin == _LIBRARY or not self._follows_globals:
            yield module
            return
        if origin == _OWN and self._imported is not _NOTHING:
            yield from (self._importer(names["__name__"], chain) for chain in summary.globals)
        else:
            for name in dict.fromkeys(chain[0] for chain in summary.globals):
                yield from self._variable(name, names.get(name, _NOTHING), summary.globals)
        for name in summary.imports:
            yield self._importer(absolute(name, names.get("__package__")), None)

    def _variable(self, name: str, value: object, chains: Iterable[Chain]) -> Parts:
        if value is _NOTHING:
            return ()
        if issubclass(type(value), ModuleType) and _is_imported(value):
            return name, *self._module(value, [each[1:] for each in chains if each[0] == name])
        return name, value

    def _class(self, kind: type) -> Iterator[object]:
        yield from ("class", kind.__module__, kind.__qualname__, type(kind), kind.__bases__)
        if not kind.__flags__ & MADE_AT_RUN_TIME:
            return
        names = {key: each for key, each in vars(kind).items() if key not in libraries.DERIVED}
        yield _annotations(kind)
        if "__dataclass_fields__" in names and str(kind.__doc__).startswith(f"{kind.__name__}("):
            del names["__doc__"]  # made from the reprs of the defaults
        yield from _by_key(names)

    def _object(self, value: Any) -> Parts:
        kind = type(value)
        if kind is MethodType:
            return "method", value.__func__, value.__self__
        if kind is CodeType:
            return "code", summary_of(value).digest
        if kind in (bytearray, memoryview, pickle.PickleBuffer):
            view = memoryview(value)
            whole = pickle.PickleBuffer(view).raw() if view.contiguous else view.tobytes()
            return kind.__name__, view.format, view.shape, view.c_contiguous, Buffers([whole])
        if kind is functools.partial:
            return "partial", value.func, value.args, vars(value), *_by_key(value.keywords)
        if kind is typing.TypeVar:
            return "TypeVar", value.__name__, value.__bound__, value.__constraints__
        if kind is weakref.ref:
            return "weak", value()
        if issubclass(kind, enum.Enum):
            own = _by_key(vars(value), lambda key: not (key[0] == key[-1] == "_"))
            return "member", kind, value._name_, value._value_, *own
        if generators.by_name(value):  # each process has its own
            return "global", kind
        family = _family_of(kind)
        if self._imported is not _NOTHING and not libraries.PER_PROCESS.isdisjoint(family):
            return "per process", kind
        if parts := libraries.PARTS.get(family[0]):
            with contextlib.suppress(AttributeError):  # another version has other attributes
                return family[0], *parts(value)
        if (wrapped := self._wrapped_by_library(value)) and _origin(kind.__module__) == _LIBRARY:
            return kind, *wrapped
        if issubclass(kind, set | frozenset | weakref.WeakSet):
            return (
                kind,
                getattr(value, "__dict__", None) if kind is not weakref.WeakSet else None,
                {*value},
            )
        return self._reduced(value)

    def _wrapped_by_library(self, wrapper: object) -> Parts:
        """In a module, the source shows a decorator's arguments, and the rest is its own state."""
        if self._imported is _NOTHING or "__wrapped__" not in (names := _attributes(wrapper)):
            return ()
        return "wrapped", names["__wrapped__"]

    def _reduced(self, value: Any) -> Parts:
        kind = type(value)
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:  # only an import can bring it to a worker
            return "unpicklable", kind, *_by_key(_attributes(value))
        if isinstance(recipe, str):
            own = _attributes(value)
            return self._by_name(value, recipe) or ("unnamed", kind, recipe, *_by_key(own))
        build, arguments, state, items, pairs, setter = (*recipe, None, None, None, None)[:6]
        if type(state) is dict:
            state = dict(state)  # that it is the object's own `__dict__` does not count
        rest = None if items is None else list(items), None if pairs is None else list(pairs)
        return "object", build, arguments, state, *rest, setter


_family_of: Callable[[Any], list[str]] = functools.lru_cache(maxsize=1024)(libraries.family_of)


def _origin(module: object) -> str:
    if not isinstance(module, str) or module not in sys.modules:
        return _SENT
    loaded = sys.modules[module]
    if loaded is sys.modules.get("__main__"):
        return _SENT
    for by_value in cloudpickle.list_registry_pickle_by_value():
        if f"{module}.".startswith(f"{by_value}."):
            return _SENT
    names = globals_of(loaded)
    if isinstance(path := names.get("__file__"), str):
        return _OWN if is_own(module, path) else _LIBRARY
    if folders := names.get("__path__"):
        return _OWN if any(is_own(module, folder) for folder in folders) else _LIBRARY
    if package := module.rpartition(".")[0]:
        return _origin(package)
    return _LIBRARY if names.get("__spec__") or not names else _SENT


def _is_imported(module: object) -> bool:
    name = globals_of(module).get("__name__", "")
    return sys.modules.get(name) is module and _origin(name) != _SENT


def _are_flat(items: Collection[Any]) -> bool:
    """Whether they are all atoms, or all tuples of atoms."""
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return kinds <= _ATOMS


def _sequence(tag: str, items: list[Any] | tuple[Any, ...]) -> Parts:
    if len(items) < 8 or not _are_flat(items):
        return itertools.chain((tag, len(items)), items)
    starts = range(0, len(items), _SLICE)
    return tag, None, Buffers(marshal.dumps(items[at : at + _SLICE], _FORMAT) for at in starts)


def _by_key(names: Any, counts: Callable[[str], bool] = lambda _: True) -> Iterator[object]:
    pairs = sorted((pair for pair in [*names.items()] if counts(pair[0])), key=lambda p: str(p[0]))
    yield len(pairs)
    yield from itertools.chain.from_iterable(pairs)


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(vars(value))
    except Exception:
        return {}


def _annotations(owner: Any) -> object:
    try:
        return dict(owner.__annotations__)
    except Exception:  # since Python 3.14 they are evaluated only now
        return None


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _NOTHING
