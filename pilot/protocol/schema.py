"""Turns decoded msgpack into records and other typed values.

A record is a `NamedTuple`, and travels as a list of its fields. So that releases can read each
other's, a new field goes last and has a default: a reader fills in the fields that are missing,
and ignores those that it does not know.

msgspec would do this faster, but its msgpack refuses text that is not UTF-8, as paths and
arguments may be, and importing it would slow every command. See `docs/architecture.md`.
"""

import math
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]

_INT_LIMIT = 2**63
_UNIONS = (types.UnionType, typing.Union)


class Malformed(Exception):
    """A message that does not have the shape that its kind requires."""


def read(kind: type[T], value: object) -> T:
    """`value` as a `kind`, with every part checked against its annotation; or `Malformed`."""
    result: T = reader(typing.cast(Any, kind))(value)
    return result


def trusted(kind: type[T], value: object) -> T:
    """Like `read` but quicker, since nothing is checked: for what the server itself wrote."""
    result: T = _trusting_reader(typing.cast(Any, kind))(value)
    return result


def trusted_rows(kind: type[T], values: Iterable[object]) -> list[T]:
    return list(map(_trusting_reader(typing.cast(Any, kind)), values))


def shortened(records: Iterable[T], kind: type[T], kept: int) -> list[T]:
    """To send many: each loses its fields from place `kept` on, if those are all defaults.

    Whoever reads them fills those in again.
    """
    known = typing.cast(Any, kind)
    rest = tuple(known._field_defaults[name] for name in known._fields[kept:])
    rows = typing.cast(Iterable[Any], records)
    return [row[:kept] if row[kept:] == rest else row for row in rows]


@cache
def reader(kind: Any) -> Reader:
    """A function that does what `read` does, for any annotation that the protocol uses."""
    if kind is Any:
        return _as_it_is
    if plain := _plain_types(kind):
        return _plain_reader(plain)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return _optional(reader(_without_none(arguments)))
    if origin is Sequence or (origin is tuple and arguments[-1] is ...):
        return _sequence_reader(reader(arguments[0]), _plain_types(arguments[0]) - {int, float})
    if origin is dict:
        return _mapping_reader(*map(reader, arguments))
    if origin is tuple:
        return _record_reader(tuple, arguments, ())
    return _record_reader(kind, _field_types(kind), tuple(kind._field_defaults.values()))


@cache
def _trusting_reader(kind: Any) -> Reader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if not _holds_record(kind):
        return _as_it_is
    if origin in _UNIONS:
        return _optional(_trusting_reader(_without_none(arguments)))
    if origin is tuple and arguments[-1] is ...:
        return _sequence_reader(_trusting_reader(arguments[0]))
    fields = _field_types(kind)
    nested = [(n, _trusting_reader(each)) for n, each in enumerate(fields) if _holds_record(each)]

    def read_record(value: Any) -> Any:
        if not nested and len(value) == len(fields):
            return tuple.__new__(kind, value)
        items = list(value[: len(fields)])
        for index, read_item in nested:
            if index < len(items):
                items[index] = read_item(items[index])
        return kind(*items)

    return read_record


def _as_it_is(value: Any) -> Any:
    return value


def _field_types(kind: Any) -> tuple[Any, ...]:
    return tuple(typing.get_type_hints(kind).values())


def _holds_record(kind: Any) -> bool:
    return hasattr(kind, "_fields") or any(map(_holds_record, typing.get_args(kind)))


def _without_none(members: Iterable[Any]) -> Any:
    (member,) = (each for each in members if each is not types.NoneType)
    return member


def _optional(read_value: Reader) -> Reader:
    return lambda value: None if value is None else read_value(value)


def _plain_types(kind: Any) -> frozenset[type]:
    """The exact types that a scalar or a union of scalars admits; empty for anything else."""
    members = set(typing.get_args(kind)) if typing.get_origin(kind) in _UNIONS else {kind}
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


def _sequence_reader(read_item: Reader, unchecked: frozenset[type] = frozenset()) -> Reader:
    """Items of the `unchecked` types are taken as they are."""

    def read_sequence(value: Any) -> Any:
        if type(value) is not tuple:
            raise Malformed(f"expected a list, got {type(value).__name__}")
        if not value or unchecked.issuperset(map(type, value)):
            return value
        return tuple(map(read_item, value))

    return read_sequence


def _mapping_reader(read_key: Reader, read_item: Reader) -> Reader:
    def read_mapping(value: Any) -> Any:
        if type(value) is not dict:
            raise Malformed(f"expected a mapping, got {type(value).__name__}")
        return {read_key(key): read_item(item) for key, item in value.items()}

    return read_mapping


def _record_reader(kind: Any, fields: tuple[Any, ...], defaults: tuple[Any, ...]) -> Reader:
    readers = [reader(field) for field in fields]
    fewest = len(fields) - len(defaults)

    def read_record(value: Any) -> Any:
        if type(value) is not tuple or len(value) < fewest:
            raise Malformed(f"not a {kind.__name__} of {fewest} or more fields")
        items = [read(item) for read, item in zip(readers, value, strict=False)]
        return tuple.__new__(kind, (*items, *defaults[len(items) - fewest :]))

    nested = {n: readers[n] for n, field in enumerate(fields) if not _plain_types(field)}
    return _quick_reader(kind, len(fields), nested, read_record)


def _quick_reader(kind: Any, length: int, nested: dict[int, Reader], read_record: Reader) -> Reader:
    """Checks each mix of a record's types only once, since each task costs several records."""
    # The places of the numbers and of the nested values, and the defaults of the missing fields.
    known: dict[tuple[type, ...], tuple[list[int], list[int], tuple[Any, ...]]] = {}

    def read_quickly(value: Any) -> Any:
        if type(value) is not tuple or len(value) > length:
            return read_record(value)
        found = tuple(map(type, value))
        if (plan := known.get(found)) is None:
            record = read_record(value)
            known[found] = (
                [n for n, each in enumerate(found) if each in (int, float)],
                [n for n, each in enumerate(found) if n in nested and each is not types.NoneType],
                record[len(value) :],
            )
            return record
        numbers, places, missing = plan
        for index in numbers:
            if not -_INT_LIMIT <= value[index] < _INT_LIMIT:  # also if it is not a number
                return read_record(value)
        for index in places:
            if (item := nested[index](value[index])) is not value[index]:
                value = (*value[:index], item, *value[index + 1 :])
        return tuple.__new__(kind, value + missing)

    return read_quickly
