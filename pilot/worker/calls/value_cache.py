"""The values that this node's calls need, each fetched and checked once.

A value is copied to the scratch folder, where the least recently used make room for it. None goes
while a call holds it. A host that shares the server's folder uses a value where it lies if a copy
would not fit, or would be on the same disk. Any other host has to exceed the bound for a while.
"""

import contextlib
import errno
import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from pilot.model.errors import NO_SPACE
from pilot.model.units import format_size
from pilot.protocol.calls import StoredValue
from pilot.values import files, pickles, relay
from pilot.worker.calls.runner_values import Stamp, stamp_of
from pilot.worker.calls.transfers import Transfers
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch
from pilot.worker.node.scratch import OwnFolder

_IDLE_SECONDS = 300.0
_IDLE_SECONDS_BEYOND_BOUND = 5.0
_MOST_FETCHES = 4


@dataclass(slots=True, eq=False)
class _Entry:
    value: StoredValue
    run: int  # that first asked for it
    path: str = ""  # once it has been checked
    stamp: Stamp = (0, 0)  # by which a runner sees whether it has changed since
    room: int = 0  # that its copy takes
    users: int = 0
    last_used: float = 0.0
    waiting: list["Hold"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Hold:
    """One call's values, which stay until it is released."""

    then: Callable[[LaunchError | None], object] | None  # until it has been called
    entries: dict[StoredValue, _Entry] = field(default_factory=dict)
    missing: int = 0

    def paths(self, values: Iterable[StoredValue]) -> list[str]:
        return [self.entries[value].path for value in values]

    def stamps(self) -> dict[str, Stamp]:
        return {entry.path: entry.stamp for entry in self.entries.values()}

    def tell(self, error: LaunchError | None) -> None:
        then, self.then = self.then, None
        if then:
            then(error)


class ValueCache:
    def __init__(self, loop: EventLoop, transfers: Transfers, scratch: str, bound: int) -> None:
        self.root: str | None = None  # the server's folder of values, if this host shares it
        self._loop, self._transfers, self._bound = loop, transfers, bound
        self._scratch, self._folder = OwnFolder(scratch), f"{scratch}/values"
        self._entries: dict[StoredValue, _Entry] = {}
        self._idle: dict[_Entry, None] = {}  # the longest unused first
        self._copies: dict[bytes, str] = {}  # by digest: the latest, which other leases link to
        self._in_line: deque[_Entry] = deque()
        self._fetches = self._used = 0
        self._serials = itertools.count()

    def fill(self, hold: Hold, run: int, values: Iterable[StoredValue]) -> None:
        """Tells the hold when all are here, which may be at once, or when one has failed."""
        for value in values:
            if value not in hold.entries:
                if (entry := self._entries.get(value)) is None:
                    entry = self._entries[value] = _Entry(value, run)
                    self._in_line.append(entry)
                hold.entries[value] = entry
                entry.users += 1
                self._idle.pop(entry, None)
                if not entry.path:
                    entry.waiting.append(hold)
                    hold.missing += 1
        if hold.missing:
            self._fetch_more()
        else:
            hold.tell(None)

    def release(self, hold: Hold) -> None:
        hold.then, now = None, self._loop.now()
        for entry in hold.entries.values():
            entry.users -= 1
            if entry.path and not entry.users:
                entry.last_used, self._idle[entry] = now, None
        hold.entries = {}

    def distrust(self, hold: Hold) -> None:
        """One of its files could not be read, so later calls fetch them all again."""
        for entry in hold.entries.values():
            self._forget(entry)

    def tick(self, now: float) -> None:
        while entry := next(iter(self._idle), None):
            is_over = self._used > self._bound
            if now - entry.last_used < (_IDLE_SECONDS_BEYOND_BOUND if is_over else _IDLE_SECONDS):
                break
            self._remove_later(self._evict([entry]))

    def _fetch_more(self) -> None:
        while self._in_line and self._fetches < _MOST_FETCHES:
            if (entry := self._in_line.popleft()).users:
                self._fetch(entry)
            else:
                self._forget(entry)

    def _fetch(self, entry: _Entry) -> None:
        value = entry.value
        may_copy = not self.root or value.size <= self._bound
        evicted = self._evict(self._surplus(value.size)) if may_copy else []
        if not self.root or self._used + value.size <= self._bound:
            entry.room = value.size
        self._used += entry.room
        self._fetches += 1
        # A name is never used twice, since the removal of an earlier copy may still be under way.
        path = f"{self._folder}/{value.digest.hex()}.{next(self._serials)}" if entry.room else ""
        transfer = self._brought(value, path, self._copies.get(value.digest), evicted)
        fetched = partial(self._fetched, entry, path)
        self._transfers.start(entry.run, transfer, fetched, partial(self._is_wanted, entry))

    def _is_wanted(self, entry: _Entry) -> bool:
        if not entry.users:
            self._forget(entry)
        return entry.users > 0

    def _fetched(self, entry: _Entry, copy: str, result: tuple[str, Stamp] | LaunchError) -> None:
        self._fetches -= 1
        waiting, entry.waiting = entry.waiting, []
        if not isinstance(result, LaunchError) and result[0] == copy:
            self._copies[entry.value.digest] = copy
        else:
            self._used, entry.room = self._used - entry.room, 0
        if isinstance(result, LaunchError):
            self._forget(entry)
            if result.errno in NO_SPACE:
                self._remove_later(self._evict(list(self._idle)))
            for hold in waiting:
                hold.tell(result)
        else:
            entry.path, entry.stamp = result
            if not entry.users:
                entry.last_used, self._idle[entry] = self._loop.now(), None
            for hold in waiting:
                hold.missing -= 1
                if not hold.missing:
                    hold.tell(None)
        self._fetch_more()

    def _surplus(self, needed: int) -> list[_Entry]:
        surplus, over = [], self._used + needed - self._bound
        for entry in self._idle:
            if over <= 0:
                break
            if entry.room:
                surplus.append(entry)
                over -= entry.room
        return surplus

    def _evict(self, entries: list[_Entry]) -> list[str]:
        """Returns the files to remove."""
        for entry in entries:
            del self._idle[entry]
            self._forget(entry)
            self._used -= entry.room
        return [entry.path for entry in entries if entry.room]

    def _forget(self, entry: _Entry) -> None:
        if self._entries.get(entry.value) is entry:
            del self._entries[entry.value]
        if self._copies.get(entry.value.digest) == entry.path:
            del self._copies[entry.value.digest]

    def _remove_later(self, paths: list[str]) -> None:
        if paths:
            self._loop.in_thread(partial(_remove, paths), lambda _: None)

    # What follows runs in threads.

    def _brought(
        self, value: StoredValue, path: str, twin: str | None, evicted: list[str]
    ) -> relay.Transfer[tuple[str, Stamp]]:
        """Returns a checked file and its stamp: `path`, or else the one in the server's folder."""
        touch(self._folder)
        _remove(evicted)
        source = files.path_of(self.root, value) if self.root else ""
        try:
            if source and not (path and self._copied(value, source, path, twin)):
                files.check(source, value, touch)
                return source, stamp_of(source)
            if not source:
                self._make_folder()
                if not _linked(value, twin, path):
                    self._require_room(value)
                    yield from relay.download(value, path, touch)
            return path, stamp_of(path)
        except BaseException as error:
            files.remove(path)
            if isinstance(error, OSError):
                raise self._failure(value, source, error) from None
            raise

    def _copied(self, value: StoredValue, source: str, path: str, twin: str | None) -> bool:
        touch(source)
        device = os.stat(source).st_dev
        try:
            self._make_folder()
            if _linked(value, twin, path):
                return True
            is_tight = shutil.disk_usage(self._folder).free < 2 * value.size
            if is_tight or os.stat(self._folder).st_dev == device:
                return False
            with open(pickles.open_private(path), "wb") as file:
                copied = files.identify(value.lease, _written(source, file.write))
        except OSError:
            files.remove(path)
            return False  # if the trouble is the source's, checking that will meet it again
        if copied != value:
            raise files.Damaged(source)
        return True

    def _make_folder(self) -> None:
        touch(self._folder)
        self._scratch.restore()
        pickles.make_private_folder(self._folder)

    def _require_room(self, value: StoredValue) -> None:
        usage = shutil.disk_usage(self._folder)
        if value.size > usage.total:
            raise LaunchError(
                f"fetch a value of {format_size(value.size)}",
                f"the disk of {self._folder} holds only {format_size(usage.total)}. "
                "Give the worker a TMPDIR on a larger one",
            )
        if value.size > usage.free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _failure(self, value: StoredValue, source: str, error: OSError) -> LaunchError:
        if source:
            return LaunchError(f"read the value {source}", error)
        if isinstance(error, relay.ServerFileError | files.Damaged):
            return LaunchError(f"fetch the server's {files.path_of('values', value)}", error)
        return LaunchError(f"keep a value of {format_size(value.size)} in {self._folder}", error)


def _linked(value: StoredValue, twin: str | None, path: str) -> bool:
    with contextlib.suppress(OSError):
        if twin:
            files.check(twin, value, touch)
            os.link(twin, path)
            return True
    return False


def _written(source: str, write: Callable[[memoryview], object]) -> Iterator[memoryview]:
    for piece in files.pieces_of(source, touch):
        write(piece)
        yield piece


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        files.remove(path)
