"""sbatch's `--begin`, in a form that pq's own option reads with the same meaning."""

import re
from datetime import datetime

from pilot.model.moments import seconds_until

_DAY_AND_CLOCK = re.compile(r"(\d{4}-\d\d-\d\d|today|tomorrow)[-T](\d\d?)(:.*)?", re.IGNORECASE)
_MONTH_FIRST = re.compile(r"(\d\d|\d(?=[/.]))[/.]?(\d\d)(?:[/.]?(\d\d))?(?:[-T ](.+))?")


def begin_of(text: str) -> str:
    """To Slurm `01:30:00` is a time of day, and the month comes before the day."""
    if re.fullmatch(r"\d\d?:\d\d:\d\d", text):
        return f"T{text}"
    if found := _DAY_AND_CLOCK.fullmatch(text):
        return f"{found[1]}T{found[2]}{found[3] or ':00'}"
    if re.fullmatch(r"now *- *\d+ *[a-z]*", text, re.IGNORECASE):
        return "now"
    if re.match(r"\d{4}-\d\d?-", text) or not (found := _MONTH_FIRST.fullmatch(text)):
        return text
    month, day, year, clock = found.groups()
    rest, this_year = f"-{month}-{day}T{clock or '00:00'}", datetime.now().year
    if year:
        return f"20{year}{rest}"
    return f"{this_year + (seconds_until(f'{this_year}{rest}') < 0)}{rest}"
