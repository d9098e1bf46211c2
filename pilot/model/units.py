"""Durations, sizes, amounts and signals, as users write and read them."""

import re
import signal
import time
from collections.abc import Iterable
from typing import TypeVar

from pilot.model import limits
from pilot.model.errors import Refused

# GPUs and numeric resources are counted in whole parts, so that sums never drift.
PARTS = 10_000

Amount = TypeVar("Amount", int, float)

_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TIME_UNIT = r"(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
_SIZE_PREFIXES = "KMGTP"


def parse_duration(text: str) -> float:
    """Seconds, from `90s`, `2h30m`, `1.5h`, `01:30:00` or `1-00:00:00`."""
    seconds = _duration(text.strip().lower(), text)
    if seconds > limits.DURATION_SECONDS:
        raise Refused(f"'{text}' is longer than 100 years. Give a shorter duration.")
    return seconds


def _duration(word: str, text: str) -> float:
    if re.fullmatch(_NUMBER, word, re.ASCII):
        if float(word) == 0:
            return 0.0
        raise Refused(
            f"'{text}' is ambiguous: Slurm reads {word} minutes, PBS {word} seconds. "
            f"Write {word}m or {word}s."
        )
    if pair := re.fullmatch(r"(\d{1,9}):(\d\d?)", word, re.ASCII):
        large, small = map(int, pair.groups())
        raise Refused(
            f"'{text}' is ambiguous: it may be {large} minutes {small} seconds, as Slurm and PBS "
            f"read it, or {large} hours {small} minutes. "
            f"Write {large}m{small}s or {large}h{small}m."
        )
    if clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]?\d):([0-5]?\d)", word, re.ASCII):
        fields = zip(clock.groups(), _SECONDS.values(), strict=True)
        return float(sum(int(field or 0) * unit for field, unit in fields))
    term = rf"{_NUMBER} *{_TIME_UNIT} *"
    if re.fullmatch(f"(?:{term}){{1,4}}", word, re.ASCII):
        terms = re.findall(term, word, re.ASCII)
        if len({unit[0] for _, unit in terms}) == len(terms):
            return sum(float(number) * _SECONDS[unit[0]] for number, unit in terms)
    raise Refused(
        f"'{text}' is not a duration. Write it like 90s, 2h30m, 1.5h, 01:30:00 or 1-00:00:00."
    )


def parse_size(text: str) -> int:
    """Bytes, from `500M`, `1.5G`, `4GB` or `4GiB`, all powers of 1024."""
    found = re.fullmatch(rf"{_NUMBER} *(?:([KMGTP])(?:I?B)?|(B))?", text.strip().upper(), re.ASCII)
    if not found:
        raise Refused(f"'{text}' is not a size. Write it like 500M, 1.5G, 4GB or 4GiB.")
    number, prefix, plain_bytes = found.groups()
    if not prefix and not plain_bytes and float(number):
        raise Refused(
            f"'{text}' is ambiguous: Slurm reads {number} megabytes, PBS {number} bytes. "
            f"Add a unit, as in {number}M or {number}G."
        )
    size = round(float(number) * (1 << 10 * (_SIZE_PREFIXES.index(prefix) + 1) if prefix else 1))
    if size > limits.SIZE_BYTES:
        raise Refused(f"'{text}' is more memory than any machine has. Give a smaller size.")
    return size


def to_parts(amount: float) -> int:
    """An amount in parts, rounded down so that three thirds fit in one."""
    return int(round(amount * PARTS, 3))


def from_parts(parts: int) -> int | float:
    return parts / PARTS if parts % PARTS else parts // PARTS


def format_duration(seconds: float) -> str:
    """A duration as text, such as `2h30m`. `parse_duration` reads it back, to the second."""
    if 0 < seconds < 10:
        return f"{round(seconds, 2):g}s"
    left, terms = max(round(seconds), 0), []
    for unit, length in _SECONDS.items():
        count, left = divmod(left, length)
        if count:
            terms.append(f"{count}{unit}")
    return "".join(terms) or "0s"


def format_size(size: int) -> str:
    for power in range(len(_SIZE_PREFIXES), 0, -1):
        if size >= 1024**power:
            return f"{round(size / 1024**power, 2):g}{_SIZE_PREFIXES[power - 1]}"
    return f"{size}B"


def counted(count: float, noun: str) -> str:
    """A count with its noun, such as `1 node` or `2 nodes`."""
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def iso_time(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(whole))}.{milliseconds:03}Z"


def signal_name(number: int) -> str:
    """A signal's name, such as `SIGTERM`, or `signal 40` for one that has no name."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def total(amounts: Iterable[Amount | None]) -> Amount | None:
    """Their sum, unless one is unknown."""
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed))
