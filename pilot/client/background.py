"""What the client's background threads share."""

import _thread
import contextlib
import logging
import os
import select
import threading
import time
from collections.abc import Callable

from pilot.model.errors import ServerUnavailable

log = logging.getLogger("pilot")

_QUIET_ABSENCE = 5.0  # a restart is over sooner


def uninterrupted(work: Callable[[], object]) -> None:
    """Ctrl-C ends only the wait for this work. It strikes the main thread, so another does it."""
    errors: list[BaseException] = []
    working = threading.Lock()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)
        working.release()

    working.acquire()
    try:
        if threading.current_thread() is threading.main_thread():
            _thread.start_new_thread(run, ())  # Ctrl-C can break `Thread.start` itself
        else:
            run()
    except RuntimeError:  # Python is exiting, or the user may have no more threads
        run()
    working.acquire()
    if errors:
        raise errors.pop()


class Bell:
    """A descriptor by which other threads interrupt one that waits for the server."""

    def __init__(self) -> None:
        self._reader = self._writer = -1
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def fileno(self) -> int:
        return self._reader

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, b".")

    def silence(self) -> None:
        """Clears the signal. Do this before checking for work, or a later ring may be missed."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader, 1 << 16)

    def wait(self, timeout: float | None = None) -> None:
        sleeper = select.poll()
        sleeper.register(self._reader, select.POLLIN)
        sleeper.poll(None if timeout is None else timeout * 1000)

    # Closed with the last reference, so that a late `ring` cannot hit a reused descriptor.
    def __del__(self) -> None:
        if self._reader >= 0:
            os.close(self._reader)
            os.close(self._writer)


class Absence:
    """Says, once, that the server has been away for a while."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._told = False

    def note(self, error: ServerUnavailable) -> None:
        now = time.monotonic()
        if self._since is None:
            self._since = now
        elif now - self._since > _QUIET_ABSENCE and not self._told:
            self._told = True
            log.warning("pq: %s Waiting for it.", error)

    def end(self) -> None:
        if self._told:
            log.warning("pq: The server is back.")
        self._since, self._told = None, False
