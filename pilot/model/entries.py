"""The entries of an array: lines as text, the items of a JSON list as JSON text."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from pilot.model import limits
from pilot.model.encodings import decode_legacy
from pilot.model.entry_file import EntryFile, check_amount, too_long
from pilot.model.errors import Refused
from pilot.model.units import format_size
from pilot.model.values import argument, shown

Source = EntryFile | bytes | Iterable[Any]

_BATCH = 256
_START = re.compile(r"[ \t\n]*\[[ \t\n]*")
_NEXT = re.compile(r"[ \t\n]*(?:(,)[ \t\n]*|\][ \t\n]*\Z)")
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")')
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.")
_KEPT_BYTE = re.compile("[\udc80-\udcff]")
_encode = json.JSONEncoder(ensure_ascii=False).encode


def lines(source: Source) -> tuple[str, ...]:
    """The non-blank lines of a file, or of a list of lines."""
    return _read(source, _lines_of_file, lambda given: map(str.strip, map(argument, given)))


def items(source: Source) -> tuple[str, ...]:
    """Each item as JSON text, from a JSON file or from a list of items."""
    try:
        return _read(source, _items_of_file, lambda given: map(_item_text, given))
    except RecursionError:
        raise Refused(f"it is nested more than {limits.NESTING} deep. Flatten it.") from None
    except (TypeError, ValueError) as error:
        raise Refused(f"an item is not JSON: {error}.") from None


def as_first_release_read(found: tuple[str, ...], is_json: bool) -> tuple[str, ...]:
    """The entries that 0.1.0 made of the file which gave `found`, as far as these still show it.

    It rewrote JSON numbers, and took all of a file as Windows-1252 if any of it was not UTF-8.
    """
    try:
        text = "\n".join(found)
        if _KEPT_BYTE.search(text):
            text = decode_legacy(text.encode(errors="surrogateescape"))
        older = filter(None, map(str.strip, text.split("\n")))
        result = tuple(_encode(json.loads(each)) for each in older) if is_json else tuple(older)
        "".join(result).encode(errors="surrogateescape")
    except ValueError:  # it could not read or send these
        return found
    return result


def _read(
    source: Source,
    of_file: Callable[[EntryFile], Iterator[str]],
    of_list: Callable[[Iterable[Any]], Iterator[str]],
) -> tuple[str, ...]:
    if isinstance(source, bytes):
        source = EntryFile(io.BytesIO(source))
    if not isinstance(source, EntryFile | Iterable) or isinstance(source, dict):
        raise Refused(f"{shown(source)} is neither a path nor a list.")
    try:
        return _gathered(of_file(source) if isinstance(source, EntryFile) else of_list(source))
    except MemoryError:
        pass  # leaving this block frees what was read
    raise Refused("it does not fit in this process's memory. Split it among several jobs.")


def _gathered(texts: Iterator[str]) -> tuple[str, ...]:
    """Those that are not empty. Empty ones count toward the limit, as they may be endless too."""
    found: list[str] = []
    count = size = 0
    while batch := list(islice(texts, _BATCH)):
        count, size = count + len(batch), size + sum(map(len, batch))
        if max(map(len, batch)) * 4 > limits.ENTRY_BYTES:
            for task, entry in enumerate(filter(None, batch), len(found)):
                if (taken := len(entry.encode(errors="replace"))) > limits.ENTRY_BYTES:
                    raise too_long(f"entry {task} takes {format_size(taken)}")
        check_amount(count, size)
        found += filter(None, batch)
    if not found:
        raise Refused("there are no entries. Give at least one.")
    return tuple(found)


def _lines_of_file(file: EntryFile) -> Iterator[str]:
    return filter(None, map(str.strip, file.lines()))


def _item_text(item: Any) -> str:
    text = _encode(item)
    _check_depth(item, text)
    return text


def _items_of_file(file: EntryFile) -> Iterator[str]:
    """Each is cut from the file's text, since a number that was parsed would come back changed."""
    text = file.json_text()
    parser = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=str, parse_float=str)
    try:
        between = _START.match(text)
        while between and not text.startswith("]", start := between.end()):
            item, end = parser.raw_decode(text, start)
            written = text[start:end]
            if type(item) is not str:
                _check_depth(item, written)
                written = _respaced(written)
            yield _ESCAPE.sub(_plainest, written) if "\\" in written else written
            if (between := _NEXT.match(text, end)) and not between[1]:
                return
        if not isinstance(parser.decode(text), list):  # this words what is wrong, if anything
            raise Refused("the file must hold one JSON list, [...], with an item per task.")
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Refused(f"{place} is not JSON: {_cause(error)}") from None


def _respaced(written: str) -> str:
    """On one line, with a space after each comma and colon."""
    parts = _STRING.split(written)
    outside = "".join("\0".join(parts[::2]).split())
    parts[::2] = outside.replace(",", ", ").replace(":", ": ").split("\0")
    return "".join(parts)


def _plainest(escape: re.Match[str]) -> str:
    """The character, unless JSON needs an escape for it or it is half of a surrogate pair."""
    character = json.loads(f'"{escape[0]}"')
    return escape[0] if "\ud800" <= character <= "\udfff" else _encode(character)[1:-1]


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not rest:
        return "the file is empty. Give a list, [...], with an item per task."
    if rest.startswith(("//", "/*", "#", "```")):
        return "it takes no comments or Markdown fences. Remove them."
    if (before.endswith(",") and rest.startswith(("]", "}"))) or "trailing comma" in error.msg:
        return "a comma follows the last item. Remove it."
    if rest.startswith(("'", "\u201c", "\u2018")):
        return 'text needs plain double quotes, as in "word".'
    if error.msg == "Extra data":
        return "more follows the first value. Put the items in one list, [...]."
    return f"{error.msg}."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise Refused(f"an object has the key {shown(key)} twice. Remove one.")
        found[key] = value
    return found


def _check_depth(item: Any, text: str) -> None:
    if text.count("[") + text.count("{") > limits.NESTING and _too_deep(item):
        raise RecursionError


def _too_deep(item: Any, depth: int = 1) -> bool:
    if not isinstance(item, dict | list | tuple):
        return False
    inner = item.values() if isinstance(item, dict) else item
    return depth > limits.NESTING or any(_too_deep(value, depth + 1) for value in inner)
