"""The rows on each page. No tree is walked, so a damaged page costs only the rows on it."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from pilot.server.salvage.pages import PAGE, Pages, integer

_KEYED_BRANCH, _KEYED_LEAF, _TABLE_LEAF = 2, 10, 13  # a table's branches hold no rows
_LEAST_LOCAL = (PAGE - 12) * 32 // 255 - 23
_MOST_LOCAL = {True: PAGE - 35, False: (PAGE - 12) * 64 // 255 - 23}  # by `has_id`
_INTEGER_BYTES = (0, 1, 2, 3, 4, 6, 8)


class Row(NamedTuple):
    id: int | None  # None in an index, and in a table WITHOUT ROWID
    values: list[Any]


def rows(pages: Pages) -> Iterator[Row]:
    for number in pages.in_use():
        page = pages.read(number)
        if page and page[0] in (_KEYED_BRANCH, _KEYED_LEAF, _TABLE_LEAF):
            found = list(_rows_on(page, pages))
            yield from _in_order(found) if page[0] == _TABLE_LEAF else found


def _rows_on(page: bytes, pages: Pages) -> Iterator[Row]:
    child = 4 if page[0] == _KEYED_BRANCH else 0  # the bytes of a page's number
    for place in range(min(integer(page, 3, 2), PAGE // 6)):
        with contextlib.suppress(ValueError, IndexError, struct.error):
            start = integer(page, 8 + child + 2 * place, 2)
            size, at = _varint(page, start + child)
            row_id, at = _varint(page, at) if page[0] == _TABLE_LEAF else (None, at)
            yield Row(row_id, _values(_payload(page, at, size, row_id is not None, pages)))


def _in_order(found: list[Row]) -> Iterator[Row]:
    """Leaves out a row whose id does not fit between those of its neighbours."""
    ids = [0, *(row.id or 0 for row in found), 1 << 53]
    for row, before, own, after in zip(found, ids, ids[1:], ids[2:], strict=False):
        neighbour_is_off = before + 1 >= after or own in (before + 1, after - 1)
        if 0 < own < ids[-1] and (before < own < after or neighbour_is_off):
            yield row


def _payload(page: bytes, at: int, size: int, has_id: bool, pages: Pages) -> bytes:
    local = size
    if size > _MOST_LOCAL[has_id]:
        local = _LEAST_LOCAL + (size - _LEAST_LOCAL) % (PAGE - 4)
        local = local if local <= _MOST_LOCAL[has_id] else _LEAST_LOCAL
    parts, left, seen = [page[at : at + local]], size - local, set()
    following = integer(page, at + local) if left else 0
    while left > 0:
        more = pages.read(following)
        if following in seen or following in pages.outdated or not any(more):
            raise ValueError("the rest of the row is lost")
        seen.add(following)
        parts.append(more[4 : 4 + left])
        left, following = left - (PAGE - 4), integer(more, 0)
    data = b"".join(parts)
    if following or len(data) != size:
        raise ValueError("the row has the wrong length")
    return data


def _values(data: bytes) -> list[Any]:
    body, at = _varint(data, 0)
    header_end, values = body, list[Any]()
    while at < header_end:
        kind, at = _varint(data, at)
        size = (kind - 12) // 2 if kind >= 12 else 8 if kind == 7 else 0
        size = _INTEGER_BYTES[kind] if kind < 7 else size
        field = data[body : body + size]
        body += size
        if kind >= 12:
            values.append(field.decode() if kind % 2 else field)
        elif kind == 7:
            values.append(struct.unpack(">d", field)[0])
        elif size:
            values.append(int.from_bytes(field, "big", signed=True))
        else:
            values.append(kind - 8 if kind else None)
    if body != len(data):
        raise ValueError("the row's fields do not add up")
    return values


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for end in range(at, at + 8):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    raise ValueError("pq stores no such number")
