"""Function calls and their results, as the server and the workers see them: without pickle.

A job whose `Interpreter` has a `lease` has a `Packed` record as each entry and each result. Jobs
of older clients have bare pickles.

A *lease* is a name that a live program holds at the server. Its folder in `$PQ_DIR/values` has the
large values of one `put`, or of an executor's calls with one set of options. The server removes
that folder once the lease has ended and no job names it.
"""

from typing import NamedTuple

from pilot.model.job import TaskName
from pilot.protocol import wire
from pilot.protocol.schema import read

_ONLY_A_BODY = ((), (), b"")


class StoredValue(NamedTuple):
    """A file in a lease's folder, named after the hash of its bytes."""

    lease: str
    digest: bytes
    size: int


class Packed(NamedTuple):
    """A call, an initializer, a result or an exception."""

    body: bytes  # only clients and runners read it
    values: tuple[StoredValue, ...] = ()  # that the body refers to, by their places here
    parents: tuple[TaskName, ...] = ()  # likewise, the calls whose results are its arguments
    identity: bytes = b""  # of a call with a key: equal calls of a later run have the same

    def to_bytes(self) -> bytes:
        return wire.pack(self)

    @classmethod
    def read(cls, data: bytes) -> "Packed":
        """The inverse of `to_bytes`, or `Malformed`."""
        fields = wire.unpack(data)
        # Most are only a body, and each is read several times on its way.
        if type(fields) is tuple and fields[1:] == _ONLY_A_BODY and type(fields[0]) is bytes:
            return tuple.__new__(cls, fields)
        return read(cls, fields)


class Batch(NamedTuple):
    """Calls for one job, as its tasks from `first` on."""

    job: int
    first: int
    calls: tuple[bytes, ...]


class EarlierCall(NamedTuple):
    """A call with a key, which has finished or has yet to end."""

    job: int
    task: int
    parents: tuple[TaskName, ...]
    is_outdated: bool  # it has not ended, and its job asks for other resources than are now wanted
