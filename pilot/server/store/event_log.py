"""What happened, for `pq events`. An event is stored as its time, its name and its fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pilot.server.store import records
from pilot.server.store.notices import Notices
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

_PAGE = 5000

Page = tuple[int, bytes]  # how many events, and their row's body


class ServerStarted(NamedTuple):
    host: str


class JobSubmitted(NamedTuple):
    job: int
    name: str
    tasks: int


class JobEnded(NamedTuple):
    job: int
    state: str
    name: str
    campaign: str | None


class JobRetried(NamedTuple):
    job: int


class JobModified(NamedTuple):
    job: int


class JobForgotten(NamedTuple):
    job: int


class TaskStarted(NamedTuple):
    job: int
    task: int
    attempt: int
    worker: int


class TaskRequeued(NamedTuple):
    job: int
    task: int
    attempt: int
    reason: str


class TaskEnded(NamedTuple):
    job: int
    task: int
    state: str
    reason: str | None
    exit_code: int | None


class WorkerJoined(NamedTuple):
    worker: int
    host: str
    allocation: str | None


class WorkerSetAside(NamedTuple):
    worker: int
    host: str
    reason: str


class WorkerTurnedAway(NamedTuple):
    host: str
    reason: str


class WorkerGone(NamedTuple):
    worker: int
    host: str
    state: str
    reason: str


class AllocationChanged(NamedTuple):
    allocation: str
    state: str
    batch_id: str | None
    reason: str | None


class QueueChanged(NamedTuple):
    queue: str
    state: str
    reason: str | None


class BudgetSpent(NamedTuple):
    queue: str
    budget: float
    reason: str


class WorkStuck(NamedTuple):
    job: int  # the oldest of those that wait for this cause
    tasks: int  # of them all
    reason: str


class NotifyFailed(NamedTuple):
    about: str  # the name of the event that the line was given
    job: int | None
    reason: str


# These names and the events' field names are what users see in `pq events`.
_KINDS: dict[str, Any] = {
    "server_started": ServerStarted,
    "job_submitted": JobSubmitted,
    "job_ended": JobEnded,
    "job_retried": JobRetried,
    "job_modified": JobModified,
    "job_forgotten": JobForgotten,
    "task_started": TaskStarted,
    "task_requeued": TaskRequeued,
    "task_ended": TaskEnded,
    "worker_joined": WorkerJoined,
    "worker_set_aside": WorkerSetAside,
    "worker_turned_away": WorkerTurnedAway,
    "worker_gone": WorkerGone,
    "allocation_changed": AllocationChanged,
    "queue_changed": QueueChanged,
    "budget_spent": BudgetSpent,
    "work_stuck": WorkStuck,
    "notify_failed": NotifyFailed,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class EventLog:
    def __init__(self, writer: StoreWriter, reader: StoreReader) -> None:
        self.last = reader.last_event()
        self.notices = Notices(writer, reader)
        self._writer = writer
        self._reader = reader
        self._unsaved: list[tuple[Any, ...]] = []

    def add(self, now: float, event: NamedTuple) -> None:
        self._unsaved.append((now, _NAMES[type(event)], *event))

    def notify(self, now: float, event: NamedTuple, is_wanted: bool = True) -> None:
        """Adds the event, and keeps it for the `notify` line too if it `is_wanted` there."""
        self.add(now, event)
        if is_wanted:
            self.notices.add(self.last + len(self._unsaved), self._unsaved[-1])

    def save(self) -> None:
        for start in range(0, len(self._unsaved), _PAGE):
            self._put(self._page(self._unsaved[start : start + _PAGE]))
        self._unsaved.clear()

    def prepare(self, now: float, events: Sequence[NamedTuple]) -> Page:
        """For events that are to be added later, with many others."""
        return self._page([(now, _NAMES[type(event)], *event) for event in events])

    def add_prepared(self, pages: Sequence[Page]) -> None:
        if pages:
            self.save()
        for page in pages:
            self._put(page)

    def _page(self, events: Sequence[tuple[Any, ...]]) -> Page:
        return len(events), records.events_body(self._writer.pack(events))

    def _put(self, page: Page) -> None:
        self.last += page[0]
        self._writer.put_packed_events(self.last, page[1])

    def after(self, cursor: int) -> tuple[list[dict[str, Any]], int]:
        """A page of events as mappings, and the cursor of the next page."""
        events, cursor = self._reader.events(cursor, _PAGE)
        return [shown(*event) for event in events], cursor


def shown(time: float, name: str, *values: object) -> dict[str, Any]:
    fields = _KINDS[name]._fields if name in _KINDS else ()  # a later release may have more kinds
    return {"time": time, "event": name, **dict(zip(fields, values, strict=False))}
