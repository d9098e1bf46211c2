"""Readers for the value of one option, given as typed on the command line or as a Python value.

Each returns the value as the model holds it, or raises `Refused`; the caller names the option.
"""

import operator
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeVar

from pilot.model import limits
from pilot.model.errors import Refused, did_you_mean
from pilot.model.ranges import Span, parse_array, spans_of_ids, spans_of_ranges
from pilot.model.units import PARTS, parse_duration, parse_size, to_parts

_Limit = TypeVar("_Limit", int, float)


def shown(value: object) -> str:
    """A value quoted for a message, and cut if it is long."""
    quoted = repr(value)
    return quoted if len(quoted) <= 80 else f"{quoted[:77]}..."


def flag(value: Any) -> bool:
    if value not in (True, False):
        raise Refused(f"{shown(value)} is neither True nor False.")
    return bool(value)


def text(value: Any) -> str:
    if type(value) is str and "\0" not in value:
        return value
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str):
        raise Refused(f"{shown(value)} is not text.")
    if "\0" in value:
        raise Refused(f"{shown(value)} holds a NUL character, which Linux cannot pass on.")
    return str.__str__(value)


def label(value: Any) -> str:
    """A name, key or path."""
    found = text(value)
    if not found:
        raise Refused("it is empty. Give a value, or leave the option out.")
    if len(found) > limits.NAME_CHARACTERS:
        raise Refused(f"it has {len(found)} characters; the limit is {limits.NAME_CHARACTERS}.")
    return found


def campaign(value: Any) -> str:
    """It may be written as it is selected, with an @ before it."""
    found = label(text(value).removeprefix("@"))
    if "," in found:
        raise Refused(f"{shown(found)} holds a comma, which separates jobs. Choose another name.")
    return found


def whole(value: Any, least: int = 1, most: int = limits.AMOUNT) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        if isinstance(value, str) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        number = operator.index(value)
    except (TypeError, ValueError):
        raise Refused(f"{shown(value)} is not a whole number.") from None
    if not least <= number <= most:
        raise Refused(f"give a number from {least:,} to {most:,}.")
    return number


def count(value: Any) -> int:
    return whole(value, 0)


def task_id(value: Any) -> int:
    return whole(value, 0, limits.TASK_ID - 1)


def job_id(value: Any) -> int:
    """A job's id, from the job or from the id itself."""
    try:
        return whole(getattr(value, "id", value))
    except Refused:
        raise Refused(f"{shown(value)} is neither a job nor a job's id.") from None


def priority(value: Any) -> int:
    return whole(value, -limits.AMOUNT)


