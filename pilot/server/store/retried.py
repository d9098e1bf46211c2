"""Tasks that wait out of turn have no objects: each is an unfinished outcome of an earlier round.

So a retry of a whole job only begins a new round. Single tasks get the round `READY`.
"""

from pilot.model.job import CANCELED
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Outcome
from pilot.server.store.writer import StoreWriter

NEVER_RAN = Outcome(CANCELED)  # stands for a task whose `--after-each` parents have finished

_BUFFERED = 256


class RetriedTasks:
    """Those of one job in one round. Taking a task drops its outcome."""

    __slots__ = ("_job", "_next", "_outcomes", "_reader", "_round", "_writer")

    def __init__(self, writer: StoreWriter, reader: StoreReader, job: int, in_round: int) -> None:
        self._writer, self._reader = writer, reader
        self._job, self._round = job, in_round
        self._outcomes: dict[int, Outcome] = {}  # of the next few, by task
        self._next = 0

    def add(self, task: int, outcome: Outcome) -> None:
        self._writer.put_ready(self._job, task, outcome)
        self._next = min(self._next, task)
        if self._outcomes and task < next(reversed(self._outcomes)):
            self._outcomes = {}

    def take_next(self, left: int) -> tuple[int, int]:
        """The lowest id of the `left` that there are, and its attempts so far."""
        if not self._outcomes:
            self._outcomes = self._reader.retried(
                self._job, self._round, self._next, most=min(left, _BUFFERED)
            )
        task = next(iter(self._outcomes))
        self._next = task + 1
        return task, self._taken(task, self._outcomes.pop(task))

    def take(self, task: int) -> int | None:
        """Its attempts so far, or None if it is not one of these."""
        outcome = self._reader.retried(self._job, self._round, task, task).get(task)
        if outcome is None:
            return None
        self._outcomes.pop(task, None)
        return self._taken(task, outcome)

    def _taken(self, task: int, outcome: Outcome) -> int:
        self._writer.overrule_outcome(self._job, task, outcome)
        return outcome.attempt
