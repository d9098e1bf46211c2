"""Text from the bytes of a file, however an editor saved it."""

from pilot.model.encodings import decode_legacy, wide_or_marked


def decode_text(data: bytes) -> str:
    """The text without a byte order mark, with LF line ends."""
    return _decode(data).replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    try:
        return data.decode(wide_or_marked(data) or "utf-8")
    except UnicodeDecodeError:
        return decode_legacy(data)
