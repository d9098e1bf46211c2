"""The value of `--or`: other ways to run a task, each written as changes to the first."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from pilot.model import values
from pilot.model.errors import Refused, did_you_mean

Changes = dict[str, Any]  # by keyword, and not read yet; None leaves the first's option out

# The options that decide only where a task fits. The job holds all others once, for every way.
_MAY_DIFFER = (
    *("alloc", "nodes", "cpus", "gpus", "mem", "resources", "tags", "not_tags", "time", "min_time"),
)
_LISTS = ("resources", "tags", "not_tags")
_EXAMPLE = "KEY=VALUE, as in 'gpus=0 cpus=4'"


def read(value: Any, keyword_of: Callable[[str], str | None]) -> tuple[Changes, ...]:
    """Each way is a mapping, or text such as `gpus=0 cpus=4`."""
    ways = [value] if isinstance(value, Mapping) else values.several(value)
    return tuple(_changes(way, keyword_of) for way in ways)


def _changes(way: Any, keyword_of: Callable[[str], str | None]) -> Changes:
    is_text = not isinstance(way, Mapping)
    try:
        words = shlex.split(values.text(way)) if is_text else way
    except ValueError:
        raise Refused("a quote or a backslash is left open. Close it.") from None
    changes: Changes = {}
    for key, given in values.pairs(words, _EXAMPLE):
        keyword = keyword_of(key)
        if keyword is None or keyword not in _MAY_DIFFER:
            fault = "is the same for every way" if keyword else "is not an option"
            hint = "" if keyword else did_you_mean(key, _MAY_DIFFER)
            raise Refused(f"'{key}' {fault}.{hint} These may differ: {', '.join(_MAY_DIFFER)}.")
        if is_text and given and keyword in _LISTS:
            changes[keyword] = (*(changes.get(keyword) or ()), given)
        elif keyword in changes:
            raise Refused(f"'{key}' is given twice. Remove one.")
        else:
            changes[keyword] = None if isinstance(given, str) and not given else given
    if not changes:
        raise Refused(f"it changes nothing. Give {_EXAMPLE}.")
    return changes


def changed(first: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The options of one way. Resources change by name, so that a licence is not lost unseen."""
    options = {**first, **changes, "alternatives": None}
    if first.get("resources") is not None and changes.get("resources"):
        both = (values.pairs(each["resources"], "NAME=NUMBER") for each in (first, changes))
        options["resources"] = {name: amount for pairs in both for name, amount in pairs}
    return options


def written(changes: Mapping[str, Any]) -> str:
    """For messages."""
    words = (
        f"{keyword}={'' if given is None else ','.join(map(str, values.several(given)))}"
        for keyword, given in changes.items()
    )
    return values.shown(" ".join(words))
