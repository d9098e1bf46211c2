"""Fetches in threads, so that no server and no file system can hold up the keyboard."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from pilot.cli.render.rows import brief_duration
from pilot.client.channel import Channel
from pilot.model.errors import PilotError, ServerUnavailable
from pilot.protocol import rpc
from pilot.protocol.folder import Folder

T = TypeVar("T")

Post = Callable[[Callable[[], None]], None]  # runs a function in the screen's thread, then draws

_PATIENCE = 2.0  # seconds, after which the user is told of a wait
_REST_FACTOR = 10  # a costly fetch is repeated less often, to take a tenth of the server's time
_LONGEST_REST = 60.0


class _Abandoned(Exception):
    """Nobody wants the answer any more."""


class Threads:
    """Runs work beside the screen, each with a connection of its own."""

    def __init__(self, folder: Folder, post: Post) -> None:
        self._folder = folder
        self.post = post

    def start(self, work: Callable[[Channel], None]) -> None:
        """The thread is never joined, since it may hang for good."""

        def run() -> None:
            try:
                with Channel(self._folder) as channel:
                    work(channel)
            except Exception as bug:
                self.post(partial(_raise, bug))

        threading.Thread(target=run, daemon=True).start()


def _raise(error: Exception) -> None:
    raise error


class Feed(Generic[T]):
    """Calls `fetch` again and again, and hands each answer to `take` in the screen's thread."""

    def __init__(
        self,
        threads: Threads,
        fetch: Callable[[rpc.Api], T],
        take: Callable[[T], None],
        interval: float = 1.0,
        slow_note: str = "Searching",
    ) -> None:
        self._threads, self._fetch, self._take = threads, fetch, take
        self._interval, self._slow_note = interval, slow_note
        self._wake = threading.Event()
        self._question = 0  # answers to an earlier one are dropped
        self._is_stopped = False
        self._error: PilotError | None = None
        self._answered: float | None = None
        self._fetching_since: float | None = None
        self._calling_since: float | None = None
        threads.start(self._run)

    def refresh(self) -> None:
        """Fetches again without a rest."""
        self._wake.set()

    def restart(self) -> None:
        """The question has changed: gives up the present fetch at its next RPC."""
        self._question += 1
        self._answered = None
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.restart()

    def trouble(self) -> str | None:
        """Why the last answer cannot be trusted to be the present state."""
        now, calling, fetching = time.monotonic(), self._calling_since, self._fetching_since
        if calling is not None and now - calling > _PATIENCE:
            return f"Out of date. The server has not answered for {_seconds(now - calling)}."
        if self._error:
            return "Out of date. " * isinstance(self._error, ServerUnavailable) + str(self._error)
        if fetching is not None and now - fetching > _PATIENCE:
            return f"{self._slow_note} for {_seconds(now - fetching)}."
        return None

    def age(self) -> str | None:
        """Of the last answer, if it is older than one expects."""
        seconds = 0.0 if self._answered is None else time.monotonic() - self._answered
        return _seconds(seconds) if seconds > 2 * _PATIENCE else None

    def _run(self, channel: Channel) -> None:
        question, took_before, calls = self._question, 0.0, list[float]()

        def call(method: str, *arguments: object) -> Any:
            if question != self._question:
                raise _Abandoned
            self._calling_since = began = time.monotonic()
            try:
                return channel.call(method, *arguments)
            finally:
                self._calling_since = None
                calls.append(time.monotonic() - began)

        server = rpc.api(call)
        while True:
            self._wake.clear()
            question, rest = self._question, self._interval
            if self._is_stopped:
                return
            self._fetching_since = time.monotonic()
            calls.clear()
            try:
                self._threads.post(partial(self._deliver, question, self._fetch(server)))
            except _Abandoned:
                continue
            except PilotError as error:
                self._threads.post(partial(self._fail, question, error))
            else:
                # The slowest call may be a hiccup of the server's, unless the last fetch had one.
                took = sum(calls)
                cost = max(took - max(calls, default=0.0), min(took, took_before))
                rest, took_before = max(rest, min(_REST_FACTOR * cost, _LONGEST_REST)), took
            finally:
                self._fetching_since = None
            self._wake.wait(rest)

    def _deliver(self, question: int, value: T) -> None:
        if question == self._question:
            self._error, self._answered = None, time.monotonic()
            self._take(value)

    def _fail(self, question: int, error: PilotError) -> None:
        if question == self._question:
            self._error = error


def _seconds(seconds: float) -> str:
    return brief_duration(round(seconds))
