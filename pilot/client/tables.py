"""Pickles an object so that each big table in it gives the same bytes, whatever stands beside it.

A *table* is a container with many members. A pickler's dumps share its memo. So the tables are
dumped first, each by itself, and the object's own dump then only refers to them.
"""

import contextlib
import operator
import pickle
import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from pilot.client import pickling
from pilot.values.pickles import ATOMS, INLINE_BYTES, PROTOCOL, Cutter

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LEAST_MEMBERS = (1000, 50)  # the second is tried if the first leaves too much
_HOOKS = ("__setstate__", "__hash__", "__reduce__", "__reduce_ex__")
_REFERENCE_BYTES = 17  # of a dump that only refers to an earlier one's object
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


def pickled(make: Callable[[Cutter], Pickler], value: object, members: Sequence[object]) -> Pickler:
    """If the value is large, these members of it get a dump each too, after the tables."""
    try:
        return _dumped(make(_SmallCutter()), [value])
    except _Unsuitable:
        pass
    for least in _LEAST_MEMBERS:
        # In another order than pickle's own, a chain of objects may be too deep.
        with contextlib.suppress(_Unsuitable, pickle.PicklingError, RecursionError):
            tables, others = _survey(make(_SmallCutter()), value, least)
            return _dumped(_dumped_apart(make, _lasting(tables), others), [*members, value])
    return _dumped(make(Cutter()), [*members, value])


def _dumped(pickler: Pickler, values: Sequence[object]) -> Pickler:
    for value in values:
        pickler.dump(value)
        pickler.cutter.cut()
    return pickler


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
    """Leaves out those that a `__reduce__` has made, since it will make new ones."""
    tables.append([])
    counts = [sys.getrefcount(table) for table in tables]
    return [table for table, count in zip(tables, counts, strict=True) if count > counts[-1]]


def _dumped_apart(
    make: Callable[[Cutter], Pickler], tables: list[Any], others: dict[int, object]
) -> Pickler:
    """The longest comes first if it may, since a dump's bytes depend on what came before it."""
    longest_first = sorted(tables, key=len, reverse=True)
    if any(map(operator.is_not, tables, longest_first)):
        with contextlib.suppress(_Unsuitable):
            return _dumped_in_turn(make(Cutter()), longest_first, others, is_reordered=True)
    return _dumped_in_turn(make(Cutter()), tables, others, is_reordered=False)


def _dumped_in_turn(
    pickler: Pickler, tables: list[Any], others: dict[int, object], is_reordered: bool
) -> Pickler:
    """No `__setstate__` or `__hash__` may find half made what pickle's own order has finished.

    So no table may lead back to its owner. If its members have such code, it may not lead to a
    later table either, nor be out of turn.
    """
    usual = pickler.reducer_override
    has_code: dict[type, bool] = {}
    is_out_of_turn = is_reordered

    def reducer_override(met: object) -> Any:
        if (kind := type(met)) not in has_code:
            has_code[kind] = any(type(getattr(kind, e, None)) is FunctionType for e in _HOOKS)
        if id(met) in others or (is_reordered and has_code[kind]):
            raise _Unsuitable
        return usual(met)

    pickler.__dict__["reducer_override"] = reducer_override
    try:
        for table in tables:
            before = pickler.cutter.size
            _dumped(pickler, [table])
            is_out_of_turn |= pickler.cutter.size - before <= _REFERENCE_BYTES
    finally:
        del pickler.__dict__["reducer_override"]
    if is_out_of_turn and any(has_code.values()):
        raise _Unsuitable
    return pickler
