"""Frames: `[version, kind, ...]` in msgpack.

The first two places, and the `INCOMPATIBLE` frame, keep their meaning in every version, so that
peers of different versions can still tell each other so.
"""

from typing import Any

import msgpack

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.units import format_size
from pilot.protocol.schema import Malformed

# New fields, messages and methods need no new version; see `schema` and `features`. Raising it
# cuts off all live workers and clients.
PROTOCOL_VERSION = 1

INCOMPATIBLE = "incompatible"  # server to anyone: [pq's version]
RPC = "call"  # client to server: [RPC id, method, arguments, the client's version]
REPLY = "reply"  # [RPC id, value]
ERROR = "error"  # [RPC id, "refused" or "unavailable", message]
PUSH = "push"  # [topic, value]
LINK = "link"  # between server and worker: [session, sequence number, messages]
# The server relays these two; see `interactive`. No packet means that the other end is gone.
TO_TASK = "to_task"  # from a client to a worker: [token, place, packet]
FROM_TASK = "from_task"  # [token, packet]


class Incompatible(Exception):
    def __init__(self, version: int) -> None:
        super().__init__(f"it speaks protocol version {version}, this pq {PROTOCOL_VERSION}")


def pack(value: object) -> bytes:
    # Arguments and paths need not be UTF-8.
    data: bytes = msgpack.packb(value, unicode_errors="surrogateescape")
    return data


def unpack(data: bytes) -> Any:
    """Arrays come back as tuples."""
    try:
        return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Malformed(f"not msgpack: {error}") from None


_SHORTEST_WITH_MESSAGES = 24
_LINK_START = pack((PROTOCOL_VERSION, LINK, 0, 0, 0))[:-3]


def encode(kind: str, *fields: object) -> bytes:
    try:
        data = pack((PROTOCOL_VERSION, kind, *fields))
    except (UnicodeError, OverflowError) as error:
        raise Refused(f"A value cannot be sent: {error}.") from None
    # ZeroMQ would drop the connection without a word.
    if len(data) > limits.MESSAGE_BYTES:
        raise Refused(
            f"The message takes {format_size(len(data))}; the limit is "
            f"{format_size(limits.MESSAGE_BYTES)}. Send it in smaller pieces."
        )
    return data


def is_link(data: bytes) -> bool:
    """Whether it is a `LINK` frame, told without decoding. It is right for pq's own frames."""
    return data.startswith(_LINK_START)


def ends_empty(data: bytes) -> bool:
    """Whether a `LINK` frame is a heartbeat, without messages; also told without decoding."""
    return len(data) < _SHORTEST_WITH_MESSAGES and data.endswith(b"\x90")


def decode(data: bytes) -> tuple[str, tuple[Any, ...]]:
    """The kind and the fields, or `Malformed` or `Incompatible`."""
    frame = unpack(data)
    if type(frame) is not tuple or len(frame) < 2 or type(frame[0]) is not int:
        raise Malformed("not a frame")
    if frame[0] != PROTOCOL_VERSION:
        raise Incompatible(frame[0])
    if type(frame[1]) is not str:
        raise Malformed("a frame without a kind")
    return frame[1], frame[2:]
