"""Puts a report together.

What was paid comes from allocations and workers, and what was reserved and busy from attempts.
Every grouping sums the same attempts, so they agree.
"""

from collections.abc import Iterator, Sequence

from pilot.model.errors import Refused
from pilot.model.units import counted
from pilot.protocol import report as r
from pilot.protocol.views import Report, total_hours
from pilot.server.api.report import queue_rows
from pilot.server.api.report.failures import Failures
from pilot.server.api.report.holdings import Holdings
from pilot.server.api.report.queue_rows import QueueRows
from pilot.server.api.report.survey import Chosen, Survey, choose
from pilot.server.api.report.timeline import TimelineBuilder
from pilot.server.api.report.window import Window
from pilot.server.api.report.work_rows import Ranking, Work, by_state
from pilot.server.jobs.costs import Cost
from pilot.server.jobs.lookup import Spans
from pilot.server.jobs.slices import Steps
from pilot.server.state import State

_MOST_ROWS = 10_000
_ROWS_ON_PAGE = 12
_ROUNDING = 0.01  # seconds


def of_allocations(state: State) -> Steps[Report]:
    """The report of older clients."""
    now = state.slicer.now
    holdings = Holdings(state, Window(0.0, now))
    yield from holdings.read_allocations(with_timelines=True)
    jobs, tasks = state.lifecycle.totals.jobs(), state.lifecycle.totals.tasks()
    return {"time": now, "queues": holdings.queue_uses(), "jobs": jobs, "tasks": tasks}


def to(state: State, question: r.Question) -> Steps[r.Answer]:
    if question.by not in r.GROUPINGS:
        raise Refused(f"The server cannot report by '{question.by}'. Run `pq server restart`.")
    since = question.since if question.ago is None else state.slicer.now - question.ago
    while True:
        spans = yield from state.lookup.resolve(question.selectors or ["all"])
        forgotten = state.forgetting.costs.jobs
        answer = yield from _Builder(state, question, since).run(spans)
        if state.forgetting.costs.jobs == forgotten:  # or a job might count twice, or not at all
            return answer


