"""The entries of an array: lines as text, the items of a JSON list as JSON text."""

import json
from collections.abc import Iterable
from typing import Any

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.text import decode_text
from pilot.model.units import format_size
from pilot.model.values import argument, shown


def lines(source: bytes | Iterable[Any]) -> tuple[str, ...]:
    """The non-blank lines of a file's bytes, or of a list of lines."""
    if isinstance(source, bytes):
        found = []
        for number, line in enumerate(decode_text(source).split("\n"), 1):
            if "\0" in line:
                raise Refused(f"line {number} holds a NUL character. Give a text file.")
            found.append(line)
    else:
        found = [argument(line) for line in _listed(source)]
    return _checked(tuple(filter(None, map(str.strip, found))))


def items(source: bytes | Iterable[Any]) -> tuple[str, ...]:
    """Each item as JSON text, from a JSON file's bytes or from a list of items."""
    try:
        found = _parsed(source) if isinstance(source, bytes) else _listed(source)
        encode = json.JSONEncoder(ensure_ascii=False).encode
        texts = tuple(map(encode, found))
        brackets = (text.count("[") + text.count("{") for text in texts)
        if any(n > limits.NESTING and _too_deep(i) for n, i in zip(brackets, found, strict=True)):
            raise RecursionError
    except RecursionError:
        raise Refused(f"it is nested more than {limits.NESTING} deep. Flatten it.") from None
    except (TypeError, ValueError) as error:
        raise Refused(f"an item is not JSON: {error}.") from None
    return _checked(texts)


def _listed(source: Any) -> list[Any]:
    if not isinstance(source, Iterable) or isinstance(source, dict):
        raise Refused(f"{shown(source)} is neither a path nor a list.")
    return list(source)


def _parsed(data: bytes) -> list[Any]:
    try:
        found = json.loads(decode_text(data), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Refused(f"{place} is not JSON: {_cause(error)}") from None
    if not isinstance(found, list):
        raise Refused("the file must hold one JSON list, [...], with an item per task.")
    return found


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


def _too_deep(item: Any, depth: int = 1) -> bool:
    if not isinstance(item, dict | list | tuple):
        return False
    inner = item.values() if isinstance(item, dict) else item
    return depth > limits.NESTING or any(_too_deep(value, depth + 1) for value in inner)


def _checked(entries: tuple[str, ...]) -> tuple[str, ...]:
    if not entries:
        raise Refused("there are no entries. Give at least one.")
    if max(map(len, entries)) * 4 > limits.ENTRY_BYTES:
        for task, entry in enumerate(entries):
            if (size := len(entry.encode(errors="replace"))) > limits.ENTRY_BYTES:
                raise Refused(
                    f"entry {task} takes {format_size(size)}; the limit is "
                    f"{format_size(limits.ENTRY_BYTES)}. Put it in a file, and pass the path."
                )
    return entries
