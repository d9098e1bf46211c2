"""Pickles an object so that each big table in it gives the same bytes, whatever stands beside it.

A *table* is a container with many members. A pickler's dumps share its memo. So the tables are
dumped first, each by itself, and the object's own dump then only refers to them.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from pilot.client import pickling
from pilot.values.pickles import ATOMS, INLINE_BYTES, PROTOCOL, Cutter

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LEAST_MEMBERS = (1000, 50)  # the second is tried if the first leaves too much
_WITHOUT_STATE = (type, FunctionType, BuiltinFunctionType, CodeType, ModuleType)


class _Unsuitable(BaseException):
    """This way to pickle the object is given up. No `__reduce__` is to catch it."""


class _SmallCutter(Cutter):
    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > INLINE_BYTES:
            raise _Unsuitable


class Pickler(pickling.Pickler):
    def __init__(self, cutter: Cutter) -> None:
        super().__init__(cutter, PROTOCOL, cutter.keeps_in_band)
        self.cutter = cutter


def pickled(make: Callable[[Cutter], Pickler], value: object, members: Sequence[object]) -> Cutter:
    """If the value is large, these members of it get a dump each too, after the tables."""
    try:
        return _dumped(make(_SmallCutter()), [value])
    except _Unsuitable:
        pass
    for least in _LEAST_MEMBERS:
        with contextlib.suppress(_Unsuitable):
            tables, others = _survey(make(_SmallCutter()), value, least)
            pickler = make(Cutter())
            _dump_apart(pickler, _lasting(tables), others)
            return _dumped(pickler, [*members, value])
    return _dumped(make(Cutter()), [*members, value])


def _dumped(pickler: Pickler, values: Sequence[object]) -> Cutter:
    for value in values:
        pickler.dump(value)
        pickler.cutter.cut()
    return pickler.cutter


def _survey(pickler: Pickler, value: object, least: int) -> tuple[list[Any], dict[int, object]]:
    """The tables that pickling meets, and by their ids the objects with a state outside them."""
    tables: dict[int, object] = {}
    others: dict[int, object] = {}

    def persistent_id(met: Any) -> int | None:
        kind = type(met)
        if issubclass(kind, _CONTAINERS) and len(met) >= least:
            tables[id(met)] = met
            return 0
        if not (kind in ATOMS or kind in _CONTAINERS or issubclass(kind, _WITHOUT_STATE)):
            others[id(met)] = met
        return None

    pickler.persistent_id = persistent_id
    pickler.dump(value)
    return list(tables.values()), others


def _lasting(tables: list[Any]) -> list[Any]:
    """Leaves out those that a `__reduce__` has made, since it will make new ones. Longest first."""
    tables.append([])
    counts = [sys.getrefcount(table) for table in tables]
    lasting = (table for table, count in zip(tables, counts, strict=True) if count > counts[-1])
    return sorted(lasting, key=len, reverse=True)


def _dump_apart(pickler: Pickler, tables: Sequence[object], others: dict[int, object]) -> None:
    """A table may lead back to its owner, whose `__setstate__` would then find it half filled."""
    usual = pickler.reducer_override

    def reducer_override(met: object) -> Any:
        if id(met) in others:
            raise _Unsuitable
        return usual(met)

    pickler.__dict__["reducer_override"] = reducer_override
    try:
        _dumped(pickler, tables)
    finally:
        del pickler.__dict__["reducer_override"]
