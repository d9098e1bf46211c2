"""A retry makes no objects: an unfinished outcome of an earlier round is a waiting task."""

from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

_BUFFERED = 256


class RetriedTasks:
    """Those of one job in one round. Taking a task drops its outcome."""

    __slots__ = ("_attempts", "_job", "_next", "_reader", "_round", "_writer")

    def __init__(self, writer: StoreWriter, reader: StoreReader, job: int, in_round: int) -> None:
        self._writer, self._reader = writer, reader
        self._job, self._round = job, in_round
        self._attempts: dict[int, int] = {}  # of the next few, by task
        self._next = 0

    def take_next(self) -> tuple[int, int]:
        """The lowest id that is left, and its attempts so far."""
        if not self._attempts:
            self._attempts = self._reader.retried(
                self._job, self._round, self._next, most=_BUFFERED
            )
        task = next(iter(self._attempts))
        self._next = task + 1
        self._writer.drop_outcome(self._job, task)
        return task, self._attempts.pop(task)

    def take(self, task: int) -> int | None:
        """Its attempts so far, or None if it is not one of these."""
        attempts = self._reader.retried(self._job, self._round, task, task).get(task)
        if attempts is not None:
            self._attempts.pop(task, None)
            self._writer.drop_outcome(self._job, task)
        return attempts
