"""The pages of text that a row opens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pilot.cli.render.details import details_lines
from pilot.cli.render.rows import counts_line
from pilot.cli.render.table import BOLD, DIM, YELLOW, Line, Styled
from pilot.cli.render.terminal import printable
from pilot.cli.top import columns
from pilot.cli.top.feed import Feed, Threads
from pilot.cli.top.finding import TaskFinder, reserved_by
from pilot.cli.top.log import Log
from pilot.cli.top.pager import Pager, rows_of, text_lines
from pilot.cli.top.view import SELECTED, TURNS, Hint, Target, View
from pilot.client.explanation import laid_out
from pilot.model.errors import Refused
from pilot.protocol.rpc import Api
from pilot.protocol.views import Explanation, FoundTask, JobView

OUTPUT, ERRORS, WHY, DETAILS = "Output", "Errors", "Why", "Details"
SECTION_KEYS = {"enter": OUTPUT, "o": OUTPUT, "e": ERRORS, "w": WHY, "d": DETAILS}

_LOG_INTERVAL = 0.5
_ALLOCATION_INTERVAL = 10.0  # the server may fetch such a log over ssh


def job_target(job: JobView) -> Target:
    is_one = sum(job["tasks"].values()) == 1
    counts = "".join(piece.text for piece in counts_line(job["tasks"]))
    return Target(job["id"], None, job["name"], job["state"] if is_one else counts)


def task_target(task: FoundTask) -> Target:
    return Target(task["job"], task["task"], task["name"], task["state"])


class _Facts(NamedTuple):
    cells: columns.Cells
    target: Target
    why: Explanation


class JobPage(View):
    """An array as a whole: its row, and below that one of several sections."""

    sections: Sequence[str] = (WHY, DETAILS)
    _task: int | None = None

    def __init__(self, job: int, section: str) -> None:
        super().__init__()
        self._job, self._section = job, section
        self._facts: _Facts | None = None
        self._table = columns.Table()
        self._pagers = {name: Pager(follows=name in (OUTPUT, ERRORS)) for name in self.sections}

    def start_feeds(self, threads: Threads) -> Sequence[Feed[Any]]:
        self._threads = threads
        return [Feed(threads, self._fetch, self._take), *self._section_feeds()]

    def _section_feeds(self) -> list[Feed[Any]]:
        take = self._pagers[self._section].take
        if self._section == WHY:
            return []
        if self._section == DETAILS:
            return [Feed(self._threads, self._fetch_details, take)]
        log = Log(self._job, self._task, stderr=self._section == ERRORS)
        return [Feed(self._threads, log.fetch, take, _LOG_INTERVAL, "Waiting for the log's file")]

    def _fetch(self, server: Api) -> _Facts:
        why = server.why(str(self._job), self._task)
        return _Facts(*self._fetch_row(server), why)

    def _fetch_row(self, server: Api) -> tuple[columns.Cells, Target]:
        (job,) = server.jobs([str(self._job)], (), 0)["rows"]
        return columns.job_cells(job, reserved_by(server, [job]).get(self._job)), job_target(job)

    def _fetch_details(self, server: Api) -> list[Line]:
        return details_lines(server.show(str(self._job), self._task))

    def _take(self, facts: _Facts) -> None:
        self._facts = facts
        self._pagers[WHY].take(text_lines(laid_out(facts.why)))

    def lines(self, width: int, height: int) -> list[Line]:
        heading: list[Line] = []
        if self._facts and height >= 6:
            heading = self._table.lines([self._facts.cells], width)
            if self._section != WHY:
                summary = text_lines(self._facts.why["summary"])[:height]
                heading += [row for line in summary for row in rows_of(line, width)][: height // 5]
            heading += [[]] * (height >= 12)
        pager = self._pagers[self._section]
        tabs = [Styled(f" {name} ", SELECTED * (name == self._section)) for name in self.sections]
        heading.append([*tabs, Styled("  Paused: End follows again." * pager.is_paused, YELLOW)])
        return [*heading, *pager.lines(width, height - len(heading))]

    def hints(self) -> list[Hint]:
        return [("Tab", "next part"), ("c", "cancels"), ("r", "retries"), ("PgUp", "scrolls")]

    def press(self, key: str) -> View | None:
        place = self.sections.index(self._section) + TURNS.get(key, 0)
        section = self.sections[place % len(self.sections)]
        if key != "enter" and SECTION_KEYS.get(key) in self.sections:
            section = SECTION_KEYS[key]
        if section == self._section:
            self._pagers[section].press(key)
            return None
        facts, *others = self.feeds
        for feed in others:
            feed.stop()
        self._section = section
        self.feeds = [facts, *self._section_feeds()]
        return None

    def target(self) -> Target | None:
        return self._facts.target if self._facts else None


class TaskPage(JobPage):
    """One task. None stands for the only task of its job."""

    sections = (OUTPUT, ERRORS, WHY, DETAILS)

    def __init__(self, job: int, task: int | None, section: str) -> None:
        super().__init__(job, section)
        self._task, self._finder = task, TaskFinder(job)

    def _fetch_row(self, server: Api) -> tuple[columns.Cells, Target]:
        task = next(self._finder.tasks_from(server, "", (self._job, self._task or 0), 1, False))
        cells = columns.task_cells(task, has_name=True)
        if self._task is None:  # an executor's job may have got more tasks since
            return cells, job_target(server.jobs([str(self._job)], (), 0)["rows"][0])
        return cells, task_target(task)


class TextPage(View):
    def __init__(self, title: str, lines: Sequence[Line] = (), follows: bool = False) -> None:
        super().__init__()
        self._title, self._pager = title, Pager(follows)
        self._pager.take(lines)

    def lines(self, width: int, height: int) -> list[Line]:
        return [[Styled(printable(self._title), BOLD)], *self._pager.lines(width, height - 1)]

    def hints(self) -> list[Hint]:
        return [("PgUp PgDn", "scroll")]

    def press(self, key: str) -> View | None:
        self._pager.press(key)
        return None


class AllocationPage(TextPage):
    """What `pq alloc logs` prints, and the whole reason for the state."""

    def __init__(self, name: str, reason: str | None) -> None:
        super().__init__(f"Log of {name}", follows=True)
        self._name = name
        self._reason = [[], *text_lines(reason, YELLOW)] if reason else []

    def start_feeds(self, threads: Threads) -> Sequence[Feed[Any]]:
        return [Feed(threads, self._fetch, self._take, _ALLOCATION_INTERVAL)]

    def _fetch(self, server: Api) -> tuple[str, list[Line]]:
        try:
            name, text = server.allocation_logs(self._name)
        except Refused as error:
            return self._name, text_lines(str(error), DIM)
        return name, text_lines(text.rstrip("\n")) if text else [[Styled("Nothing yet.", DIM)]]

    def _take(self, found: tuple[str, list[Line]]) -> None:
        self._title = f"Log of {found[0]}"
        self._pager.take([*found[1], *self._reason])
