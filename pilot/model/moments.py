"""The values of `--begin` and `--since`: a duration from now, or a time on the clock."""

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any

from pilot.model import limits, values
from pilot.model.errors import Refused
from pilot.model.units import format_duration, parse_duration

_NAMED_HOURS = {"midnight": 0, "noon": 12, "elevenses": 11, "fika": 15, "teatime": 16}
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DAY = r"\d{4}-\d\d?-\d\d?|yesterday|today|tomorrow"
_CLOCK = (
    rf"(?P<named>{'|'.join(_NAMED_HOURS)})|(?P<hour>\d\d?)(?=:| *[ap]m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d{1,9})?))?)?(?: *(?P<half>[ap]m))?"
)
_MOMENT = re.compile(
    rf"(?P<day>{_DAY})?(?:(?:t| +|^)(?:{_CLOCK}))?(?: +(?P<day_after>{_DAY}))?"
    r" *(?P<zone>z|(?:utc|gmt)|(?:utc|gmt)?[+-](?:0\d|1[0-4])(?::?[0-5]\d)?|(?<= )[a-z][\w/+-]*)?",
    re.ASCII | re.IGNORECASE,
)
_FORMS = "Write it like 2h, 18:00, 'tomorrow 8am', 2027-01-05T08:00 or 2027-01-05T08:00+01:00."
_PAST_FORMS = "Write it like 12h, 7d, 18:00, 'yesterday 6pm' or 2027-01-05T08:00."


def seconds_until(value: Any, now: float | None = None) -> float:
    """Negative for a time that has passed. A time without a zone is this host's."""
    now = datetime.now().timestamp() if now is None else now
    try:
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
        elif isinstance(value, datetime):
            seconds = value.timestamp() - now
        else:
            seconds = _of_text(str(value).strip(), now)
    except (ValueError, OverflowError, OSError) as error:
        raise Refused(f"'{value}' is not a time: {error}.") from None
    if seconds > limits.DURATION_SECONDS:
        raise Refused(f"'{value}' is more than 100 years away. Give an earlier time.")
    return seconds


def start_of_past(text: str, now: float) -> tuple[float, bool]:
    """How many seconds ago, and whether it was given as a time. A time of day is the last such."""
    text = text.strip()
    if not text or re.match(r"(now *)?\+", text.lower()):
        raise Refused(f"{values.shown(text)} does not lie in the past. {_PAST_FORMS}")
    try:
        seconds = _of_text(text, now, is_past=True)
    except (ValueError, OverflowError, OSError) as error:
        raise Refused(f"'{text}' is not a time: {error}.") from None
    except Refused as error:
        raise Refused(str(error).replace(_FORMS, _PAST_FORMS)) from None
    is_time = _moment(text) is not None
    if is_time and seconds > 0:
        raise Refused(f"'{text}' has yet to come. {_PAST_FORMS}")
    return abs(seconds), is_time


def _moment(text: str) -> re.Match[str] | None:
    found = _MOMENT.fullmatch(text)
    return found if found and (found["day"] or found["named"] or found["hour"]) else None


def _of_text(text: str, now: float, is_past: bool = False) -> float:
    word = text.lower()
    if word == "now":
        return 0.0
    if ahead := re.fullmatch(r"(now *)?\+ *(.+)", word):
        # `now+60` is Slurm's own form, so its bare number is not in doubt.
        return _duration(f"{ahead[2]}s" if ahead[1] and ahead[2].isdecimal() else ahead[2])
    if re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d:[0-5]\d", word, re.ASCII):
        length = format_duration(parse_duration(word))
        raise Refused(
            f"'{text}' is ambiguous: it may be a time of day or a duration. "
            f"Write T{text} or {length}."
        )
    if found := _moment(text):
        if found["day"] and found["day_after"]:
            raise Refused(f"'{text}' names two days. Remove one.")
        if (found["zone"] or "").startswith("-") and not (found["named"] or found["hour"]):
            raise Refused(f"'{text}' is ambiguous: its end may be a time or a zone. {_FORMS}")
        return _timestamp(text, found, now, is_past) - now
    if re.fullmatch(r"\d+[./]\d+[./]\d+.*|\d+/\d+.*", word):
        raise Refused(f"'{text}' is ambiguous: the day or the month may come first. {_FORMS}")
    try:
        return _duration(word)
    except Refused:
        raise Refused(f"{values.shown(text)} is neither a duration nor a time. {_FORMS}") from None


def _duration(word: str) -> float:
    weeks = re.fullmatch(r"(\d{1,4}) *w(?:eeks?)?", word, re.ASCII)
    return parse_duration(f"{7 * int(weeks[1])}d" if weeks else word)


def _timestamp(text: str, found: re.Match[str], now: float, is_past: bool) -> float:
    zone, clock = _zone(found["zone"]), _clock(found)
    here = datetime.fromtimestamp(now, zone)
    word = (found["day"] or found["day_after"] or "").lower()
    if word[:1].isdigit():
        day = date(*map(int, word.split("-")))
    else:  # a time of day alone is the next such time, or the last
        days = -(clock > here.time()) if is_past else clock < here.time()
        day = here.date() + timedelta(days=_DAYS_AHEAD.get(word, days))
    moment = datetime.combine(day, clock, zone)
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise Refused(
            f"'{text}' comes twice or never on {day}, when the clocks change. "
            "Add its offset from UTC, such as +01:00."
        )
    return moment.timestamp()


def _clock(found: re.Match[str]) -> time:
    if found["named"]:
        return time(_NAMED_HOURS[found["named"].lower()])
    hour = int(found["hour"] or 0)
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be from 1 to 12")
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    second = float((found["second"] or "0").replace(",", "."))
    return time(hour, int(found["minute"] or 0), int(second), int(second % 1 * 1e6))


def _zone(name: str | None) -> tzinfo | None:
    if name is None:
        return None
    if name.lower() in ("z", "utc", "gmt"):
        return timezone.utc
    if offset := re.fullmatch(r"(?:utc|gmt)?([+-])(\d\d):?(\d\d)?", name.lower()):
        length = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(length if offset[1] == "+" else -length)
    import zoneinfo

    try:
        if "/" in name:  # an abbreviation such as CST stands for several zones
            return zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    raise Refused(f"'{name}' names no single time zone. Write it like UTC, +01:00 or Europe/Oslo.")
