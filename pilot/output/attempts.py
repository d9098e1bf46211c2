"""Tells a task's attempts apart within a file that they all wrote to.

Nothing in the file marks them. A worker reports where its attempt's output began and ended, and
what a lost worker could not report follows from the attempts before and after.
"""

import os
import zlib
from collections.abc import Sequence
from typing import NamedTuple

Extent = tuple[int | None, int | None]  # the offsets at which an attempt's output begins and ends
UNKNOWN: Extent = (None, None)

CHECKED_BYTES = 512  # at an extent's end

NOBODY = 0  # as an attempt's number: what the file held before the first, or got after the last


class Section(NamedTuple):
    """A part of a file. It holds several attempts if nobody knows where one of them ended."""

    start: int
    end: int | None  # None is the end of the file
    first: int  # attempts
    last: int


def checksum(data: bytes) -> int:
    """Of an attempt's output, which shows later whether the file still holds that."""
    return zlib.crc32(data[-CHECKED_BYTES:])


def is_overwritten(path: str, section: Section, expected: int) -> bool:
    assert section.end is not None
    start = max(section.end - CHECKED_BYTES, section.start)
    try:
        with open(path, "rb") as file:
            return checksum(os.pread(file.fileno(), section.end - start, start)) != expected
    except OSError:
        return False  # whoever reads it will say so


def sections(extents: Sequence[tuple[int, Extent]], open_mode: str | None) -> list[Section]:
    """Divides a whole file, given the attempts that wrote to it, in order and with their numbers.

    An attempt is in no section if a later one has emptied the file.
    """
    if open_mode == "truncate":
        return [Section(0, None, extents[-1][0], extents[-1][0])]
    found: list[Section] = []
    at, first, last = 0, NOBODY, NOBODY  # of the section that is still open
    is_at_start = open_mode != "append"  # whether `at` is where the next attempt begins
    for number, (start, end) in extents:
        if start is not None and start < at:  # somebody has emptied or removed the file
            found, at, first, last = [], 0, NOBODY, NOBODY
        if start is not None:
            found.append(Section(at, start, first, last))
            at, first = start, number
        elif is_at_start:
            first = number
        last, is_at_start = number, end is not None and end >= at
        if end is not None and is_at_start:
            found.append(Section(at, end, first, last))
            at, first, last = end, NOBODY, NOBODY
    found.append(Section(at, None, first, last))
    return [each for each in found if each.last != NOBODY or each.start != each.end]
