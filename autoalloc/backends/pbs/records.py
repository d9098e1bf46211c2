"""Reads the `NAME = VALUE` listings of PBS's commands.

Their JSON is invalid in some releases, drops jobs in others, and files one limit under another.
"""

import re
from collections.abc import Iterator, Mapping

Record = Mapping[str, str]

_UNITS = ("", "k", "m", "g", "t", "p")
_WORD = 8  # bytes


def blocks(text: str, heading: str) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """The name and the attributes of each object whose first line starts with `heading`."""
    # Long values go on after a newline and a tab.
    parts = re.split(rf"^{heading}(\S+) *$", text.replace("\n\t", ""), flags=re.MULTILINE)
    for name, block in zip(parts[1::2], parts[2::2], strict=True):
        yield name, re.findall(r"^ {4,5}(\S+) = (.*?) *$", block, re.MULTILINE)


def read_records(text: str, heading: str) -> dict[str, Record]:
    """Queues, servers or nodes. A limit has a line for each user, which are joined here."""
    records: dict[str, Record] = {}
    for name, attributes in blocks(text, heading):
        record: dict[str, str] = {}
        for key, value in attributes:
            record[key] = f"{record[key]},{value}" if key in record else value
        if record:
            records[name] = record
    return records


def under(record: Record, attribute: str) -> dict[str, str]:
    """The values of an attribute such as `resources_max`, by resource."""
    prefix = f"{attribute}."
    return {key[len(prefix) :]: value for key, value in record.items() if key.startswith(prefix)}


def is_true(record: Record, attribute: str) -> bool:
    return record.get(attribute, "").lower() == "true"


def amount(text: str | None) -> float | None:
    """A number, a size in bytes or a duration in seconds. None for anything else."""
    text = (text or "").lower()
    if re.fullmatch(r"\d+(:\d+){0,2}(\.\d+)?", text):
        return sum(float(part) * 60.0**place for place, part in enumerate(text.split(":")[::-1]))
    if size := re.fullmatch(r"(\d+)([kmgtp]?)([bw])", text):
        return (int(size[1]) << 10 * _UNITS.index(size[2])) * (_WORD if size[3] == "w" else 1)
    return None
