"""Holds a program's leases at the server; see `pilot.protocol.calls`.

They last as long as a connection, which ZeroMQ keeps up even while Python is busy or stopped. A
thread is needed only to take them again from the next server.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Sequence

from pilot.client.channel import Channel
from pilot.model.errors import PilotError
from pilot.protocol.folder import Folder

_LOOK_INTERVAL = 0.5


class Leases:
    """For any number of threads, but only in the process that made it."""

    def __init__(self, folder: Folder) -> None:
        self._channel = Channel(folder)
        self._lock = threading.Lock()
        self._held: set[str] = set()
        self._ending: deque[tuple[Sequence[str], bool]] = deque()
        self._told: object = None  # the connection on which all were taken
        self._has_thread = False
        self._pid = os.getpid()

    def take(self) -> str:
        """A new lease. Starts a server if there is none."""
        lease = os.urandom(8).hex()
        with self._lock:
            self._channel.starting_api.take_leases([lease])
            if not self._has_thread:
                threading.Thread(target=self._run, name="pq-leases", daemon=True).start()
                self._has_thread = True
            self._held.add(lease)
        return lease

    def end(self, leases: Sequence[str], is_complete: bool) -> None:
        """Without a server, it goes on trying in the background."""
        self.end_soon(leases, is_complete)
        with self._lock, contextlib.suppress(PilotError):
            self._tell_of_ends()

    def end_soon(self, leases: Sequence[str], is_complete: bool = True) -> None:
        """It takes no lock, so the garbage collector may call it."""
        if leases and self._pid == os.getpid():
            self._ending.append((leases, is_complete))

    def _run(self) -> None:
        while True:
            time.sleep(_LOOK_INTERVAL)
            with self._lock, contextlib.suppress(PilotError):
                if not self._held:
                    self._has_thread = False
                    self._channel.close()
                    return
                self._renew()
                self._tell_of_ends()

    def _renew(self) -> None:
        connection = self._channel.connect(deadline=time.monotonic() + _LOOK_INTERVAL)
        if connection is not self._told:
            self._channel.single_try_api().take_leases(list(self._held))
            self._told = connection
        self._channel.pushes(0)  # it raises `Lost` if the server has gone silent

    def _tell_of_ends(self) -> None:
        while self._ending:
            leases, is_complete = self._ending[0]
            self._channel.api.end_leases(leases, is_complete)
            self._ending.popleft()
            self._held.difference_update(leases)
