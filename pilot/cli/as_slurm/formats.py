"""Durations, dates, sizes and lists as Slurm writes and reads them."""

import grp
import itertools
import os
import re
import time
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta

from autoalloc.backends.system import clock
from pilot.model.errors import Refused

UNITS = "KMGTP"
_SECONDS = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_NAMED = {"midnight": "0:00", "noon": "12:00", "elevenses": "11:00", "fika": "15:00"}
_NAMED |= {"teatime": "16:00"}
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DAYS = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H", "%I:%M:%S%p", "%I:%M%p")
_MOST_STEPS = 10  # that are written out


def short_clock(seconds: float | None) -> str:
    """Such as 1:30 or 1:00:00."""
    return re.sub(r"^00:0?(?=\d)|^0(?=\d:)", "", clock(seconds))


def moment(when: float | None, unknown: str = "Unknown") -> str:
    if when is None:
        return unknown
    pattern = os.environ.get("SLURM_TIME_FORMAT", "")
    if pattern == "relative":
        raise Refused("SLURM_TIME_FORMAT=relative is not supported. Give a format of strftime.")
    return time.strftime(pattern if "%" in pattern else "%Y-%m-%dT%H:%M:%S", time.localtime(when))


def read_moment(text: str) -> float:
    """A time as sacct takes it. What it leaves out is of today."""
    word = text.strip().lower()
    found = re.fullmatch(r"now(?: *([+-]\d{1,9}) *([a-z]*?)s?)?", word)
    if found and (unit := _SECONDS.get(found[2] or "")):
        return time.time() + int(found[1] or 0) * unit
    parts = re.fullmatch(r"(\d{4}-\d+-\d+|[\d/.]+(?![\d:])|[a-z]+day|tomorrow|)[-t ]?(.*)", word)
    assert parts
    day, hour = parts[1] or "today", _NAMED.get(parts[2], parts[2].replace(" ", "")) or "0"
    if day in _DAYS_AHEAD:
        day = str(date.today() + timedelta(_DAYS_AHEAD[day]))
    elif short := re.fullmatch(r"\d\d?([/.])\d\d?|\d{4}", day):
        day += f"{short[1] or ''}{date.today():%y}"
    for day_form, clock_form in itertools.product(_DAYS, _CLOCKS if word else ()):
        try:
            return datetime.strptime(f"{day} {hour}", f"{day_form} {clock_form}").timestamp()
        except ValueError:
            continue
    raise Refused(f"Invalid time specification: {text}")


def size(amount: int, least: str = "M", unit: str | None = None) -> str:
    """In the largest unit that keeps it whole, from `least` on, unless `unit` is given."""
    if not amount:
        return "0"
    place = UNITS.index(least)
    count = -(-amount >> 10 * (place + 1))
    if unit:
        value = count * 1024.0 ** (place - UNITS.index(unit))
        return f"{value:.0f}{unit}" if value.is_integer() else f"{value:.2f}{unit}"
    while count % 1024 == 0 and place < len(UNITS) - 1:
        count, place = count >> 10, place + 1
    return f"{count}{UNITS[place]}"


def host_order(host: str) -> tuple[str, int, str]:
    """Sorts `cn9` before `cn10`."""
    return host.rstrip("0123456789"), len(host), host


def host_ranges(names: Iterable[str]) -> str:
    """Such as `cn[1-2,4],gn1`, in the given order."""
    words = []
    parts = (re.fullmatch(r"(.*?)(\d{0,9})", name, re.DOTALL) for name in names)
    for (stem, is_numbered), same in itertools.groupby(
        filter(None, parts), lambda part: (part[1], bool(part[2]))
    ):
        numbers = [part[2] for part in same]
        if not is_numbered or len(numbers) == 1:
            words += [stem + number for number in numbers]
            continue
        runs: list[list[str]] = []
        for number in numbers:
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        words.append(f"{stem}[{','.join(map('-'.join, runs))}]")
    return ",".join(words)


def index_ranges(indexes: Sequence[range]) -> str:
    """An array's indexes, such as `1,3,7-9`."""
    runs: list[range] = []
    for each in indexes:
        is_written_out = each.step > 1 and len(each) <= _MOST_STEPS
        for part in (range(n, n + 1) for n in each) if is_written_out else [each]:
            if runs and runs[-1].step == part.step == 1 and runs[-1].stop == part.start:
                part = range(runs.pop().start, part.stop)
            runs.append(part)
    return ",".join(
        f"{each[0]}" + f"-{each[-1]}" * (len(each) > 1) + f":{each.step}" * (each.step > 1)
        for each in runs
    )


def group_name() -> str:
    try:
        return grp.getgrgid(os.getgid()).gr_name
    except KeyError:
        return str(os.getgid())
