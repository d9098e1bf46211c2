"""Turns decoded msgpack into typed values, checked against their annotations."""

import math
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]

_INT_LIMIT = 2**63


class Malformed(Exception):
    """A message that does not have the shape that its kind requires."""


def read(kind: type[T], value: object) -> T:
    """`value` as a `kind`, or `Malformed`."""
    result: T = reader(typing.cast(Any, kind))(value)
    return result


@cache
def reader(kind: Any) -> Reader:
    if kind is Any:
        return lambda value: value
    if plain := _plain_types(kind):
        return _plain_reader(plain)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        (inner,) = (reader(argument) for argument in arguments if argument is not types.NoneType)
        return lambda value: None if value is None else inner(value)
    if origin is tuple and arguments[-1] is ...:
        return _sequence_reader(arguments[0])
    if origin is tuple:
        return _record_reader(tuple, arguments, ())
    defaults = tuple(kind._field_defaults.values())
    return _record_reader(kind, tuple(typing.get_type_hints(kind).values()), defaults)


def _plain_types(kind: Any) -> frozenset[type]:
    """The exact types that a scalar or a union of scalars admits; empty for anything else."""
    union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    members = set(typing.get_args(kind)) if union else {kind}
    if not members <= {int, float, str, bytes, bool, types.NoneType}:
        return frozenset()
    return frozenset(members | {int} if float in members else members)


def _plain_reader(admitted: frozenset[type]) -> Reader:
    def read_plain(value: Any) -> Any:
        found = type(value)
        if found not in admitted:
            raise Malformed(f"unexpected {found.__name__}")
        if (found is int and value >= _INT_LIMIT) or (found is float and not math.isfinite(value)):
            raise Malformed(f"{value} is out of range")
        return value

    return read_plain


def _sequence_reader(item: Any) -> Reader:
    read_item = reader(item)

    def read_sequence(value: Any) -> Any:
        if type(value) is not tuple:
            raise Malformed(f"expected a list, got {type(value).__name__}")
        return tuple(map(read_item, value)) if value else value

    return read_sequence


def _record_reader(kind: Any, fields: tuple[Any, ...], defaults: tuple[Any, ...]) -> Reader:
    readers = [reader(field) for field in fields]
    most = len(fields)
    fewest = most - len(defaults)

    def read_record(value: Any) -> Any:
        if type(value) is not tuple or not fewest <= len(value) <= most:
            raise Malformed(f"not a {kind.__name__} of {most} fields")
        if len(value) < most:
            value += defaults[len(value) - fewest :]
        return tuple.__new__(kind, [read(item) for read, item in zip(readers, value, strict=True)])

    return read_record
