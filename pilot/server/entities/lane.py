"""A lane: the classes that have waiting tasks, in the order in which they start."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from pilot.model.matching import Request

if TYPE_CHECKING:
    from pilot.server.entities.task_class import TaskClass


class LaneEntry(NamedTuple):
    rank: int  # minus the priority
    first_job: int
    serial: int  # breaks ties
    task_class: "TaskClass"


class Lane(list[LaneEntry]):
    """It also knows its *shapes*: the requests apart from their memory and time.

    Thousands of classes mostly have a few shapes, which tell at once that none of them can start.
    """

    __slots__ = ("_by_allocs", "_shapes")

    def __init__(self) -> None:
        # With the sorted `_amounts` of its classes. Only a lane that is asked keeps them.
        self._shapes: dict[Request, tuple[list[float], ...]] | None = None
        self._by_allocs: dict[tuple[str, ...], list[LaneEntry]] | None = None  # likewise

    def enter(self, entry: LaneEntry) -> None:
        insort(self, entry)
        if self._by_allocs is not None:
            insort(self._by_allocs.setdefault(entry.task_class.request.allocs, []), entry)
        if self._shapes is not None:
            self._count(self._shapes, entry.task_class.request)

    def leave(self, entry: LaneEntry) -> None:
        del self[bisect_left(self, entry)]
        request = entry.task_class.request
        if self._by_allocs is not None:
            line = self._by_allocs[request.allocs]
            del line[bisect_left(line, entry)]
            if not line:
                del self._by_allocs[request.allocs]
        if self._shapes is None:
            return
        columns = self._shapes[shape := _shape(request)]
        for column, amount in zip(columns, _amounts(request), strict=True):
            del column[bisect_left(column, amount)]
        if not self:
            self._shapes = None
        elif not columns[0]:
            del self._shapes[shape]

    def by_allocs(self) -> Iterable[list[LaneEntry]]:
        """Its entries in order, in a list for each value of `--alloc`."""
        if self._by_allocs is None:
            self._by_allocs = {}
            for entry in self:
                self._by_allocs.setdefault(entry.task_class.request.allocs, []).append(entry)
        return self._by_allocs.values()

    def floors(self) -> Iterator[Request]:
        """For each shape, a request that asks for no more than any class of that shape does."""
        if self._shapes is None:
            self._shapes = {}
            for entry in self:
                self._count(self._shapes, entry.task_class.request)
        for shape, (mem, limit, needed) in self._shapes.items():
            time = None if limit[0] == math.inf else limit[0]
            yield shape._replace(mem=int(mem[0]), time=time, min_time=needed[0])

    @staticmethod
    def _count(shapes: dict[Request, tuple[list[float], ...]], request: Request) -> None:
        columns = shapes.setdefault(_shape(request), ([], [], []))
        for column, amount in zip(columns, _amounts(request), strict=True):
            insort(column, amount)


def _shape(request: Request) -> Request:
    return Request(
        allocs=request.allocs,  # which choose the pool
        nodes=request.nodes,
        cpus=request.cpus,
        all_cpus=request.all_cpus,
        gpus=request.gpus,
        all_gpus=request.all_gpus,
        resources=request.resources,
    )


def _amounts(request: Request) -> tuple[float, float, float]:
    return request.mem, math.inf if request.time is None else request.time, request.time_needed
