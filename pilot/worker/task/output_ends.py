"""How a run's two streams ended, and where they lie in files that its other attempts share."""

from collections.abc import Sequence
from typing import NamedTuple

from pilot.output.attempts import UNKNOWN, Extent, checksum
from pilot.output.causes import abridged
from pilot.output.paths import STDERR, STDOUT
from pilot.output.relay import ANYWHERE
from pilot.output.sender import RemoteFile
from pilot.protocol.messages import Ended
from pilot.worker.task.output_writers import PlainWriter

_KEPT_BYTES = 32 << 10  # of each stream, in which to look for the cause of a failure
_TAIL_SIZES = {STDOUT: 1024, STDERR: 2048}  # the server stores about this much of each failure


class End(NamedTuple):
    data: bytes
    size: int | None  # of the run's own file
    is_final: bool  # False if the worker had more to write to it

    @property
    def tail(self) -> str:
        return self.data[-_TAIL_SIZES[STDERR] :].decode(errors="replace")


class Ends:
    """A command writes straight to its own files, so those must be `read`. The rest is kept."""

    __slots__ = ("_is_merged", "_kept", "_targets", "found")

    def __init__(self, targets: Sequence[object], is_merged: bool) -> None:
        self._targets, self._is_merged = targets, is_merged
        self._kept: list[bytes | bytearray] = [b"", b""]
        self.found: Sequence[End] = ()  # what `read` returned

    def keep(self, stream: int, data: bytes) -> None:
        """Copies nothing for a task that prints once, or in large pieces."""
        stream = STDERR if self._is_merged else stream
        kept = self._kept[stream]
        if not kept or len(data) >= _KEPT_BYTES:
            self._kept[stream] = data
            return
        if not isinstance(kept, bytearray):
            kept = self._kept[stream] = bytearray(kept)
        kept += data
        del kept[:-_KEPT_BYTES]

    def read(self) -> list[End]:
        """Outside the loop."""
        last = self._read(STDERR)
        return [last if self._is_merged else self._read(STDOUT), last]

    def stderr_tail(self) -> str:
        return self._text(STDERR)[-_TAIL_SIZES[STDERR] :]

    def with_tails(self, ended: Ended) -> Ended:
        stdout = "" if self._is_merged else abridged(self._text(STDOUT), _TAIL_SIZES[STDOUT])
        stderr = ended.stderr_tail or abridged(self._text(STDERR), _TAIL_SIZES[STDERR])
        return ended._replace(stdout_tail=stdout or None, stderr_tail=stderr or None)

    def with_extents(self, ended: Ended) -> Ended:
        extents = self._extent(STDOUT), self._extent(STDERR)
        if extents == (UNKNOWN, UNKNOWN):
            return ended
        sums = (checksum(end.data) if end.size and end.is_final else None for end in self.found)
        return ended._replace(extents=extents, checksums=tuple(sums))

    def _read(self, stream: int) -> End:
        target, kept = self._targets[stream], bytes(self._kept[stream][-_KEPT_BYTES:])
        if type(target) is not PlainWriter:
            return End(kept, None, True)
        is_idle = target.is_idle
        data, size = target.read_end(_KEPT_BYTES)
        if is_idle:
            return End(data, size, True)
        return End(data if data.endswith(kept) else data + kept, None, size is None)

    def _text(self, stream: int) -> str:
        data = self.found[stream].data if self.found else self._kept[stream]
        return data[-_KEPT_BYTES:].decode(errors="replace")

    def _extent(self, stream: int) -> Extent:
        target = self._targets[stream]
        if type(target) is PlainWriter and target.is_own and target.is_regular:
            return target.start, self.found[stream].size if self.found else None
        if type(target) is RemoteFile and target.start != ANYWHERE:
            return target.start, None if target.error else target.size
        return UNKNOWN
