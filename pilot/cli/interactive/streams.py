"""The caller's standard streams, each direction served by a thread.

They are shared with other processes, so they must stay blocking. The session has to go on while
one of them blocks, or a slow reader would look like a client that has vanished.
"""

import contextlib
import errno
import os
import queue
import select
import signal
import threading
import time
from collections import deque
from typing import NamedTuple

from pilot.protocol import interactive as talk

_BACKGROUND_PAUSE = 0.2


class Failure(NamedTuple):
    stream: int
    error: OSError


Event = talk.Data | talk.Credit | talk.Shut | Failure


class Streams:
    """`events` has what the threads have done. The descriptor `wake` is readable after each."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.wake, self.waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._unwritten: queue.SimpleQueue[talk.Data] = queue.SimpleQueue()
        self._room = talk.WINDOW
        self._room_made = threading.Condition()
        threading.Thread(target=self._write_all, daemon=True).start()

    def start_reading(self) -> None:
        threading.Thread(target=self._read_all, daemon=True).start()

    def write(self, data: talk.Data) -> None:
        """A `Credit` follows, even if the write fails."""
        self._unwritten.put(data)

    def credit(self, cost: int) -> None:
        with self._room_made:
            self._room += cost
            self._room_made.notify()

    def clear_wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wake, 1 << 16)

    def _post(self, event: Event) -> None:
        self.events.append(event)
        with contextlib.suppress(BlockingIOError):
            os.write(self.waker, b"\0")

    def _read_all(self) -> None:
        # In the background, reading a terminal then fails instead of stopping the whole command.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        try:
            while data := _read():
                self._post(talk.Data(talk.STDIN, data))
                with self._room_made:
                    self._room -= talk.cost(data)
                    self._room_made.wait_for(lambda: self._room > 0)
        except OSError as error:
            self._post(Failure(talk.STDIN, error))
        else:
            self._post(talk.Shut(talk.STDIN))

    def _write_all(self) -> None:
        broken: set[int] = set()
        while True:
            stream, data = self._unwritten.get()
            try:
                if stream not in broken:
                    _write(stream, data)
            except OSError as error:
                broken.add(stream)
                self._post(Failure(stream, error))
            self._post(talk.Credit(talk.cost(data)))


def _read() -> bytes:
    while True:
        try:
            return os.read(talk.STDIN, talk.CHUNK)
        except BlockingIOError:
            select.select([talk.STDIN], [], [])
        except OSError as error:
            if error.errno == errno.EBADF:  # as nohup leaves it
                return b""
            if error.errno != errno.EIO or not os.isatty(talk.STDIN):
                raise
            time.sleep(_BACKGROUND_PAUSE)


def _write(stream: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(stream, data) :]
        except BlockingIOError:
            select.select([], [stream], [])
