"""Asks for the rows around one job or task. An older server's pages are searched here instead."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import RUNNING
from pilot.model.search import Search
from pilot.protocol.rpc import Api, list_jobs, list_tasks
from pilot.protocol.views import FoundTask, JobView, TaskView, UseView

T = TypeVar("T")

HIGHEST = limits.TASK_ID  # of any id
TaskKey = tuple[int, int]

_OLDER_JOBS_AT_ONCE = 200
_OLDER_PAGE = 2000


class Window(NamedTuple):
    """Some rows of a listing, in order."""

    rows: Sequence[Any]
    at: int | None = None  # where the row that was asked for is, or would be
    has_before: bool = False
    has_after: bool = False


def window(
    before: Iterator[T], after: Iterator[T], key: Callable[[T], Hashable], reach: int
) -> Window:
    """Both iterators lead away from one row, and begin with that if it exists."""
    later, earlier = list(islice(after, reach + 1)), list(islice(before, reach + 1))
    has_before, has_after = len(earlier) > reach, len(later) > reach
    if earlier and later and key(earlier[0]) == key(later[0]):
        del earlier[0]
    return Window([*reversed(earlier), *later], len(earlier), has_before, has_after)


def _unless_older(method: str, rows: Iterator[T], otherwise: Iterator[T]) -> Iterator[T]:
    try:
        yield from rows
    except Refused as error:
        if f"'{method}'" not in str(error):
            raise
        yield from otherwise


def jobs_from(server: Api, text: str, start: int, most: int, backward: bool) -> Iterator[JobView]:
    """`most` is how many are likely to be taken."""

    def found(cursor: int | None) -> Iterator[JobView]:
        while cursor is not None:
            page = server.find_jobs(text, cursor, most, backward)
            yield from page["rows"]
            cursor = page["cursor"]

    return _unless_older("find_jobs", found(start), _older_jobs(server, text, start, backward))


def _older_jobs(server: Api, text: str, start: int, backward: bool) -> Iterator[JobView]:
    search = Search(text)
    if not any(server.status()["jobs"].values()):
        return
    newest = server.jobs(["last"], (), 0)["rows"][0]["id"]
    ids = range(min(start, newest), 0, -1) if backward else range(max(start, 1), newest + 1)
    for first in range(0, len(ids), _OLDER_JOBS_AT_ONCE):
        some = ids[first : first + _OLDER_JOBS_AT_ONCE]
        rows = list(list_jobs(server, [f"{min(some)}-{max(some)}"]))
        for job in reversed(rows) if backward else rows:
            fields = job["name"], job.get("campaign"), job["command"]
            if search.takes_job(job["id"], job["state"], *fields):
                yield job


def reserved_by(server: Api, jobs: Iterable[JobView]) -> dict[int, UseView | None]:
    running = [job["id"] for job in jobs if job["tasks"][RUNNING]]

    def found() -> Iterator[UseView | None]:
        yield from server.reserved(running) if running else ()

    return dict(zip(running, _unless_older("reserved", found(), iter(())), strict=False))


class TaskFinder:
    """Finds a job's tasks; or without a job those that run, maybe on one worker."""

    def __init__(self, job: int | None, worker: int | None = None) -> None:
        self._job, self._worker = job, worker
        self._first_ids: dict[int, int] = {}  # of an older server's pages, which never change

    def tasks_from(
        self, server: Api, text: str, start: TaskKey, most: int, backward: bool
    ) -> Iterator[FoundTask]:
        def found(cursor: TaskKey | None) -> Iterator[FoundTask]:
            while cursor is not None:
                page = server.find_tasks(self._job, self._worker, text, cursor, most, backward)
                yield from page["rows"]
                cursor = page["cursor"]

        if self._worker is not None:  # an older server does not say on which worker a task is
            return found(start)
        older = self._older_tasks(server, Search(text), start, backward)
        return _unless_older("find_tasks", found(start), older)

    def _older_tasks(
        self, server: Api, search: Search, start: TaskKey, backward: bool
    ) -> Iterator[FoundTask]:
        if self._job is None:
            jobs = list(list_jobs(server, ["all"], [RUNNING]))
        else:
            jobs = list(list_jobs(server, [str(self._job)]))
        for job in reversed(jobs) if backward else jobs:
            if job["id"] > start[0] if backward else job["id"] < start[0]:
                continue
            if self._job is None:
                running = list(list_tasks(server, str(job["id"]), None, [RUNNING]))
                tasks = reversed(running) if backward else iter(running)
            else:
                tasks = self._older_pages(server, job, start[1], backward)
            for task in tasks:
                key = task["job"], task["task"]
                fields = task.get("entry"), task["alloc"], task["reason"], task["message"]
                if (key <= start if backward else key >= start) and search.takes_task(
                    *key, task["state"], job["name"], *fields, *task["nodes"]
                ):
                    yield {**task, "name": job["name"], "reserved": None}

    def _older_pages(
        self, server: Api, job: JobView, task: int, backward: bool
    ) -> Iterator[TaskView]:
        """From the page that holds this task. The server's cursor counts tasks, and is no id."""

        def rows_from(position: int) -> Sequence[TaskView]:
            return server.tasks(str(job["id"]), None, (), position)["rows"]

        def first_id(position: int) -> int:
            if position not in self._first_ids:
                self._first_ids[position] = rows_from(position)[0]["task"]
            return self._first_ids[position]

        count = sum(job["tasks"].values())
        pages = range(0, count, _OLDER_PAGE)
        index = max(bisect_right(pages, task, key=first_id) - 1, 0)
        for position in pages[index::-1] if backward else pages[index:]:
            rows: list[TaskView] = []
            while position + len(rows) < min(position + _OLDER_PAGE, count):
                rows += rows_from(position + len(rows))  # long entries make a page shorter
            del rows[_OLDER_PAGE:]
            yield from reversed(rows) if backward else rows
