"""RPCs to a folder's server, for one thread at a time. Every command imports this: keep it light.

A lost connection shows at once, through ZeroMQ's monitor. The RPC is then sent again to whichever
server holds the folder, since all but a few are safe to repeat.
"""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import zmq

from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol import edits, rpc, wire
from pilot.protocol.access import Access, NoServer, ServerStarting, find_server
from pilot.protocol.claims import Claim, latest_claim
from pilot.protocol.connection import Crowded, OtherProtocol, dial, error_of
from pilot.protocol.folder import Folder
from pilot.protocol.process_limit import NO_PROCESSES, has_room_for
from pilot.protocol.schema import Malformed
from pilot.protocol.views import ServerInfo

_LOCAL_PATIENCE = 60.0  # with a server whose process we can see to be alive
_REMOTE_PATIENCE = 10.0  # with one on another host, until it first answers
_REMOTE_SILENCE = 60.0  # and afterwards
_CROWDED_PATIENCE = 10.0
_SUCCESSOR_PATIENCE = 10.0  # for the next server, with an edit that may be half done
_CROWDED_PAUSE = 0.5
_LONGEST_RESTART = 30.0
_CHECK_INTERVAL = 2.0
_LOOK_INTERVAL = 0.05
_MOST_STARTS = 3
_MOST_RESENDS = 20
_PING = 0  # the RPC id of pings whose answer only shows that the server lives


class Lost(ServerUnavailable):
    """The connection broke, and with it the pushes that it had asked for."""


