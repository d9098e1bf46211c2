"""Lets calls see what the initializer has put in the globals and classes of the driver's script.

Each pickle of such a function brings its own globals, with the driver's values. So the names that
the initializer has set or changed are put into all of them, and from then on belong to the process.
"""

import dis
import pickle
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from . import runner_definitions

_UNCHANGING = (str, bytes, int, float, type(None))
_ABSENT = object()


class InitializedNames:
    """Make it before the initializer is unpickled."""

    def __init__(self) -> None:
        self._arrivals = runner_definitions.record_arrivals()
        self._of_modules: dict[str, dict[str, Any]] = {}  # by the module's name
        self._of_classes: dict[type, dict[str, Any]] = {}
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()  # that have them

    def initialize(self, initializer: Callable[..., object], arguments: Sequence[Any]) -> None:
        functions = [each for each in self._arrivals if isinstance(each, FunctionType)]
        modules = {id(each.__globals__): _Snapshot(each.__globals__) for each in functions}
        classes = {each: _Snapshot(vars(each)) for each in self._arrivals if isinstance(each, type)}
        for each in functions:  # `COUNT = 0` counts even if that is the driver's value too
            modules[id(each.__globals__)].assigned |= _assigned_globals(each.__code__)
        initializer(*arguments)
        for snapshot in modules.values():
            if changes := snapshot.changes():
                self._of_modules.setdefault(snapshot.names.get("__name__", ""), {}).update(changes)
        changed = ((kind, snapshot.changes()) for kind, snapshot in classes.items())
        self._of_classes = {kind: changes for kind, changes in changed if changes}

    def give(self) -> None:
        """Once a call has been unpickled."""
        for kind, attributes in self._of_classes.items():
            for name, _ in _rebound(attributes, vars(kind)):
                setattr(kind, name, attributes[name])
        for each in [each for each in self._arrivals if isinstance(each, FunctionType)]:
            if shared := self._of_modules.get(each.__globals__.get("__name__", "")):
                each.__globals__.update(shared)
                self._functions.add(each)
        self._arrivals.clear()

    def take_back(self) -> None:
        """Once it has run, since it may have given those names other values."""
        for kind, shared in self._of_classes.items():
            shared.update(_rebound(shared, vars(kind)))
        if not self._of_modules:
            return
        namespaces = {id(each.__globals__): each.__globals__ for each in self._functions}.values()
        for module, shared in self._of_modules.items():
            own = [names for names in namespaces if names.get("__name__", "") == module]
            if changes := dict(pair for names in own for pair in _rebound(shared, names)):
                for names in shared, *own:
                    names.update(changes)


def _rebound(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [
        (name, now[name]) for name, value in before.items() if now.get(name, value) is not value
    ]


def _assigned_globals(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"}


class _Snapshot:
    """A name that the initializer only reads must go on following the driver's value."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self.names, self._values = names, dict(names)
        self.assigned: set[str] = set()
        self._checksums = {name: _checksum(names[name]) for name in _ordinary(names)}

    def changes(self) -> dict[str, Any]:
        return {name: self.names[name] for name in _ordinary(self.names) if self._differs(name)}

    def _differs(self, name: str) -> bool:
        value, before = self.names[name], self._checksums.get(name)
        if name in self.assigned or value is not self._values.get(name, _ABSENT):
            return True
        return before is not None and _checksum(value, most_bytes=before[0]) != before


def _ordinary(names: Mapping[str, Any]) -> list[str]:
    return [name for name in names if not (name.startswith("__") and name.endswith("__"))]


def _checksum(value: object, most_bytes: float = float("inf")) -> tuple[int, int] | None:
    """The size and CRC of its pickle. None if it has none, or a larger one, such as a model's."""
    file = _Summing(most_bytes)
    try:
        if not isinstance(value, _UNCHANGING):
            _DataPickler(file).dump(value)
    except Exception:
        return None
    return file.size, file.crc


class _DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """An object has not changed just because its methods use a global that has."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, FunctionType | type) and value is not int:
            return int, (id(value),)
        return super().reducer_override(value)


class _Summing:
    def __init__(self, most_bytes: float) -> None:
        self.size, self.crc, self._most_bytes = 0, 0, most_bytes

    def write(self, data: Any) -> None:
        data = data if type(data) is bytes else pickle.PickleBuffer(data).raw()
        self.size += len(data)
        if self.size > self._most_bytes:
            raise OverflowError
        self.crc = zlib.crc32(data, self.crc)
