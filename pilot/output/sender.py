"""A worker's end of the relay. Output waits in a file on local disk until the server has it."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any, NamedTuple
from weakref import WeakValueDictionary

from pilot.output.relay import ANYWHERE, WRITE, FileOperation

_BATCH_BYTES = 2 << 20
_BATCH_REQUESTS = 1000

UNANSWERED = object()


class RemoteFile:
    """A file that the server writes for this worker. `inode` 0 means any file at that path."""

    def __init__(self, sender: "Sender", path: str, inode: int = 0, size: int = 0) -> None:
        self._sender, self.path, self.inode, self._size = sender, path, inode, size
        self.start = size
        self.error: str | None = None

    @property
    def size(self) -> int:
        """Once the server has all that was appended."""
        return self._size

    def append(self, data: bytes) -> None:
        if self.error:
            return
        self._sender.spool(self, self._size, data)
        if self._size != ANYWHERE:
            self._size += len(data)


class _Write(NamedTuple):
    file: RemoteFile
    offset: int
    spooled_at: int
    length: int


class _Question(NamedTuple):
    operation: FileOperation
    then: Callable[[Any], object]
    is_wanted: Callable[[], bool]


class _Waiter(NamedTuple):
    until: int  # bytes delivered
    then: Callable[[], object]
    on_progress: Callable[[], object]


class Sender:
    """Sends file operations in batches, one at a time. Writes are resent after a reconnect."""

    def __init__(
        self,
        send: Callable[[Sequence[FileOperation]], object],
        folder: str,
        on_work: Callable[["Sender"], object] = lambda _: None,
    ) -> None:
        self._send, self._folder, self._on_work = send, folder, on_work
        self._spool: IO[bytes] | None = None
        self._spooled = self._delivered = 0  # bytes, ever
        self._spool_start = 0
        self._writes: deque[_Write] = deque()
        self._questions: deque[_Question] = deque()
        self._waiters: deque[_Waiter] = deque()
        self._in_flight: tuple[int, int] | None = None  # how many questions and writes
        self._connected = False

    @property
    def backlog(self) -> int:
        return self._spooled - self._delivered

    @property
    def is_idle(self) -> bool:
        return not (self._questions or self._writes)

    def close_spool(self) -> None:
        """For an idle sender. It makes a new file when it needs one."""
        if self._spool:
            self._spool.close()
            self._spool = None

    def ask(
        self,
        request: FileOperation,
        then: Callable[[Any], object],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Sends an operation. `then` gets the answer, or `UNANSWERED` if the connection breaks.

        It is never resent, since another attempt may have the file by then.
        """
        if self._connected:
            self._questions.append(_Question(request, then, is_wanted))
            self._on_work(self)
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
        self._on_work(self)

    def when_delivered(
        self, then: Callable[[], object], on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """Runs `then` once the server has all that is spooled now, or is out of reach."""
        if self._connected and self.backlog:
            self._waiters.append(_Waiter(self._spooled, then, on_progress))
        else:
            then()

    def connected(self) -> None:
        self._connected = True
        self.flush()

    def disconnected(self) -> None:
        self._connected, self._in_flight = False, None
        while self._questions:
            self._questions.popleft().then(UNANSWERED)
        while self._waiters:
            self._waiters.popleft().then()

    def flush(self) -> None:
        if self._in_flight or not self._connected:
            return
        self._questions = deque(each for each in self._questions if each.is_wanted())
        if self.is_idle:
            return
        requests, size = [question.operation for question in self._questions], 0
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
            self._questions.popleft().then(answer)
        while self._waiters and self._waiters[0].until <= self._delivered:
            self._waiters.popleft().then()
        for waiter in self._waiters:
            waiter.on_progress()


class Senders:
    """A sender for each job, so that a folder which hangs on the server holds up only its own."""

    def __init__(self, send: Callable[[int, Sequence[FileOperation]], object], folder: str) -> None:
        """`send` also gets the job's id, which `answered` must repeat."""
        self._send, self._folder = send, folder
        self._by_job: WeakValueDictionary[int, Sender] = WeakValueDictionary()
        self._active: dict[Sender, None] = {}
        self._connected = False

    @property
    def backlog(self) -> int:
        return sum(sender.backlog for sender in self._active)

    def of(self, job: int) -> Sender:
        if (sender := self._by_job.get(job)) is None:
            send = partial(self._send, job)
            sender = self._by_job[job] = Sender(send, self._folder, self._active.setdefault)
            if self._connected:
                sender.connected()
        return sender

    def connected(self, when_delivered: Callable[[], object]) -> None:
        self._connected, senders = True, list(self._by_job.values())
        left = len(senders) + 1

        def one_has_delivered() -> None:
            nonlocal left
            if not (left := left - 1):
                when_delivered()

        for sender in senders:
            sender.connected()
            sender.when_delivered(one_has_delivered)
        one_has_delivered()

    def disconnected(self) -> None:
        self._connected = False
        for sender in list(self._by_job.values()):
            sender.disconnected()

    def flush(self) -> None:
        for sender in self._active:
            sender.flush()

    def answered(self, job: int, answers: Sequence[Any] | str) -> None:
        if sender := self._by_job.get(job):
            sender.answered(answers)

    def close_idle(self) -> None:
        for sender in [each for each in self._active if each.is_idle]:
            sender.close_spool()
            del self._active[sender]
