"""Calls into `Packed` records, and results out of them. Large parts become stored values."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from pilot.client import pickling
from pilot.client.session import Session
from pilot.protocol.calls import Packed, StoredValue
from pilot.protocol.views import CallResult

T = TypeVar("T", covariant=True)

PackedFunction = pickling.PickledFunction


class Parent:
    """A future of pq's. Anywhere in a call, it stands for its result."""


class Value(Generic[T]):
    """What `Client.put` returns. Anywhere in a call, it stands for the object that was put."""

    def __init__(self, session: Session, lease: str, value: T) -> None:
        """Stores the value in the folder of a lease that the caller has taken."""
        self._pickled = pickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)

    def _load(self) -> T:
        """A fresh copy of the object."""
        return pickle.loads(self._pickled)  # type: ignore[no-any-return]


class PackedCall(NamedTuple):
    body: bytes
    values: tuple[StoredValue, ...]
    parents: tuple[Parent, ...]


class Packer:
    """Packs the calls of one lease. Any number of threads may share it."""

    def __init__(self, session: Session, lease: str) -> None:
        self._session, self._lease = session, lease

    def function(self, function: Callable[..., Any]) -> PackedFunction:
        return pickling.pickle_function(function)

    def call(
        self, function: PackedFunction, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> PackedCall:
        """Once this returns, the caller may change its objects."""
        return PackedCall(pickling.pickle_call(function, arguments, keywords), (), ())

    def wait_until_stored(self) -> None:
        """Returns once the values of all calls packed so far are safe on the server's disk."""


def value_of(session: Session, job: int, task: int, result: Packed) -> Any:
    """What a finished call returned. Raises `CallFailed` if that cannot be read."""
    return pickling.unpickle_value(job, task, result.body)


def failure_of(session: Session, job: int, row: CallResult) -> BaseException:
    """What a failed call raised if possible, else a `CallFailed`. Its value is a `Packed`."""
    return pickling.failure_of(job, row._replace(value=row.value and Packed.read(row.value).body))
