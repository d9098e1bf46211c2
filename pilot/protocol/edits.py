"""The RPCs that change the jobs which selectors name, and what makes them safe to repeat.

They go in slices, so one may be partly done when its server dies or rolls a turn back. What
`last`, `all` or a range names changes with time, so that is settled before the first try.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from pilot.model.errors import Refused

METHODS = frozenset(("cancel", "forget", "modify", "change", "hold", "retry", "rerun"))
NOT_REPEATABLE = ("retry", "rerun")  # a task that has failed again would run once too often
NO_JOBS = "There are no jobs yet. Submit one with `pq submit`."
IDS = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)  # one id, or a range

_EMPTY_RANGE = "0-0"


def cut_short(method: str, why: object) -> str:
    return f"The {method} was cut short, and may be partly done: see `pq jobs`. {why}".strip()


def pinned(method: str, arguments: tuple[Any, ...], newest: Callable[[], int]) -> tuple[Any, ...]:
    """The arguments, with selectors that can never name another job than they do now.

    `newest` gives the highest id of a job, or 0. What is malformed is left for the handler.
    """
    if method not in METHODS or not arguments:
        return arguments
    newest = cache(newest)

    def pin(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return value if value.isdigit() else _pinned(value, newest)
        if depth and isinstance(value, tuple | list):
            return tuple([pin(each, depth - 1) for each in value])
        return value

    return pin(arguments[0], depth=2), *arguments[1:]  # a cancel's are in a list of pairs


def _pinned(selector: str, newest: Callable[[], int]) -> str:
    word = selector.strip().lower()
    if word == "last":
        if not newest():
            raise Refused(NO_JOBS)
        return str(newest())
    found = IDS.fullmatch(word)
    if word == "all":
        first = 1
    elif found and found[2] and int(found[2]) >= max(int(found[1]), newest() + 1):
        first = int(found[1])
    else:
        return selector
    return f"{first}-{newest()}" if first <= newest() else _EMPTY_RANGE
