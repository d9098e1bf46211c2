"""One pass over the attempts of the jobs in a report, which feeds all of its parts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING
from pilot.protocol.report import Advice, Rerun
from pilot.server.api.report.advice import advice_from
from pilot.server.api.report.evidence import Evidence, pool_of
from pilot.server.api.report.failures import Failures
from pilot.server.api.report.holdings import Holdings
from pilot.server.api.report.timeline import MOST_SERIES, TimelineBuilder
from pilot.server.api.report.window import HOUR, Window
from pilot.server.api.report.work_rows import GPU_WEIGHT, Ranking, Work
from pilot.server.entities.job import Job
from pilot.server.jobs.attempts import Attempts, Source
from pilot.server.jobs.costs import Cost
from pilot.server.jobs.lookup import Spans
from pilot.server.jobs.slices import Steps
from pilot.server.state import State
from pilot.server.store.records import Outcome

_IDS_AT_ONCE = 500
_MOST_ADVICE = 50


class Chosen(NamedTuple):
    """The jobs that had not ended when the window begins."""

    by_name: dict[str, list[int]]
    start: float  # of the first, and the end of the last; neither outside the window
    end: float

    @property
    def jobs(self) -> int:
        return sum(map(len, self.by_name.values()))


def choose(state: State, spans: Spans, window: Window) -> Steps[Chosen]:
    by_name: dict[str, list[int]] = defaultdict(list)
    start, end = window.now, window.since
    for first, last in spans:
        for low in range(first, last + 1, _IDS_AT_ONCE):
            high = min(low + _IDS_AT_ONCE - 1, last)
            rows = state.reader.jobs_alive_since(window.since, low, high)
            for job, record, ended in rows:
                by_name[record.name].append(job)
                start, end = min(start, record.submitted), max(end, ended or window.now)
            yield 1 + (high - low) // 50 + len(rows) // 3
    return Chosen(by_name, max(start, window.since), min(end, window.now))


class Survey:
    def __init__(self, state: State, window: Window, holdings: Holdings) -> None:
        self.jobs: list[Ranking] = []  # each of these is given every job
        self.names: Ranking | None = None  # and this the sum for every name
        self.total = Work()
        self.canceled: Counter[str] = Counter()  # tasks, by reason
        self.advice: list[Advice] = []
        self.campaigns: dict[str | None, Work] = {}
        self.costs: dict[Source, Cost] = defaultdict(Cost)
        self.attempts = Attempts(state.reader, state.lookup)
        self.failures: Failures | None = None  # these two are for the page
        self.timeline: TimelineBuilder | None = None
        self._state, self._window, self._holdings = state, window, holdings
        self._reruns: Counter[str] = Counter()
        self._rerun_cores: dict[str, float] = defaultdict(float)

    def reruns(self) -> Iterator[Rerun]:
        for reason, count in self._reruns.most_common():
            yield Rerun(reason=reason, attempts=count, core_hours=self._rerun_cores[reason] / HOUR)

    def run(self, chosen: Chosen) -> Steps[None]:
        """Name by name, so that what is pooled by name need not be kept for all at once."""
        yield from self.attempts.read_workers()
        are_few = chosen.jobs <= MOST_SERIES
        for name, ids in chosen.by_name.items():
            pools: dict[Hashable, Evidence] = {}
            named = Work(name)
            for place, job_id in enumerate(ids):
                if self.timeline and (are_few or not place):
                    one = f"{name} (job {job_id})"
                    self.timeline.begin_series(one if are_few or len(ids) == 1 else name)
                if job := self._state.lookup.find(job_id):
                    if (key := pool_of(job)) not in pools:
                        pools[key] = Evidence(job)
                    work = yield from self._add_job(job, pools[key])
                    named.add(work)
                    named.job = work.job if len(ids) == 1 else None
                yield 4
            if self.names:
                self.names.add(named)
            for evidence in pools.values():
                if evidence.jobs and (found := advice_from(evidence, self._holdings.node_mem)):
                    self.advice.append(found)
                    self.advice.sort(key=_worth, reverse=True)
                    del self.advice[_MOST_ADVICE:]
                yield 1

    def _add_job(self, job: Job, evidence: Evidence) -> Steps[Work]:
        costs: dict[Source, Cost] = defaultdict(Cost)
        earlier: Counter[str] = Counter()  # tasks that ended before the window
        finished = evidence.finished + evidence.outgrown
        if job.started is not None or job.canceled or job.failed:
            yield from self.attempts.visit(job, partial(self._take, costs, earlier, evidence))
        if evidence.finished + evidence.outgrown > finished:
            evidence.jobs.append(job.id)
        if self.failures:
            yield from self.failures.end_job(job)
        work = self._work_of(job, earlier)
        for source, cost in costs.items():
            work.cost.add(cost)
            self.costs[source].add(cost)
        if (campaign := job.record.campaign) not in self.campaigns:
            self.campaigns[campaign] = Work(campaign)
        self.campaigns[campaign].add(work)
        self.total.add(work)
        for ranking in self.jobs:
            ranking.add(work)
        return work

    def _take(
        self,
        costs: dict[Source, Cost],
        earlier: Counter[str],
        evidence: Evidence,
        task: int,
        outcome: Outcome,
        is_final: bool,
    ) -> None:
        (since, now), start, present = self._window, outcome.started, self._state.slicer.now
        end = present if outcome.ended is None else outcome.ended
        if end < since:
            earlier[outcome.state] += is_final
            return
        seconds, last = 0.0, min(end, now) if end <= present else end  # a clock was set back
        if start is not None and start <= last:
            first, source = max(start, since), self.attempts.source(outcome)
            seconds = max(last - first, 0.0)
            if seconds > 0:
                costs[source].add_attempt(outcome, seconds, seconds / (end - start))
            evidence.add(outcome, end - start)
            if self.timeline:
                self.timeline.add(self._holdings.home(source), outcome, first, last)
            if not is_final and outcome.state != RUNNING:
                reason = outcome.reason if outcome.state != CANCELED else CANCELED
                self._reruns[reason or outcome.state] += 1
                self._rerun_cores[reason or outcome.state] += seconds * (outcome.cpus or 0)
        if is_final and outcome.state == FAILED and self.failures:
            self.failures.add(task, outcome, seconds * (outcome.cpus or 0))
        elif is_final and outcome.state == CANCELED:
            self.canceled[outcome.reason or CANCELED] += 1

    def _work_of(self, job: Job, earlier: Counter[str]) -> Work:
        since, now = self._window
        if job.rest_canceled and job.rest_canceled[1] < since:
            earlier[CANCELED] += job.rest
        elif job.rest_canceled and job.rest:
            self.canceled[job.rest_canceled[0]] += job.rest
        ended = Counter({FINISHED: job.finished, FAILED: job.failed, CANCELED: job.canceled})
        waited_until = job.started or job.ended or now
        return Work(
            job.record.name,
            jobs=Counter({job.state: 1}),
            tasks=(ended - earlier) + Counter({WAITING: job.waiting, RUNNING: job.running}),
            job={
                "id": job.id,
                "campaign": job.record.campaign,
                "state": job.state,
                "waited": max(waited_until - job.record.submitted, 0.0),
                "run_time": job.time_run(now),
            },
        )


def _worth(advice: Advice) -> tuple[float, int]:
    return advice["core_hours"] + GPU_WEIGHT * advice["gpu_hours"], advice["tasks"]
