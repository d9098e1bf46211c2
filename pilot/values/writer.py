"""Puts values into one lease's folder, each only once."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Iterable

from pilot.model.errors import Refused
from pilot.model.limits import MIB
from pilot.model.units import format_size
from pilot.protocol.calls import StoredValue
from pilot.protocol.folder import sync_folder
from pilot.values import files
from pilot.values.pickles import Chunks

_REMEMBERED = 4096  # values; the folder is asked about older ones
_MOST_RECENT, _RECENT_BYTES = 8, 256 * MIB

_writers: "weakref.WeakValueDictionary[bytes, LeaseWriter]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_writers.clear)  # their locks may be held for good


class LeaseWriter:
    """Any number of threads may share it. Values count as stored only after `sync`."""

    def __init__(self, root: str, lease: str) -> None:
        self._root, self._lease = root, lease
        self._known: dict[bytes, None] = {}  # digests, oldest first
        self._drafts: dict[StoredValue, str] = {}
        self._has_new_links = False
        self._recent: list[tuple[StoredValue, bytes]] = []  # the latest first; see `_identify`
        self._writing, self._syncing = threading.Lock(), threading.Lock()

    def store(self, chunks: Chunks) -> StoredValue:
        value = self._identify(chunks)
        if value.digest not in self._known:
            self._add(value, chunks)
        return value

    def adopt(self, root: str, value: StoredValue) -> StoredValue:
        """Takes over a value of another lease, which may be another server's."""
        own = value._replace(lease=self._lease)
        if own.digest not in self._known:
            self._add(own, files.pieces_of(files.path_of(root, value)), value.lease)
        return own

    def sync(self) -> None:
        """Raises nothing: the calls that need a value fail if it is missing, and no others."""
        if not (self._drafts or self._has_new_links or self._syncing.locked()):
            return
        with self._syncing:
            self._has_new_links = False
            for value, draft in self._drafts.copy().items():
                try:
                    files.commit(draft, self._root, value)
                except OSError as error:
                    files.remove(draft)
                    self._known.pop(value.digest, None)
                    logging.getLogger("pilot").warning("%s", self._refusal(value, error))
                del self._drafts[value]
            with contextlib.suppress(OSError):
                sync_folder(f"{self._root}/{self._lease}")

    def _identify(self, chunks: Chunks) -> StoredValue:
        """A value that soon comes again is then held, since comparing is quicker than hashing."""
        data, recent = chunks[0], self._recent
        if len(chunks) > 1 or len(data) > _RECENT_BYTES:
            return files.identify(self._lease, chunks)
        if found := next((each for each in recent if _is_equal(each[1], data)), None):
            value, held = found
        else:
            value, held = files.identify(self._lease, chunks), b""
            if (value, b"") in recent:
                held = bytes(data)
                value = files.identify(self._lease, [held])  # another thread may have changed it
        recent = [(value, held), *(each for each in recent if each[0] != value)][:_MOST_RECENT]
        while sum(each.size for each, _ in recent) > _RECENT_BYTES:
            recent.pop()
        self._recent = recent
        return value

    def _add(
        self, value: StoredValue, chunks: Iterable[bytes | memoryview], other_lease: str = ""
    ) -> None:
        if (other := _writers.get(value.digest)) and other is not self:
            other.sync()
            other_lease = other_lease or other._lease
        with self._writing:
            try:
                if value not in self._drafts and not files.is_there(self._root, value):
                    folder = files.make_folder(self._root, self._lease)
                    is_linked = other_lease and files.link(self._root, value, other_lease)
                    if is_linked or files.link_from_any(self._root, value):
                        self._has_new_links = True
                    else:
                        self._drafts[value] = files.write_draft(folder, chunks)
            except OSError as error:
                raise self._refusal(value, error) from error
            self._known[value.digest], _writers[value.digest] = None, self
            if len(self._known) > _REMEMBERED:
                del self._known[oldest := next(iter(self._known))]
                _writers.pop(oldest, None)

    def _refusal(self, value: StoredValue, error: OSError) -> Refused:
        return Refused(
            f"Cannot store a value of {format_size(value.size)} in {self._root}: {error.strerror}. "
            "Make room with `pq forget`, or set PQ_DIR to a folder that has some."
        )


def _is_equal(held: bytes, data: bytes | memoryview) -> bool:
    """`==` would compare a memoryview byte by byte."""
    return held is data or (len(held) == len(data) and held.startswith(data))