def amount(value: Any) -> int:
    """An amount of GPUs or of a resource, in `PARTS` of one."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise Refused(f"{shown(value)} is not a number.") from None
    if not 0 <= number <= limits.AMOUNT:
        raise Refused(f"give a number from 0 to {limits.AMOUNT:,}.")
    if number and not to_parts(number):
        raise Refused(f"{shown(value)} is too small. The least amount is {1 / PARTS}.")
    return to_parts(number)


def gpus(value: Any) -> int:
    parts = amount(value)
    if parts > PARTS and parts % PARTS:
        raise Refused(f"{value} is neither whole GPUs nor a share of one, such as 2 or 0.25.")
    return parts


def delay(value: Any) -> float:
    """A duration that may be zero."""
    if hasattr(value, "total_seconds"):
        value = f"{value.total_seconds():f}s"
    return parse_duration(str(value))


def duration(value: Any) -> float:
    seconds = delay(value)
    if not seconds:
        raise Refused("the duration is zero. Give a longer one, or leave the option out.")
    return seconds


def size(value: Any) -> int:
    return parse_size(str(value))


def sizes(value: Any) -> tuple[int, ...]:
    """One limit on memory, or several that rise, such as `2G,8G`."""
    return _rising(value, size)


def durations(value: Any) -> tuple[float, ...]:
    """One limit on time, or several that rise, such as `1h,4h`."""
    return _rising(value, duration)


def _rising(value: Any, read: Callable[[Any], _Limit]) -> tuple[_Limit, ...]:
    items = value.split(",") if isinstance(value, str) else several(value)
    found = tuple(map(read, items))
    if not found:
        raise Refused("the list is empty. Give a value, or leave the option out.")
    if len(found) > 1 and not found[0]:
        raise Refused("zero means no limit, so nothing can follow it. Start with a limit.")
    if any(later <= earlier for earlier, later in pairwise(found)):
        raise Refused(
            f"{shown(','.join(map(str, items)))} does not rise. Each value is for a task that "
            "the one before did not suffice for, so give the smallest first."
        )
    return found


def several(value: Any) -> list[Any]:
    """The value as a list. A single value stands for a list of one."""
    if type(value) is list:
        return value
    single = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def kept(value: Any) -> Any:
    """The value in a form that can be read more than once."""
    return list(value) if isinstance(value, Iterator) else value


def names(value: Any) -> tuple[str, ...]:
    """Names in the order given, each once. Commas separate names too."""
    words = (word.strip() for item in several(value) for word in text(item).split(","))
    return tuple(dict.fromkeys(map(label, words)))


def tags(value: Any) -> tuple[str, ...]:
    return tuple(sorted(names(value)))


def pairs(value: Any, example: str) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        found = list(value.items())
    else:
        found = [tuple(text(item).split("=", 1)) for item in several(value)]
    for pair in found:
        if len(pair) != 2 or not text(pair[0]) or "=" in text(pair[0]):
            raise Refused(f"{shown('='.join(map(str, pair)))} is not of the form {example}.")
    return [(text(name), given) for name, given in found]


def resources(value: Any) -> tuple[tuple[str, int], ...]:
    found = {label(name.strip()): amount(given) for name, given in pairs(value, "NAME=NUMBER")}
    return tuple(sorted(pair for pair in found.items() if pair[1]))


def argument(value: Any) -> str:
    """A word of a command, or a variable's value."""
    if type(value) is str and "\0" not in value:
        return value
    is_number = hasattr(value, "__float__") and not isinstance(value, bool | str)
    return str(value) if is_number else text(value)


def variables(value: Any) -> tuple[tuple[str, str], ...]:
    found = {name: argument(given) for name, given in pairs(value, "NAME=VALUE")}
    return tuple(sorted(found.items()))


def input_path(value: Any) -> str:
    return output_path(value, "entry")


def output_path(value: Any, *also: str) -> str:
    path = label(value)
    known = ("job", "task", "attempt", *also, "name")
    for word in re.findall(r"\{(\w+)\}", path):
        if word not in known:
            *most, last = (f"{{{name}}}" for name in known)
            raise Refused(
                f"{{{word}}} is not one of {', '.join(most)} and {last}.{did_you_mean(word, known)}"
            )
    return path


def signal_at(value: Any) -> tuple[int, float]:
    """The signal, and how long before the end of the task's time it is sent."""
    given = value if isinstance(value, tuple) else text(value).split("@")
    if len(given) != 2:
        raise Refused(f"{shown(value)} is not of the form SIGNAL@DURATION, such as USR1@5m.")
    which, lead = given
    number = signal_number(which)
    if number in (signal.SIGKILL, signal.SIGSTOP):
        name = signal.Signals(number).name[3:]
        raise Refused(f"a task cannot catch {name}. Use another signal, such as USR1.")
    return number, duration(lead)


def signal_number(which: Any) -> int:
    known = {name[3:]: int(number) for name, number in signal.Signals.__members__.items()}
    known |= {str(number): number for number in range(1, signal.NSIG)}
    word = str(int(which)) if isinstance(which, int) else text(which).strip().upper()
    number = known.get(word.removeprefix("SIG"))
    if number is None:
        raise Refused(f"{shown(which)} is not a signal.{did_you_mean(word, known)}")
    return number


def array(value: Any) -> tuple[Span, ...]:
    if isinstance(value, str):
        return parse_array(value)
    if isinstance(value, range):
        return spans_of_ranges([value])
    try:
        return spans_of_ids(map(operator.index, value))
    except TypeError:
        raise Refused(
            f"{shown(value)} is not a list of task ids. Give range(100), [1, 5, 9] or '1-100'."
        ) from None
