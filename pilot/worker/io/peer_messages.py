"""What the workers of a multi-node run say to each other.

The first node dials each of the others, on a connection that serves this run alone:

    first node                       other node
    Join             ──▶
                     ◀──             Joined, then a Heartbeat each second
    Start or Launch  ──▶
                     ◀──             Output ..., Exited
    Credit           ──▶
    Dismiss          ──▶
                     ◀──             Ending, Done

The other node may send `Trouble` at any time, and then `Ending` and `Done` without being asked.

Workers of different releases can share a run, so a kind keeps its code and the order of its
fields. Unknown kinds and extra fields are ignored. Workers of pq's first release ignore unknown
kinds too, but fail on extra fields: while they are supported, add a kind instead of a field.
"""

from typing import Any, NamedTuple

from pilot.protocol.schema import reader

COPY = 0  # the process number of a node's copy of an `--each-node` command


class Join(NamedTuple):
    """Ties this connection to a run. It may arrive before the server has sent the run."""

    run: int


class Start(NamedTuple):
    """Start this node's copy of an `--each-node` command."""

    port: int  # the task's `MASTER_PORT`
    share_lines: tuple[str, ...]  # of all nodes, in their order


class Launch(NamedTuple):
    """Run shell code for an MPI launcher on the first node."""

    process: int  # a number from 1, which `Exited` repeats
    code: str
    environment: dict[bytes, bytes]  # the launcher's
    cwd: str
    agent: str  # the path of the first node's launch agent, which `code` may mention


class Credit(NamedTuple):
    """The first node has written this many more bytes of `Output`."""

    size: int


class Dismiss(NamedTuple):
    """End all processes of the run."""


class Joined(NamedTuple):
    """This node has the run, and is ready to start processes."""

    share_line: str  # its `Share`, for the wrappers


class Heartbeat(NamedTuple):
    """Says nothing. Failing to send it tells the other node that the connection is gone."""


class Output(NamedTuple):
    """What a process has printed."""

    stream: int
    data: bytes


class Exited(NamedTuple):
    """A process has exited, and its output has been sent."""

    process: int
    status: int  # an exit code, or the negative number of a signal


class Trouble(NamedTuple):
    """The run cannot go on on this node."""

    reason: str  # as in `pilot.protocol.messages.Ended`
    message: str | None


class Ending(NamedTuple):
    """This node is ending its processes, which may take their whole grace period."""


class Done(NamedTuple):
    """No process of the run is left on this node. The last message."""

    cpu_time: float
    peak_mem: int


FromFirstNode = Join | Start | Launch | Credit | Dismiss
FromOtherNode = Joined | Heartbeat | Output | Exited | Trouble | Ending | Done
Message = FromFirstNode | FromOtherNode

_KINDS: dict[str, Any] = {
    "join": Join,
    "start": Start,
    "launch": Launch,
    "credit": Credit,
    "dismiss": Dismiss,
    "joined": Joined,
    "heartbeat": Heartbeat,
    "output": Output,
    "exited": Exited,
    "trouble": Trouble,
    "ending": Ending,
    "done": Done,
}
_CODES = {kind: code for code, kind in _KINDS.items()}


def code_of(message: Message) -> str:
    """The kind of the message's frame. The message's fields follow it."""
    return _CODES[type(message)]


def read_message(code: str, fields: tuple[Any, ...]) -> Message | None:
    """The message in a frame, or None if its kind is unknown. Raises `Malformed`."""
    kind = _KINDS.get(code)
    return None if kind is None else reader(kind)(fields)
