"""The records that scontrol and sacctmgr print."""

import re
from collections.abc import Mapping

Record = Mapping[str, str]


def records(text: str, first: str) -> list[Record]:
    """Those of `scontrol --oneliner` that start with this key."""
    # A key's first value counts. Free text, such as a node's reason, comes last and may mimic keys.
    lines = (line for line in text.splitlines() if line.startswith(f"{first}="))
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


def settings(text: str) -> Record:
    """What `scontrol show config` says."""
    return dict(re.findall(r"^(\w+) *= *(.*?) *$", text, re.MULTILINE))


def table(text: str, first: str) -> list[Record]:
    """The rows of `sacctmgr --parsable2`, whose first heading is `first`."""
    rows = [line.split("|") for line in text.splitlines()]
    start = next((n for n, row in enumerate(rows) if row[0] == first), None)
    if start is None:
        return []
    headings = rows[start]
    return [
        dict(zip(headings, r, strict=True)) for r in rows[start + 1 :] if len(r) == len(headings)
    ]


def names(text: str | None) -> list[str]:
    """The items of a list with commas."""
    return [] if text in (None, "(null)", "N/A") else re.findall(r"[^,]+", text or "")
