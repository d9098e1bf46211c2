"""The encodings that text files come in."""

import codecs

# Byte order marks. UTF-32 is first, as its little-endian mark starts like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_legacy(data: bytes) -> str:
    """As Windows-1252, or as Latin-1 if it holds a byte that the former lacks."""
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return data.decode("latin-1")


def wide_or_marked(data: bytes) -> str | None:
    """The encoding, if the first bytes of a file tell it."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark is told by the zero byte in each of its ASCII characters.
    even, odd = data[:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) * 4 > len(data[:400]):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
