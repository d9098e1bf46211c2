"""A worker's end of the relay. Output waits in a file on local disk until the server has it."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

from pilot.output.relay import ANYWHERE, WRITE, FileOperation

_BATCH_BYTES = 2 << 20
_BATCH_REQUESTS = 1000

UNANSWERED = object()


class RemoteFile:
    """A file that the server writes for this worker. `inode` 0 means any file at that path."""

    def __init__(self, sender: "Sender", path: str, inode: int = 0, size: int = 0) -> None:
        self._sender, self.path, self.inode, self._size = sender, path, inode, size
        self.error: str | None = None

    def append(self, data: bytes) -> None:
        if self.error:
            raise OSError(0, self.error)
        self._sender.spool(self, self._size, data)
        if self._size != ANYWHERE:
            self._size += len(data)


class _Write(NamedTuple):
    file: RemoteFile
    offset: int
    spooled_at: int
    length: int


class Sender:
    """Sends file operations in batches, one at a time. Writes are resent after a reconnect."""

    def __init__(self, send: Callable[[Sequence[FileOperation]], object], folder: str) -> None:
        self._send, self._folder = send, folder
        self._spool: IO[bytes] | None = None
        self._spooled = self._delivered = 0  # bytes, ever
        self._spool_start = 0
        self._writes: deque[_Write] = deque()
        self._questions: deque[tuple[FileOperation, Callable[[Any], object]]] = deque()
        self._waiters: deque[tuple[int, Callable[[], object]]] = deque()
        self._in_flight: tuple[int, int] | None = None  # how many questions and writes
        self._connected = False

    @property
    def backlog(self) -> int:
        return self._spooled - self._delivered

    def ask(self, request: FileOperation, then: Callable[[Any], object]) -> None:
        """Sends an operation. `then` gets the answer, or `UNANSWERED` if the connection breaks.

        It is never resent, since another attempt may have the file by then.
        """
        if self._connected:
            self._questions.append((request, then))
        else:
            then(UNANSWERED)

    def spool(self, file: RemoteFile, offset: int, data: bytes) -> None:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        position, rest = self._spooled - self._spool_start, data
        while rest:
            rest = rest[os.pwrite(self._spool.fileno(), rest, position + len(data) - len(rest)) :]
        self._writes.append(_Write(file, offset, position, len(data)))
        self._spooled += len(data)

    def when_delivered(self, then: Callable[[], object]) -> None:
        """Runs `then` once the server has all that is spooled now, or is out of reach."""
        if self._connected and self.backlog:
            self._waiters.append((self._spooled, then))
        else:
            then()

    def connected(self) -> None:
        self._connected = True
        self.flush()

    def disconnected(self) -> None:
        self._connected, self._in_flight = False, None
        while self._questions:
            self._questions.popleft()[1](UNANSWERED)
        while self._waiters:
            self._waiters.popleft()[1]()

    def flush(self) -> None:
        if self._in_flight or not self._connected or not (self._questions or self._writes):
            return
        requests, size = [request for request, _ in self._questions], 0
        for file, offset, position, length in self._writes:
            if size >= _BATCH_BYTES or len(requests) >= _BATCH_REQUESTS:
                break
            assert self._spool
            data = os.pread(self._spool.fileno(), length, position)
            requests.append(FileOperation(WRITE, file.path, 0, file.inode, offset, data))
            size += length
        self._in_flight = (len(self._questions), len(requests) - len(self._questions))
        self._send(requests)

    def answered(self, answers: Sequence[Any] | str) -> None:
        """Takes the server's answers to the batch in flight, or one error for all of it."""
        if self._in_flight is None:
            return
        (questions, writes), self._in_flight = self._in_flight, None
        if isinstance(answers, str):
            answers = [answers] * (questions + writes)
        for answer in answers[questions:]:
            write = self._writes.popleft()
            write.file.error = write.file.error or answer
            self._delivered += write.length
        if self._spool and not self._writes:
            self._spool.truncate(0)
            self._spool_start = self._spooled
        for answer in answers[:questions]:
            self._questions.popleft()[1](answer)
        while self._waiters and self._waiters[0][0] <= self._delivered:
            self._waiters.popleft()[1]()
