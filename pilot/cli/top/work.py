"""The listings of jobs and tasks, and the status screen."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pilot.cli.render import overview
from pilot.cli.render.rows import counts_line
from pilot.cli.render.table import BOLD, DIM, Line, Styled
from pilot.cli.render.terminal import printable
from pilot.cli.top import columns
from pilot.cli.top.finding import HIGHEST, TaskFinder, Window, jobs_from, reserved_by, window
from pilot.cli.top.listing import Answer, Listing, Question
from pilot.cli.top.pages import SECTION_KEYS, JobPage, TaskPage, job_target, task_target
from pilot.cli.top.view import FIRST, LAST, Hint, Target, View
from pilot.protocol.rpc import Api
from pilot.protocol.views import FoundTask, JobView, Status, WorkerView

_HINTS = [("Enter", "opens"), ("/", "filters"), ("c", "cancels"), ("r", "retries"), ("w", "why")]
_USE_LABELS = {">CPUS": "CPUs", ">MEM": "Memory", ">GPUS": "GPUs", ">GPU MEM": "GPU memory"}
_LEAST_JOB_LINES = 4


class Jobs(Listing[JobView]):
    """All of them, the newest first."""

    title, nothing = "All jobs", overview.NO_JOBS

    def fetch(self, server: Api, question: Question) -> Answer:
        text, around, reach = question
        start = {FIRST: HIGHEST, LAST: 0}.get(around, around)
        newer, older = (jobs_from(server, text, start, reach + 1, each) for each in (False, True))
        found = window(newer, older, self.key_of, reach)
        return Answer(found, reserved_by(server, found.rows))

    def key_of(self, row: JobView) -> Hashable:
        return row["id"]

    def key_for(self, number: int) -> Hashable | None:
        return min(number, HIGHEST)

    def cells(self, row: JobView) -> columns.Cells:
        return columns.job_cells(row, self.answer.about.get(row["id"]) if self.answer else None)

    def hints(self) -> list[Hint]:
        return _HINTS

    def opened(self, row: JobView, key: str) -> View | None:
        if (section := SECTION_KEYS.get(key)) is None:
            return None
        if sum(row["tasks"].values()) == 1:
            return TaskPage(row["id"], None, section)
        return JobPage(row["id"], section) if section in JobPage.sections else Tasks(row["id"])

    def target(self) -> Target | None:
        return self.selected and job_target(self.selected)


class _Site(NamedTuple):
    status: Status
    use: columns.Cells | None


class Overview(Jobs):
    """The screen of `pq status`, whose jobs are those that matter most."""

    def __init__(self, status: Status) -> None:
        super().__init__()
        self._site = _Site(status, None)
        super().take(FIRST, Answer(Window(status["recent"]), {}))

    def fetch(self, server: Api, question: Question) -> Answer:
        status = server.status()
        workers: Sequence[WorkerView] = server.workers(False) if status["workers"]["count"] else ()
        site = _Site(status, columns.workers_use(workers) if workers else None)
        return Answer(Window(status["recent"]), (site, reserved_by(server, status["recent"])))

    def take(self, around: Hashable, answer: Answer) -> None:
        self._site, reserved = answer.about
        super().take(around, answer._replace(about=reserved))

    def heading(self, width: int, height: int) -> list[Line]:
        """Where the room is short, the queues go first and the warnings last."""
        status, use = self._site
        jobs = len(status["recent"])
        warnings = overview.warning_lines(status["warnings"], width)
        summary = overview.summary_lines(status, bars=width >= 70) + (
            [_use_line(use)] if use else []
        )
        room = height - len(warnings) - min(jobs + 2, _LEAST_JOB_LINES)
        lines = [*summary[max(len(summary) - max(room, 0), 0) :], *warnings]
        room = height - len(lines)
        if room >= 3 * _LEAST_JOB_LINES or room - jobs - 2 >= _LEAST_JOB_LINES:
            lines += overview.queue_lines(status["queues"], max(room // 2, room - jobs - 2), width)
        total = sum(status["jobs"].values())
        part = f"{jobs} of {total:,} jobs, stuck and failed ones first. Key 2 lists them all."
        return [*lines, [Styled(part, DIM)] * (total > jobs)]


def _use_line(use: columns.Cells) -> Line:
    line = [Styled("In use".ljust(9), BOLD)]
    for header, label in _USE_LABELS.items():
        if isinstance(cell := use[header], list):
            line += [Styled(f"{label} "), cell[0], Styled("   ")]
    return line


class Tasks(Listing[FoundTask]):
    """A job's tasks; or without a job those that run, maybe on one worker."""

    nothing = "No task is running."

    def __init__(self, job: int | None = None, worker: WorkerView | None = None) -> None:
        super().__init__()
        self._job, self._finder = job, TaskFinder(job, worker["id"] if worker else None)
        place = f" on worker {worker['id']} ({worker['host']})" if worker else ""
        self.title = f"Running tasks{place}" if job is None else f"Tasks of job {job}"

    def fetch(self, server: Api, question: Question) -> Answer:
        text, around, reach = question
        ends = {FIRST: (self._job or 0, 0), LAST: (self._job or HIGHEST, HIGHEST)}
        before, after = (
            self._finder.tasks_from(server, text, ends.get(around, around), reach + 1, backward)
            for backward in (True, False)
        )
        found = window(before, after, self.key_of, reach)
        return Answer(found, self._job and server.jobs([str(self._job)], (), 0)["rows"][0])

    def heading(self, width: int, height: int) -> list[Line]:
        if not (self.answer and (job := self.answer.about)):
            return [self.title_line()]
        name = Styled(printable(f"   {job['name']}"))
        return [self.title_line(name), counts_line(job["tasks"])]

    def key_of(self, row: FoundTask) -> Hashable:
        return row["job"], row["task"]

    def key_for(self, number: int) -> Hashable | None:
        return (self._job, min(number, HIGHEST)) if self._job else (min(number, HIGHEST), 0)

    def cells(self, row: FoundTask) -> columns.Cells:
        return columns.task_cells(row, has_name=self._job is None)

    def hints(self) -> list[Hint]:
        return _HINTS

    def opened(self, row: FoundTask, key: str) -> View | None:
        section = SECTION_KEYS.get(key)
        return TaskPage(row["job"], row["task"], section) if section else None

    def target(self) -> Target | None:
        return self.selected and task_target(self.selected)
