"""A client's connections, shared by its threads and begun anew after a fork."""

import contextlib
import os
import threading
import weakref
from functools import partial
from typing import Any

from pilot.client.channel import Channel
from pilot.client.follower import Follower
from pilot.client.leases import Leases
from pilot.protocol import rpc
from pilot.protocol.folder import Folder

_PATIENCE = 10.0  # with a missing server, which may be on its way back
_MOST_CHANNELS = 16  # each takes several descriptors, and the server answers in turn anyway


class Session:
    """Like a `Channel`, but for any number of threads. After `close` it connects again if used."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.folder = Folder(path)
        self._begin()
        _SESSIONS.add(self)

    def _begin(self) -> None:
        self._idle: list[Channel] = []
        self._turns = threading.Semaphore(_MOST_CHANNELS)
        self._lock = threading.Lock()
        self._follower: Follower | None = None
        self.leases = Leases(self.folder)  # which outlast `close`, as executors and values do

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.folder.path,)

    def open(self) -> None:
        """Starts a server if there is none."""
        self.starting_api.ping()

    @property
    def api(self) -> rpc.Api:
        return rpc.api(self._call)

    @property
    def starting_api(self) -> rpc.Api:
        return rpc.api(partial(self._call, start=True))

    def follower(self) -> Follower:
        with self._lock:
            if self._follower is None or not self._follower.is_alive:
                self._follower = Follower(self.folder)
            return self._follower

    def close(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.close()
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __del__(self) -> None:
        if follower := getattr(self, "_follower", None):
            follower.close()

    def _call(self, method: str, *arguments: object, start: bool = False) -> Any:
        with self._turns:
            try:
                channel = self._idle.pop()
            except IndexError:
                channel = Channel(self.folder, _PATIENCE)
            try:
                return channel.call(method, *arguments, start=start)
            finally:
                self._idle.append(channel)


_SESSIONS: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _after_fork() -> None:
    """Resets all sessions in a child: the parent's threads are gone, and its locks may be held."""
    for session in _SESSIONS:
        session._begin()


os.register_at_fork(after_in_child=_after_fork)
