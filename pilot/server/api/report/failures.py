"""The failed tasks of all jobs, grouped by cause as `pq why` groups those of one."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from pilot.model.selectors import named
from pilot.output.causes import shortened
from pilot.protocol.report import FailureGroup
from pilot.server.api.report.window import HOUR
from pilot.server.api.views.failure_groups import cause_key, failure_of
from pilot.server.api.views.failures import how, sentence
from pilot.server.entities.job import Job
from pilot.server.jobs.slices import Steps
from pilot.server.state import State
from pilot.server.store.records import Outcome

_MOST_EXAMINED = 500  # of a job's failures with one reason and exit code
_MOST_LARGE_SAMPLES = 8  # in one job; the samples for its further exit codes are small
_SMALL_SAMPLE = 10
_MOST_GROUPS, _SHOWN_GROUPS = 5000, 10
_UNITS = 10  # to find one cause


@dataclass
class _Sample:
    """Of one job's failures with one reason and exit code. Each is as likely to be in it."""

    size: int
    count: int = 0
    cores: float = 0.0
    hosts: set[str] = field(default_factory=set)  # up to two
    kept: list[tuple[int, Outcome, float]] = field(default_factory=list)


@dataclass
class _Group:
    how: str
    words: str | None  # those of its example
    example: str
    tasks: float = 0.0
    cores: float = 0.0
    is_estimate: bool = False
    jobs: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)


class Failures:
    def __init__(self, state: State) -> None:
        self._state = state
        self._count = 0
        self._groups: dict[object, _Group] = {}
        self._samples: dict[object, _Sample] = {}  # of the present job
        self._random = random.Random(0)

    def add(self, task: int, outcome: Outcome, cores: float) -> None:
        key = outcome.reason, outcome.exit_code
        if (sample := self._samples.get(key)) is None:
            is_large = len(self._samples) < _MOST_LARGE_SAMPLES
            sample = self._samples[key] = _Sample(_MOST_EXAMINED if is_large else _SMALL_SAMPLE)
        self._count += 1
        sample.count += 1
        sample.cores += cores
        if len(sample.hosts) < 2:
            sample.hosts.update(outcome.nodes[:1])
        if len(sample.kept) < sample.size:
            sample.kept.append((task, outcome, cores))
        elif (place := self._random.randrange(sample.count)) < sample.size:
            sample.kept[place] = task, outcome, cores

    def end_job(self, job: Job) -> Steps[None]:
        samples, self._samples = self._samples, {}
        dropped = self._state.forgetting.costs.jobs
        for sample in samples.values():
            found: dict[object, list[tuple[int, Outcome, float]]] = defaultdict(list)
            for each in sorted(sample.kept, key=lambda each: each[0]):
                if self._state.forgetting.costs.jobs != dropped:  # its entries may be gone
                    return
                found[self._group_for(job, *each[:2])].append(each)
                yield _UNITS
            for key, members in found.items():
                if group := self._groups.get(key):
                    _count(group, job.id, sample, members)

    def groups(self) -> tuple[list[FailureGroup], int]:
        """The largest, and how many tasks failed in other ways."""
        largest = sorted(self._groups.values(), key=lambda group: -group.tasks)[:_SHOWN_GROUPS]
        shown = list(map(_shown, largest))
        is_all = len(shown) == len(self._groups)
        return shown, 0 if is_all else max(self._count - sum(each["tasks"] for each in shown), 0)

    def _group_for(self, job: Job, task: int, outcome: Outcome) -> object:
        failure = failure_of(self._state, job, task, outcome)
        key = cause_key(failure)
        if key not in self._groups and len(self._groups) < _MOST_GROUPS:
            words = failure.cause.line if failure.cause else sentence(job, outcome).strip()
            first_line = shortened(words.splitlines()[0]) if words else None
            self._groups[key] = _Group(how(outcome), first_line, f"{job.id}.{task}")
        return key


def _count(
    group: _Group, job: int, sample: _Sample, members: list[tuple[int, Outcome, float]]
) -> None:
    is_sampled, all_cores = sample.count > len(sample.kept), sum(each[2] for each in sample.kept)
    group.tasks += len(members) * sample.count / len(sample.kept)
    group.cores += all_cores and sample.cores * sum(each[2] for each in members) / all_cores
    group.is_estimate |= is_sampled
    group.jobs.add(job)
    if len(group.hosts) < 2:
        hosts = (host for _, outcome, _ in members for host in outcome.nodes[:1])
        group.hosts.update(sample.hosts if is_sampled else hosts)


def _shown(group: _Group) -> FailureGroup:
    return {
        "tasks": round(group.tasks),
        "is_estimate": group.is_estimate,
        "core_hours": group.cores / HOUR,
        "how": group.how,
        "words": group.words,
        "jobs": named(group.jobs),
        "example": group.example,
        "host": next(iter(group.hosts)) if len(group.hosts) == 1 else None,
    }