class Channel:
    """Connects at the first RPC. A missing server is waited for `patience` seconds."""

    def __init__(self, folder: Folder, patience: float = 0.0) -> None:
        self.folder = folder
        self.has_repeated_edit = False  # whose answer then counts only what was left to do
        self._patience = patience
        self._link: _Link | None = None
        self._last_rpc = _PING

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def api(self) -> rpc.Api:
        return rpc.api(self.call)

    @property
    def starting_api(self) -> rpc.Api:
        """Like `api`, but starts a server if there is none."""
        return rpc.api(partial(self.call, start=True))

    def single_try_api(self, deadline: float = math.inf) -> rpc.Api:
        """Uses the present connection or raises `Lost`: for callers that depend on its pushes."""
        return rpc.api(partial(self.call_once, deadline=deadline))

    def close(self) -> None:
        """The next RPC connects again."""
        link, self._link = self._link, None
        if link:
            link.close()

    def connect(self, *, start: bool = False, deadline: float = math.inf) -> ServerInfo:
        """With `start`, starts a server if there is none. Deadlines are `time.monotonic`'s."""
        if self._link and self._link.is_broken():
            self.close()
        if self._link is None:
            self._link = self._open(start, deadline, self._patience)
        return self._link.connection.info

    def reconnect(self, start: bool = False) -> None:
        """After `Lost`: it also waits a moment for the next server."""
        self.close()
        self._link = self._open(start, math.inf, max(self._patience, _SUCCESSOR_PATIENCE))

    def call(self, method: str, *arguments: object, start: bool = False) -> Any:
        """Makes an RPC, and repeats it if the connection breaks. `api` is its typed form."""
        if method in edits.METHODS:
            return self._edit(method, arguments, start)
        for _ in range(_MOST_RESENDS):
            self.connect(start=start)
            try:
                value = self.call_once(method, *arguments)
            except Lost:
                if method in ("stop", "leave"):
                    return None  # that server is gone, and its successor was not meant
            else:
                return value
        raise self._keeps_dropping()

    def _edit(self, method: str, arguments: tuple[object, ...], start: bool) -> Any:
        arguments = edits.pinned(method, arguments, partial(self._newest_job, start))
        self.connect(start=start)
        with contextlib.suppress(Lost):
            return self.call_once(method, *arguments)
        if method in edits.NOT_REPEATABLE:
            raise ServerUnavailable(edits.cut_short(method, "The server went away."))
        self.has_repeated_edit = True
        if method == "forget":
            arguments = (arguments[0], True)
        try:
            for _ in range(_MOST_RESENDS):
                self.reconnect(start)
                with contextlib.suppress(Lost):
                    return self.call_once(method, *arguments)
            raise self._keeps_dropping()
        except (Refused, ServerUnavailable) as error:  # a refusal would say that nothing changed
            raise ServerUnavailable(edits.cut_short(method, error)) from None

    def _newest_job(self, start: bool) -> int:
        try:
            page = self.call("jobs", ("last",), (), 0, start=start)
        except OtherProtocol:
            raise
        except Refused:  # there is none
            return 0
        return int(page["rows"][0]["id"])

    def _keeps_dropping(self) -> ServerUnavailable:
        return ServerUnavailable(f"The server keeps dropping this request. See {self.folder.log}.")

    def call_once(self, method: str, *arguments: object, deadline: float = math.inf) -> Any:
        """The untyped form of `single_try_api`."""
        link = self._connected()
        self._last_rpc += 1
        link.connection.send_rpc(self._last_rpc, method, arguments)
        while frame := self._receive(link, deadline, None):
            kind, fields = frame
            if kind == wire.PUSH:
                link.pushes.append(fields)
            elif fields[0] == self._last_rpc:
                if kind == wire.ERROR:
                    raise error_of(fields)
                return fields[1]
        self.close()
        raise Lost(f"The server on {link.access.host} did not answer in time.")

    def earlier_pushes(self) -> list[tuple[Any, ...]]:
        """Takes the pushes that arrived before the latest answer."""
        link = self._connected()
        found = list(link.pushes)
        link.pushes.clear()
        return found

    def pushes(self, deadline: float, wake: int | None = None) -> list[tuple[Any, ...]]:
        """(topic, value) pairs; none if the deadline comes or `wake` is readable first."""
        link = self._connected()
        found = self.earlier_pushes()
        frame = link.connection.receive() if found else self._receive(link, deadline, wake)
        while frame:
            if frame[0] == wire.PUSH:
                found.append(frame[1])
            frame = link.connection.receive()
        return found

    def send(self, kind: str, *fields: object) -> None:
        """Sends a frame that is no RPC, on the present connection."""
        self._connected().connection.send(kind, *fields)

    def frame(self, deadline: float, wake: int) -> tuple[str, tuple[Any, ...]] | None:
        """The next frame of any kind; none if the deadline comes or `wake` is readable first."""
        return self._receive(self._connected(), deadline, wake)

    def post(self, method: str, *arguments: object) -> None:
        """Makes an RPC on the present connection, and does not wait for its answer."""
        self._last_rpc += 1
        self._connected().connection.send_rpc(self._last_rpc, method, arguments)

    def _connected(self) -> "_Link":
        if self._link is None:
            raise Lost("The connection to the server is closed.")
        return self._link

    def _receive(
        self, link: "_Link", deadline: float, wake: int | None
    ) -> tuple[str, tuple[Any, ...]] | None:
        try:
            return link.receive(deadline, wake)
        except Lost:
            self.close()
            raise

    def _open(self, start: bool, deadline: float, least_patience: float) -> "_Link":
        began, starts = time.monotonic(), 0
        restart_seen = math.inf
        while True:
            try:
                access = find_server(self.folder)
                patience = 0.0
                _require_threads()
                patience = _LOCAL_PATIENCE if _is_local(access) else _REMOTE_PATIENCE
                # Short tries notice a successor soon, and later, longer ones suit a slow server.
                seconds = min(1 + time.monotonic() - began, max(deadline - time.monotonic(), 1))
                return _Link(self.folder, access, min(seconds, patience / 2))
            except NoServer as error:
                failure: ServerUnavailable = error
                is_restarting = _is_restarting(self.folder, restart_seen)
                restart_seen = min(restart_seen, time.monotonic()) if is_restarting else math.inf
                patience = _LOCAL_PATIENCE if is_restarting else least_patience
                if start and starts < _MOST_STARTS and not is_restarting:
                    from pilot.client.launch import start_server

                    start_server(self.folder)
                    began, starts = time.monotonic(), starts + 1
                    continue
            except ServerStarting as error:
                failure, patience = error, _starting_patience(self.folder)
            except Crowded as error:
                failure, patience = error, _CROWDED_PATIENCE
                time.sleep(_CROWDED_PAUSE)
            except ServerUnavailable as error:
                failure = error
            if time.monotonic() >= min(began + max(patience, least_patience), deadline):
                raise failure
            time.sleep(_LOOK_INTERVAL)


