"""The formats of squeue and sinfo: `-o '%.8i %t'` and `-O JobID:.8,State`."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pilot.cli.as_slurm.arguments import Arguments
from pilot.model.errors import Refused
from pilot.model.job import CLUSTER

T = TypeVar("T")

_WIDTH = 20  # of a field in --Format


class Field(Generic[T]):
    def __init__(
        self,
        names: str,
        title: str,
        value: Callable[[T], object],
        order: Callable[[T], Any] | None = None,
        is_id: bool = False,
    ) -> None:
        """`names` are its letter in --format, as `%i`, and its names in --Format."""
        self.names = [name if name[0] == "%" else name.lower() for name in names.split()]
        self.title, self.value = title, value
        self.order: Callable[[T], Any] = order or value
        self.is_id = is_id  # pq's ids are longer than Slurm's, and one that is cut names nothing


class Column(NamedTuple):
    field: Field[Any]
    width: int  # 0 for as wide as its value
    is_right: bool
    suffix: str

    def cell(self, text: str, is_whole: bool = False) -> str:
        if is_whole and len(text) >= self.width > 0:
            return text + (self.suffix or " " * (not self.is_right))
        text = text[: self.width or None]
        return (str.rjust if self.is_right else str.ljust)(text, self.width) + self.suffix


class Table(Generic[T]):
    def __init__(self, fields: Sequence[Field[T]], arguments: Arguments, default: str) -> None:
        self._fields = {name: field for field in fields for name in field.names}
        self._arguments, self._start = arguments, ""
        if (long := arguments.last("Format")) is not None and "format" not in arguments:
            self.columns = list(map(self._long_column, filter(None, long.split(","))))
        else:
            self.columns = self._short_columns(arguments.last("format") or default)

    def has(self, name: str) -> bool:
        return any(name in column.field.names for column in self.columns)

    def sorted(self, rows: Iterable[T], default: str) -> list[T]:
        found = list(rows)
        for key in reversed(self._arguments.items("sort") or default.split(",")):
            name = key.lstrip("+-")
            field = self._field(f"%{name}" if len(name) == 1 else name.lower(), f"sort key {name}")
            found.sort(key=field.order, reverse=key.startswith("-"))
        return found

    def print(self, rows: Iterable[T]) -> None:
        arguments, lines = self._arguments, []
        if "noheader" not in arguments:
            lines += [time.asctime()] * ("long" in arguments)
            if cluster := arguments.last("clusters"):
                lines.append(f"CLUSTER: {CLUSTER if cluster == 'all' else cluster}")
            lines.append(self._start + "".join(c.cell(c.field.title) for c in self.columns))
        for row in rows:
            cells = (c.cell(str(c.field.value(row)), c.field.is_id) for c in self.columns)
            lines.append(self._start + "".join(cells))
        print("".join(f"{line}\n" for line in lines), end="")

    def _short_columns(self, text: str) -> list[Column]:
        if text == "%all":
            raise Refused("The format %all is not supported. Name the fields.")
        literal = r"((?:[^%]|%%)*)"
        start = re.match(literal, text, re.DOTALL)
        assert start
        self._start, columns = start[1].replace("%%", "%"), []
        pieces = re.findall(rf"%([.-]?)(\d{{0,6}})(.?){literal}", text[start.end() :], re.DOTALL)
        for side, width, letter, suffix in pieces:
            field = self._field(f"%{letter}", f"field %{letter}")
            columns.append(Column(field, int(width or 0), side == ".", suffix.replace("%%", "%")))
        return columns

    def _long_column(self, text: str) -> Column:
        name, colon, rest = text.partition(":")
        form = re.fullmatch(r"(\.?)(\d{0,6})(.*)", rest, re.DOTALL)
        assert form
        width = int(form[2] or 0) if colon else _WIDTH
        return Column(self._field(name.lower(), f"field {name}"), width, bool(form[1]), form[3])

    def _field(self, name: str, called: str) -> Field[T]:
        if name not in self._fields:
            raise Refused(f"Invalid format specification: the {called} is not supported by pq.")
        return self._fields[name]