class _Builder:
    def __init__(self, state: State, question: r.Question, since: float | None) -> None:
        self._state, self._question, self._since = state, question, since
        self._is_whole = not question.selectors
        self._window = Window(max(since or 0.0, 0.0), state.slicer.now)
        self._holdings = Holdings(state, self._window)
        self._survey = Survey(state, self._window, self._holdings)
        self._jobs = Ranking(r.JOB, _MOST_ROWS)
        self._jobs_on_page = Ranking(r.JOB, _ROWS_ON_PAGE)
        self._of_no_listed_job: list[r.WorkRow] = []

    def run(self, spans: Spans) -> Steps[r.Answer]:
        question, holdings, survey = self._question, self._holdings, self._survey
        yield from holdings.read_allocations(question.with_allocations)
        yield from holdings.read_workers()
        chosen = yield from choose(self._state, spans, self._window)
        if question.by == r.JOB:
            survey.jobs.append(self._jobs)
        if question.with_page:
            if chosen.jobs > _ROWS_ON_PAGE:
                survey.names = self._jobs_on_page = Ranking(r.NAME, _ROWS_ON_PAGE)
            else:
                survey.jobs.append(self._jobs_on_page)
            survey.failures = Failures(self._state)
            survey.timeline = TimelineBuilder(holdings, *self._span(chosen))
            yield from survey.timeline.lay_out()
        yield from survey.run(chosen)
        if self._is_whole:
            yield from self._add_forgotten()
        table = QueueRows(holdings, survey.costs, self._window)
        queues = self._queue_rows(table)
        rows: Sequence[r.Row] = queues
        if question.by == r.JOB:
            rows = yield from self._rows(self._jobs)
        elif question.by == r.CAMPAIGN:
            rows = yield from self._campaign_rows(_MOST_ROWS)
        uses = holdings.queue_uses() if self._is_whole else []
        for use in [] if question.with_allocations else uses:
            use["allocations"] = []
        return {
            "time": self._window.now,
            "queues": uses,
            "jobs": by_state(survey.total.jobs),
            "tasks": by_state(survey.total.tasks),
            "since": self._since,
            "by": question.by,
            "rows": rows,
            "total": _total(queues),
            "advice": survey.advice,
            "notes": list(self._notes(table)),
            "page": (yield from self._page(queues)) if question.with_page else None,
        }

    def _span(self, chosen: Chosen) -> tuple[float, float]:
        """Of the timeline. A hand-started worker may idle for weeks, so that does not widen it."""
        start, end = chosen.start, chosen.end
        for allocations in self._holdings.bought.values() if self._is_whole else ():
            for each in allocations:
                start = min(start, max(each.use["submitted"], self._window.since))
                end = max(end, each.life[1] if each.life else each.waited_until)
        return start, end

    def _add_forgotten(self) -> Steps[None]:
        work = Work()
        costs = yield from self._state.forgetting.costs.since(self._window.since)
        for source, cost in costs.items():
            self._survey.costs[source].add(cost)
            work.cost.add(cost)
        if costs:
            self._of_no_listed_job.append(work.row(r.FORGOTTEN))

    def _queue_rows(self, table: QueueRows) -> list[r.Row]:
        if not self._is_whole:
            return table.of_some_jobs()
        rows = table.of_everything(self._survey.attempts.has_met_old_ones)
        if table.gpu_seconds_of_no_job > _ROUNDING:
            cost = Cost()
            cost.gpus = table.gpu_seconds_of_no_job
            self._of_no_listed_job.append(Work(cost=cost).row(r.NO_JOB))
        return rows

    def _campaign_rows(self, most: int) -> Steps[list[r.WorkRow]]:
        ranking = Ranking(r.CAMPAIGN, most)
        yield from ranking.add_all(self._survey.campaigns.values())
        return (yield from self._rows(ranking))

    def _rows(self, ranking: Ranking) -> Steps[list[r.WorkRow]]:
        return [*(yield from ranking.rows()), *self._of_no_listed_job]

    def _page(self, queues: Sequence[r.Row]) -> Steps[r.Page]:
        survey, holdings = self._survey, self._holdings
        assert survey.failures
        assert survey.timeline
        failures, others = survey.failures.groups()
        return {
            "queues": queues,
            "campaigns": (yield from self._campaign_rows(_ROWS_ON_PAGE)),
            "jobs": (yield from self._rows(self._jobs_on_page)),
            "failures": failures,
            "other_failures": others,
            "canceled": dict(survey.canceled.most_common()),
            "reruns": list(survey.reruns()),
            "phases": list(queue_rows.phases(queues, holdings, self._window)),
            "allocations": queue_rows.idlest_allocations(holdings) if self._is_whole else [],
            "allocation_count": sum(map(len, holdings.bought.values())) * self._is_whole,
            "timeline": (yield from survey.timeline.result(only_busy_lanes=not self._is_whole)),
        }

    def _notes(self, table: QueueRows) -> Iterator[str]:
        state = self._state
        if table.unknown_ends:
            yield (
                f"An older pq did not note when {counted(table.unknown_ends, 'worker')} left, "
                "so what was paid for hand-started workers is partly unknown."
            )
        if count := self._survey.attempts.incomplete_tasks:
            yield (
                f"An older pq kept only the last attempt of {counted(count, 'task')}, "
                "so the used core-hours lack the earlier ones."
            )
        if any(row["kind"] == r.FORGOTTEN for row in self._of_no_listed_job):
            yield "Forgotten jobs count in the hours, but not in tasks, advice or the timeline."
        missing = state.lookup.last_job - state.reader.job_count() - state.forgetting.costs.jobs
        may_matter = self._since is None or self._survey.attempts.has_met_old_ones
        if missing > 0 and self._is_whole and may_matter:
            yield (
                f"The used core-hours lack {counted(missing, 'job')} "
                "that an older pq forgot, or that the store has lost."
            )


def _total(rows: Sequence[r.Row]) -> r.Row:
    rows = [row for row in rows if row["kind"] != r.PART]
    nodes = [row["node_hours"] for row in rows if row["node_hours"]]
    return {
        "kind": r.TOTAL,
        "name": None,
        "node_hours": total_hours(nodes) if nodes else None,
        "core_hours": r.total_busy_hours(row["core_hours"] for row in rows),
        "gpu_hours": r.total_busy_hours(row["gpu_hours"] for row in rows),
    }
