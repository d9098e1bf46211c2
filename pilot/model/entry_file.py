"""The text of a file of entries, which may be endless, and may mix encodings as listings do."""

import codecs
import re
import select
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from pilot.model import limits
from pilot.model.encodings import decode_legacy, wide_or_marked
from pilot.model.errors import Refused
from pilot.model.units import format_size

# Not in `limits`, whose older copy a running program of 0.1.0 has; see `pilot.protocol.legacy`.
MOST_ENTRIES = 10_000_000
_BLOCK_BYTES = 1 << 16
_LINE_BYTES = limits.MIB  # with the white space around an entry
_NAMES_TRIED = 1000
# The parts of a file that are decoded each by itself, where they are not ASCII.
_LINE = re.compile(rb"(?<![^\n])[^\n\x80-\xff]*[\x80-\xff][^\n]*")
_JSON_STRING = re.compile(rb'(?<![^\n"])[^\n"\x80-\xff]*[\x80-\xff][^\n"]*')


def check_amount(count: int, size: int) -> None:
    if count > MOST_ENTRIES:
        raise Refused(f"there are over {MOST_ENTRIES:,} entries. Split them among several jobs.")
    if size > limits.MESSAGE_BYTES:
        most = format_size(limits.MESSAGE_BYTES)
        raise Refused(f"it is over the limit of {most}. Split it among several jobs.")


def too_long(what: str) -> Refused:
    most = format_size(limits.ENTRY_BYTES)
    return Refused(f"{what}; the limit is {most}. Put it in a file, and pass the path.")


class EntryFile:
    """`exists` says whether some bytes are the name of a file."""

    def __init__(self, file: BinaryIO, exists: Callable[[bytes], bool] = lambda _: False) -> None:
        self._file = file
        self._exists = exists
        self._is_marked = False

    def lines(self) -> Iterator[str]:
        """It holds only bytes until the whole is known to be within the limits."""
        pieces, rest, count, number = [], b"", 0, 1
        for block in self._blocks():
            piece, end, rest = (rest + block).rpartition(b"\n")
            number += piece.count(b"\n") + len(end)
            if len(rest) > _LINE_BYTES:
                raise too_long(f"line {number} takes over {format_size(_LINE_BYTES)}")
            count += len(piece.translate(None, b" \t\v\f").split())
            check_amount(count, 0)
            pieces.append(piece)
        pieces.append(rest)
        return chain.from_iterable(text.split("\n") for text in self._decoded(pieces, _LINE))

    def json_text(self) -> str:
        return next(self._decoded([b"".join(self._blocks())], _JSON_STRING))

    def _decoded(self, pieces: list[bytes], part: re.Pattern[bytes]) -> Iterator[str]:
        """What is not UTF-8 keeps its bytes, unless all points to a file saved as Windows-1252."""
        is_legacy = not self._is_marked and self._is_legacy(pieces, part)
        pieces.reverse()
        while pieces:
            piece = pieces.pop()
            if is_legacy:
                piece = part.sub(lambda found: decode_legacy(found[0]).encode(), piece)
            yield piece.decode(errors="surrogateescape")

    def _is_legacy(self, pieces: list[bytes], part: re.Pattern[bytes]) -> bool:
        def parts() -> Iterator[bytes]:
            return (
                one[0] for piece in pieces if not piece.isascii() for one in part.finditer(piece)
            )

        if all(map(_is_utf8, pieces)) or any(map(_is_utf8, parts())):
            return False
        return not any(self._exists(name.strip()) for name in islice(parts(), _NAMES_TRIED))

    def _blocks(self) -> Iterator[bytes]:
        """With LF line ends."""
        number, follows_return = 1, False
        for block in filter(None, self._narrow_blocks()):
            start, follows_return = follows_return and block[0] == 10, block[-1] == 13
            block = block[start:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            before, nul, _ = block.partition(b"\0")
            number += before.count(b"\n")
            if nul:
                raise Refused(f"line {number} holds a NUL character. Give a text file.")
            yield block

    def _narrow_blocks(self) -> Iterator[bytes]:
        """Without a byte order mark, and with UTF-16 and UTF-32 turned into UTF-8."""
        rest = self._raw_blocks()
        first = next(rest, b"")
        encoding = wide_or_marked(first)
        self._is_marked = encoding is not None
        if encoding is None or encoding == "utf-8-sig":
            yield from chain([first.removeprefix(codecs.BOM_UTF8)], rest)
            return
        try:
            yield from map(str.encode, codecs.iterdecode(chain([first], rest), encoding))
        except UnicodeError:
            raise Refused(
                f"it starts as {encoding.upper()}, but is not. Save it as UTF-8."
            ) from None

    def _raw_blocks(self) -> Iterator[bytes]:
        size = 0
        while (block := self._file.read(_BLOCK_BYTES)) != b"":
            if block is None:  # a descriptor that does not block
                select.select([self._file], [], [])
                continue
            size += len(block)
            check_amount(0, size)
            yield block
            if len(block) < _BLOCK_BYTES and self._file.isatty():
                return  # another read would wait for a second Ctrl-D


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
