"""Digests of what workers get by importing the user's modules.

A worker imports a module afresh, so what this program does to its globals never gets there. A
global therefore counts by the statements that make it. It also counts by its value when first met,
which shows what the import has read or registered, unless the statements alone tell that value.
"""

import hashlib
import itertools
import marshal
import pkgutil
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import ClassVar, NamedTuple

from pilot.client.fingerprints.bytecode import Chain
from pilot.client.fingerprints.source import Source, Statement, absolute, own_spec
from pilot.client.fingerprints.walk import Walk
from pilot.client.own_modules import OwnModules, Stamp, globals_of, own_file, stamp_of

# With these, code can reach any global of its module.
_REFLECTION = frozenset(("globals", "eval", "exec"))
_MODULES = ("sys", "modules")
_SETTERS = frozenset(("globals", "vars", "locals", "exec", "setattr", "__dict__"))
# Functions whose answer in a worker has nothing to do with the one here.
_OF_THE_PROCESS = frozenset(
    (
        *("time", "time_ns", "perf_counter", "monotonic", "process_time", "now", "today"),
        *("getpid", "gethostname", "uuid4", "urandom", "mkdtemp", "TemporaryDirectory"),
    )
)
_EFFECTS = ("",)  # as a chain: what importing a module does besides making its globals
_REST_PER_CHECK = 20  # files are checked for at most a twentieth of the time

# A module and a chain in it. An empty chain is all its globals, and None is its source alone.
_Target = tuple[str, Chain | None]


class _Part(NamedTuple):
    digest: bytes  # empty if it adds nothing by itself
    leads_to: list[_Target]


class ImportedCode:
    """The user's modules since the last reload, which gives later calls fresh processes.

    After a mere edit, warm processes run the old code and fresh ones the new. Whatever the edit
    reaches then counts by both versions, so that no later run takes such a result for its own.
    """

    _latest: ClassVar["ImportedCode | None"] = None

    def __init__(self) -> None:
        self._modules = OwnModules()
        self._values: dict[tuple[str, str], _Part] = {}
        self._versions = [_Version(self._values)]
        self._path = sys.path[:]
        self._next_check = 0.0

    @classmethod
    def current(cls) -> "ImportedCode":
        if cls._latest is None or cls._latest._modules.was_reloaded():
            cls._latest = cls()
        cls._latest._look_for_edits()
        return cls._latest

    @property
    def version(self) -> object:
        return self._versions[-1]

    def digest(self, module: str, chain: Chain | None) -> bytes:
        """Of a target and all that it leads to. Nothing of a library counts."""
        digests = (each.digest(module, chain) for each in self._versions)
        return b"".join(digest for digest, _ in itertools.groupby(digests))

    def _look_for_edits(self) -> None:
        if (began := time.monotonic()) < self._next_check and self._path == sys.path:
            return
        self._path = sys.path[:]
        if self._versions[-1].is_outdated():
            self._versions.append(_Version(self._values))
        now = time.monotonic()
        self._next_check = now + min((now - began) * _REST_PER_CHECK, 1.0)


