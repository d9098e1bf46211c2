"""The listings of workers, and of queues with their allocations."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pilot.cli.render.table import DIM, Line, Styled
from pilot.cli.top import columns
from pilot.cli.top.finding import Window
from pilot.cli.top.listing import Answer, Listing, Question
from pilot.cli.top.pages import AllocationPage
from pilot.cli.top.view import Hint, View
from pilot.cli.top.work import Tasks
from pilot.model.search import Search
from pilot.protocol.rpc import Api
from pilot.protocol.views import AllocationView, QueueView, WorkerView

_LEGEND = Styled("   CPUs and GPUs: used/reserved/offered", DIM)


class Workers(Listing[WorkerView]):
    """The live ones: all, or those of a queue or an allocation."""

    nothing = "No worker is connected."

    def __init__(self, bought_by: str | None = None) -> None:
        super().__init__()
        self._bought_by = bought_by
        self.title = f"Workers of {bought_by}" if bought_by else "Workers"

    def fetch(self, server: Api, question: Question) -> Answer:
        search = Search(question.filter, states=())
        rows = [
            worker
            for worker in server.workers(False)
            if self._bought_by is None or self._bought_by in _buyers(worker)
            if search.is_in(
                *(str(worker["id"]), worker["host"], worker["state"], worker["reason"]),
                *(worker["allocation"], *worker["allocs"], *worker["tags"]),
            )
        ]
        return Answer(Window(rows))

    def heading(self, width: int, height: int) -> list[Line]:
        return [self.title_line(_LEGEND)]

    def key_of(self, row: WorkerView) -> Hashable:
        return row["id"]

    def cells(self, row: WorkerView) -> columns.Cells:
        return columns.worker_cells(row)

    def hints(self) -> list[Hint]:
        return [("Enter", "its tasks"), ("/", "filters")]

    def opened(self, row: WorkerView, key: str) -> View | None:
        return Tasks(worker=row) if key == "enter" else None


def _buyers(worker: WorkerView) -> tuple[str, ...]:
    """Its allocation and its queue, unless it was started by hand."""
    allocation = worker["allocation"]
    return (allocation, allocation.rpartition(".")[0]) if allocation else ()


class _Row(NamedTuple):
    queue: QueueView
    allocation: AllocationView | None
    workers: Sequence[WorkerView]

    @property
    def name(self) -> str:
        return self.allocation["id"] if self.allocation else self.queue["name"]


class Queues(Listing[_Row]):
    title, nothing = "Queues", "There are no queues. `pq init` writes a queue file."

    def fetch(self, server: Api, question: Question) -> Answer:
        search, rows = Search(question.filter, states=()), []
        workers = defaultdict(list)
        for worker in server.workers(False):
            for name in _buyers(worker):
                workers[name].append(worker)
        for queue in server.queues(False):
            chosen = [
                _Row(queue, each, workers[each["id"]])
                for each in queue["allocations"]
                if search.is_in(each["id"], each["state"], each["batch_id"], each["reason"])
            ]
            if chosen or search.is_in(queue["name"], queue["state"], queue["reason"]):
                rows += [_Row(queue, None, workers[queue["name"]]), *chosen]
        return Answer(Window(rows))

    def heading(self, width: int, height: int) -> list[Line]:
        return [self.title_line(_LEGEND)]

    def key_of(self, row: _Row) -> Hashable:
        return row.queue["name"], row.name

    def cells(self, row: _Row) -> columns.Cells:
        return columns.queue_cells(*row)

    def hints(self) -> list[Hint]:
        return [("Enter", "its workers"), ("o", "its log"), ("/", "filters")]

    def opened(self, row: _Row, key: str) -> View | None:
        if key in ("o", "w"):
            return AllocationPage(row.name, (row.allocation or row.queue)["reason"])
        return Workers(row.name) if key == "enter" else None