class _Link:
    """One unbroken connection to one server."""

    def __init__(self, folder: Folder, access: Access, timeout: float) -> None:
        self._pid: int | None = None
        self.connection = dial(access, timeout)
        self.access = access
        self.pushes: deque[tuple[Any, ...]] = deque()
        self._folder = folder
        self._monitor = self.connection.socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED,
            f"inproc://monitor-{os.urandom(8).hex()}",
        )
        self._pid = os.getpid()
        self._unanswered = 0
        self._next_check = time.monotonic() + _CHECK_INTERVAL

    def is_broken(self) -> bool:
        return self._pid != os.getpid() or bool(zmq.zmq_poll([(self._monitor, 1)], 0))

    def receive(self, deadline: float, wake: int | None) -> tuple[str, tuple[Any, ...]] | None:
        socket = self.connection.socket
        sources = [(s, zmq.POLLIN) for s in (socket, self._monitor, wake) if s is not None]
        while True:
            seconds = max(min(deadline, self._next_check) - time.monotonic(), 0)
            ready: dict[Any, int] = dict(zmq.zmq_poll(sources, math.ceil(seconds * 1000)))
            now = time.monotonic()
            if socket in ready and (frame := self.connection.receive()):
                self._unanswered, self._next_check = 0, now + _CHECK_INTERVAL
                kind, fields = frame
                if kind == wire.REPLY and fields[0] == _PING and fields[1]["dropped"]:
                    raise Lost("This client fell too far behind the server.")
                return frame
            if self._monitor in ready:
                raise Lost(f"The connection to the server on {self.access.host} broke.")
            if now >= self._next_check:
                self._next_check = now + _CHECK_INTERVAL
                self._check()
            if ready or now >= deadline:
                return None

    def _check(self) -> None:
        """Checks the folder and pings, as a dead host or a frozen server breaks no connection."""
        try:
            replaced = find_server(self._folder).epoch != self.access.epoch
        except ServerUnavailable:
            replaced = True
        self._unanswered += 1
        silent = self._unanswered * _CHECK_INTERVAL > _REMOTE_SILENCE
        if replaced or (silent and not _is_local(self.access)):
            raise Lost(f"The server on {self.access.host} no longer answers.")
        self.connection.send_rpc(_PING, "ping", ())

    def close(self) -> None:
        # After a fork the sockets are the parent's. A monitor without a reader blocks ZeroMQ.
        if self._pid == os.getpid() and not self.connection.socket.closed:
            self.connection.socket.disable_monitor()
            self._monitor.close(0)
            self.connection.close()

    __del__ = close


@contextlib.contextmanager
def restarting(folder: Folder) -> Iterator[None]:
    """Hold this from `leave` until the next server listens: RPCs then wait instead of failing."""
    with contextlib.suppress(OSError), open(_restart_mark(folder), "wb") as file:
        file.write(wire.pack(Claim.of_this_process(0)))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(_restart_mark(folder))


def _restart_mark(folder: Folder) -> str:
    return f"{folder.path}/restarting"


def _is_restarting(folder: Folder, first_seen: float) -> bool:
    """The mark's date may be another host's, so the caller times it. A stale one is removed."""
    try:
        if time.monotonic() - first_seen > _LONGEST_RESTART:
            os.unlink(_restart_mark(folder))
        with open(_restart_mark(folder), "rb") as file:
            return not Claim(*wire.unpack(file.read())).is_provably_dead()
    except OSError:
        return False
    except (Malformed, TypeError):  # from an older release, or on a full disk
        return True


@cache
def _require_threads() -> None:
    """Only until it has passed once: ZeroMQ starts its two at the first connection."""
    if not has_room_for(2):
        raise ServerUnavailable(f"pq cannot connect, since {NO_PROCESSES}. End some.")


def _is_local(access: Access) -> bool:
    return access.host == os.uname().nodename


def _starting_patience(folder: Folder) -> float:
    claim = latest_claim(folder)
    return _LOCAL_PATIENCE if claim and claim.is_local else _REMOTE_PATIENCE
