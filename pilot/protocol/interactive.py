"""What a client and a worker say to each other for `pq exec` and `pq run --pty`.

An *attachment* joins one client to one process, and is known by a random token. Its packets go
through the server, which neither reads nor stores them. Each end numbers its messages, and keeps
them until the other has confirmed them, so an attachment outlasts a restart of the server.

    client  ──Open──▶                     worker
            ◀──Started──
            ◀──Data, Credit, Shut──▶
            ──Resize, Signal, HangUp──▶
            ◀──Ended──
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pilot.protocol import wire
from pilot.protocol.schema import Malformed, read, reader

STDIN, STDOUT, STDERR = 0, 1, 2
BEAT = 1.0  # seconds between two signs of life
CHUNK = 1 << 16  # the most data in one message
WINDOW = 1 << 19  # a sender pauses while so much `cost` has no `Credit`
_LEAST_COST = 256  # or a window of single bytes would overflow the server's queue


class Resize(NamedTuple):
    lines: int
    columns: int


class Terminal(NamedTuple):
    size: Resize
    erase: bytes  # what the backspace key sends
    variables: dict[str, str]  # such as TERM
    has_stderr: bool  # if not, stderr gets a pipe


class Open(NamedTuple):
    """Starts a command beside the task's; or the task's own, if `is_own`."""

    command: tuple[str, ...]  # empty for a shell
    terminal: Terminal | None
    shell: str = ""  # the user's
    is_own: bool = False


class Started(NamedTuple):
    note: str | None = None


class Data(NamedTuple):
    stream: int
    data: bytes


class Credit(NamedTuple):
    """Data of this `cost` has been passed on."""

    cost: int


class Shut(NamedTuple):
    """The client's input is at its end, or nobody reads this output any more."""

    stream: int


class Signal(NamedTuple):
    number: int


class HangUp(NamedTuple):
    """The client is leaving."""


class Ended(NamedTuple):
    """The worker's last message."""

    code: int | None  # None if the command was cut short, or never began
    message: str | None = None


Message = Open | Started | Data | Credit | Shut | Resize | Signal | HangUp | Ended

# A message's code is its place here, so new ones go last.
_KINDS: tuple[Any, ...] = (Open, Started, Data, Credit, Shut, Resize, Signal, HangUp, Ended)


class _Packet(NamedTuple):
    number: int  # of its message, or else of the sender's next
    received: int  # how many messages its sender has
    has_gap: bool = False  # its sender asks for all later ones again
    code: int | None = None
    body: Any = None


def cost(data: bytes) -> int:
    return max(len(data), _LEAST_COST)


def is_first(packet: bytes) -> bool:
    """Whether the sender of this packet has heard nothing yet. May raise `Malformed`."""
    return read(_Packet, wire.unpack(packet)).received == 0


class Line:
    """One end of an attachment: delivers each message once and in order, though packets get lost.

    Call `beat` every `BEAT` seconds. That is how the other end notices a loss.
    """

    def __init__(self, transmit: Callable[[bytes], object]) -> None:
        self._transmit = transmit
        self._unconfirmed: deque[Message] = deque()
        self._sent = self._received = 0
        self._has_asked = False  # since the last beat

    @property
    def is_confirmed(self) -> bool:
        """Whether the other end has all that was sent."""
        return not self._unconfirmed

    def send(self, message: Message) -> None:
        self._unconfirmed.append(message)
        self._sent += 1
        self._put(self._sent - 1, message)

    def beat(self) -> None:
        self._has_asked = False
        self._transmit(wire.pack(_Packet(self._sent, self._received)))

    def take(self, data: bytes) -> Message | None:
        """The packet's message, if it has one and it is the next. May raise `Malformed`."""
        packet = read(_Packet, wire.unpack(data))
        if packet.received > self._sent:
            raise Malformed("it confirms what was never sent")
        while len(self._unconfirmed) > self._sent - packet.received:
            self._unconfirmed.popleft()
        if packet.has_gap:
            for number, message in enumerate(self._unconfirmed, -len(self._unconfirmed)):
                self._put(self._sent + number, message)
        if packet.number > self._received and not self._has_asked:
            self._has_asked = True
            self._transmit(wire.pack(_Packet(self._sent, self._received, has_gap=True)))
        if packet.number != self._received or packet.code is None:
            return None
        self._received += 1
        if packet.code not in range(len(_KINDS)):  # of a later release
            return None
        found: Message = reader(_KINDS[packet.code])(packet.body)
        return found

    def _put(self, number: int, message: Message) -> None:
        code = _KINDS.index(type(message))
        self._transmit(wire.pack(_Packet(number, self._received, False, code, message)))