class _Version:
    """The modules as they were when first read. It remembers all that it has worked out."""

    def __init__(self, values: dict[tuple[str, str], _Part]) -> None:
        self._values = values
        self._sources: dict[str, Source | None] = {}
        self._stamps: dict[str, Stamp] = {}
        self._found: dict[str, str | None] = {}  # each module's file, if it has one
        self._parts: dict[_Target, _Part] = {}
        self._digests: dict[_Target, bytes] = {}
        self._used_by_imports: tuple[int, set[str]] = (0, set())

    def is_outdated(self) -> bool:
        return any(stamp_of(path) != stamp for path, stamp in self._stamps.copy().items()) or any(
            _path_of(own_spec(module)) != path for module, path in self._found.copy().items()
        )

    def digest(self, module: str, chain: Chain | None) -> bytes:
        if (digest := self._digests.get((module, chain))) is None:
            targets: list[_Target] = [(module, chain)]
            seen, digests = set(targets), set()
            for target in targets:
                if (part := self._parts.get(target)) is None:
                    part = self._parts[target] = self._part(*target)
                digests.add(part.digest)
                targets += (new := set(part.leads_to) - seen)
                seen |= new
            digest = self._digests[module, chain] = _digest(sorted(digests - {b""}))
        return digest

    def _source(self, module: str) -> Source | None:
        if module not in self._sources:
            package = module.rpartition(".")[0]
            parent = self._source(package) if package else None
            may_be_own = not package or bool(parent and parent.folders)
            spec = own_spec(module) if may_be_own else None
            if path := _path_of(spec):
                self._stamps[path] = stamp_of(path)
            if spec or (may_be_own and module not in sys.modules):
                self._found[module] = path
            self._sources[module] = Source(module, spec) if spec else None
        return self._sources[module]

    def _part(self, module: str, chain: Chain | None) -> _Part:
        package = module.rpartition(".")[0]
        if (source := self._source(module)) is None:
            return _Part(b"", [(package, None)] if package and chain is None else [])
        if chain is None:
            return self._all_source(module, source)
        if chain == _EFFECTS:
            digests = [source.opaque] * bool(source.opaque) + [s.digest for s in source.effects]
            others = [(other, _EFFECTS) for other in (package, *source.imported) if other]
            leads_to = [*others, *_used_by(source.effects, module, source)]
            return _Part(_digest(module, digests) if digests else b"", leads_to)
        if not chain:
            names = {*source.makers, *source.aliases} - {"*"}
            inner = (f"{module}.{each.name}" for each in pkgutil.iter_modules(source.folders))
            stars = source.aliases.get("*", ())
            leads_to = [(module, _EFFECTS), *((module, (name,)) for name in names), *stars]
            return _Part(b"", [*leads_to, *((each, None) for each in inner)])
        name, rest = chain[0], chain[1:]
        part = self._global(module, source, name)
        leads_to = [(module, _EFFECTS), *part.leads_to]
        leads_to += ((other, start + rest) for other, start in source.aliases.get(name, ()))
        leads_to += ((other, chain) for other, _ in source.aliases.get("*", ()))
        if source.folders:
            leads_to.append((f"{module}.{name}", rest))
        if name == "__dict__":
            leads_to.append((module, ()))
        elif "__getattr__" in source.makers and name not in source.makers:
            leads_to.append((module, ("__getattr__",)))
        return _Part(part.digest, leads_to)

    def _all_source(self, module: str, source: Source) -> _Part:
        """For a module that this program need not have loaded. Only plain functions may move."""
        movable = [each for each in source.statements if source.is_movable(each)]
        fixed = [each.digest for each in source.statements if each not in movable]
        inner = (name for each in source.statements for name in each.uses[1])
        others = [module.rpartition(".")[0], *source.imported]
        others += (absolute(name, source.package) for name in inner)
        digests = fixed, sorted(each.digest for each in movable), sorted(source.aliases.items())
        return _Part(_digest(module, source.opaque, digests), [(o, None) for o in others if o])

    def _global(self, module: str, source: Source, name: str) -> _Part:
        makers, aliases = source.makers.get(name, []), source.aliases.get(name, [])
        leads_to = list(_used_by(makers, module, source))
        digests = [each.digest for each in makers]
        names = globals_of(sys.modules.get(module))
        if name not in source.makers and not aliases:
            stars = source.aliases.get("*", ())
            digests += (other.encode() for other, _ in stars if not self._source(other))
        if name in names and self._counts_by_value(source, name, names[name]):
            if (value := self._values.get((module, name))) is None:
                value = self._values[module, name] = _value(names[name])
            digests.append(value.digest)
            leads_to += value.leads_to
        digest = _digest(module, name, digests, aliases) if digests or aliases else b""
        return _Part(digest, leads_to)

    def _counts_by_value(self, source: Source, name: str, value: object) -> bool:
        if name not in source.makers:
            if name in source.aliases or isinstance(value, ModuleType) or name.startswith("__"):
                return False
            if source.opaque:
                return False
        if not source.starts_plain(name):
            return not all(each.calls_any(_OF_THE_PROCESS) for each in source.makers[name])
        used = self._words_used_by_imports()
        return name in used or not _SETTERS.isdisjoint(source.mentions[""])

    def _words_used_by_imports(self) -> set[str]:
        """Every name that code may touch while the user's modules are imported, and some more."""
        loaded = [name for name, each in sys.modules.copy().items() if own_file(name, each)]
        if self._used_by_imports[0] != len(loaded):
            mentions = [source.mentions for source in map(self._source, loaded) if source]
            words, new = set(), {""}
            while new:
                words |= new
                new = {w for each in mentions for key in new & each.keys() for w in each[key]}
                new -= words
            self._used_by_imports = len(loaded), words
        return self._used_by_imports[1]


def _path_of(spec: ModuleSpec | None) -> str | None:
    return spec.origin if spec and spec.has_location else None


def _value(value: object) -> _Part:
    def note(module: str, chain: Chain | None) -> bytes:
        leads_to.append((module, chain))
        return b""

    leads_to: list[_Target] = []
    try:
        return _Part(Walk(note, imported=value).digest(value), leads_to)
    except Exception:  # nothing requires that it can be pickled
        return _Part(b"", leads_to)


def _used_by(statements: Iterable[Statement], module: str, source: Source) -> Iterator[_Target]:
    for statement in statements:
        chains, imports = statement.uses
        for chain in chains:
            yield module, chain
            if chain[0] in _REFLECTION or chain[-1] == "__subclasses__" or chain == _MODULES:
                yield module, ()
        yield from ((absolute(name, source.package), None) for name in imports)


def _digest(*fields: object) -> bytes:
    return hashlib.sha256(marshal.dumps(fields, 2)).digest()  # type: ignore[arg-type]
