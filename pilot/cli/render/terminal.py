"""Printing: results to stdout, all else to stderr, and users' text never interpreted."""

import json
import os
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from pilot.model.units import iso_time

_RED_ERROR = "\x1b[31m\x1b[1merror:\x1b[0m"  # a submit does not import click
_TIME_KEYS = frozenset({"time", "submitted", "begin", "started", "ended", "estimated_start"})
# In these, keys are the user's words, or `time` is a limit.
_WITHOUT_TIMES = frozenset({"resources", "options", "request", "alternatives"})


def printable(text: str) -> str:
    """One line, with control characters spelled out so that no terminal acts on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _spelled(c) for c in text)


def _spelled(character: str) -> str:
    if 0xDC80 <= ord(character) <= 0xDCFF:  # a byte that was not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.rstrip("\r").expandtabs()) for line in text.split("\n"))


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def terminal_size(stream: TextIO) -> os.terminal_size:
    size = os.get_terminal_size(stream.fileno())
    return os.terminal_size((size.columns or 80, size.lines or 24))


def has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def say(text: str) -> None:
    """Prints a result, on stdout."""
    print(printable_lines(text))


def note(text: str) -> None:
    """Prints anything that is not a result, on stderr."""
    print(printable_lines(text), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    label = _RED_ERROR if has_colour(sys.stderr) else "error:"
    print(label, printable_lines(text), file=sys.stderr, flush=True)


def drop_output(stream: TextIO) -> None:
    """Discards a stream after a failed write, which Python would retry and report at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_json_rows(rows: Iterable[Mapping[str, Any]]) -> None:
    """Prints a JSON list of the server's views, one to a line, without holding it in memory."""
    opening = "[\n"
    for row in rows:
        sys.stdout.write(opening + json.dumps(with_iso_times(row)))
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]")


def with_iso_times(view: Any) -> Any:
    """One of the server's views, with its times in ISO 8601."""
    if isinstance(view, list | tuple):
        return [with_iso_times(item) for item in view]
    if not isinstance(view, dict):
        return view
    shown = dict(view)
    for key, value in view.items():
        if key in _TIME_KEYS and isinstance(value, int | float):
            shown[key] = iso_time(value)
        elif isinstance(value, dict | list | tuple) and key not in _WITHOUT_TIMES:
            shown[key] = with_iso_times(value)
    return shown


def local_time(seconds: float | None) -> str:
    """The time of day, led by the date unless that is today's."""
    if seconds is None:
        return ""
    then = time.localtime(seconds)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%b %d %H:%M", then)
