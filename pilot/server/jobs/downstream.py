"""Which failed and canceled tasks could run again, as far as their parents go.

*Downstream* of some tasks is what was canceled because of them, however many jobs away. A job's
parents have lower ids than it has, so one pass in order of id finds all of that.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from pilot.model.job import CANCELED, DEPENDENCY, FINISHED, WAITING
from pilot.server.entities.job import Job
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.slices import Steps
from pilot.server.jobs.task_parents import AT_ONCE, all_tasks, in_parts
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Outcome
from pilot.server.store.writer import READY

Scope = Collection[int] | None  # the ids of some of a job's tasks; None is all of them

_READY = (CANCELED, READY)
_IDS_AT_ONCE = 2000
_MOST_EXAMINED = 500  # jobs, where no slices are possible


class Parent(NamedTuple):
    """A job, or one task of it."""

    job: int
    task: int | None = None


class Assumed:
    """Tasks that count as waiting, since a dry run has found that they would be revived."""

    def __init__(self) -> None:
        self.jobs: dict[int, bytearray | None] = {}  # marks by position; None for all
        self.counts: Counter[int] = Counter()  # by job

    def add(self, job: Job, tasks: Collection[int]) -> None:
        if job.id not in self.jobs:
            self.jobs[job.id] = bytearray(job.count)
        if marks := self.jobs[job.id]:
            for task in tasks:
                marks[job.position_of(task) or 0] = 1

    def has(self, job: Job, task: int) -> bool:
        marks = self.jobs.get(job.id, b"")
        return marks is None or bool(marks and marks[job.position_of(task) or 0])


NOTHING_ASSUMED = Assumed()


class Downstream:
    def __init__(self, reader: StoreReader, lookup: JobLookup) -> None:
        self._reader = reader
        self._lookup = lookup

    def has_canceled(self, job: Job) -> bool:
        """Whether a job that comes right after this one has lost tasks for a dependency."""
        later = self._reader.jobs_not_finished(job.id + 1, job.id + 100 * _IDS_AT_ONCE)
        unended = self._lookup.unended
        later = [each for each in later if each not in unended or unended[each].canceled]
        others = filter(None, map(self._lookup.find, later[:_MOST_EXAMINED]))
        children = (each for each in others if scope_of(each, {job.id: None}) != ())
        return any(each.canceled and self._has_lost_tasks(each) for each in children)

    def later_jobs(self, first: int, last: int) -> Iterator[list[int]]:
        """The ids of those that have not finished, in parts."""
        for start in range(first, last + 1, _IDS_AT_ONCE):
            yield self._reader.jobs_not_finished(start, min(start + _IDS_AT_ONCE - 1, last))

    def failed_parent(self, job: Job, assumed: Assumed = NOTHING_ASSUMED) -> Parent | None:
        """A parent of the whole job that will not finish."""
        if job.started is not None:
            return None
        for parent in self._reader.unfinished_among(job.record.after):
            if parent not in assumed.jobs:
                return Parent(parent)
        for parent, task in job.record.after_tasks:
            if self._states(parent, [task], assumed)[task] == CANCELED:
                return Parent(parent, task)
        return None

    def failing_parent(self, job: Job, assumed: Assumed = NOTHING_ASSUMED) -> Parent | None:
        """Like `failed_parent`, or else one that goes on, but with tasks that will not finish."""
        if found := self.failed_parent(job, assumed):
            return found
        for parent_id in job.record.after if job.started is None else ():
            parent = self._lookup.unended.get(parent_id)
            if parent is None and parent_id in assumed.jobs:
                parent = self._lookup.find(parent_id)
            if parent and parent.failed + parent.canceled > assumed.counts[parent_id]:
                return Parent(parent_id)
        return None

    def failed_own_parent(self, job: Job, task: int | None) -> Parent:
        """Likewise for `--after-each`, where there is one. Without a task, it names a job."""
        for parent_id in job.record.after_each:
            parent = self._lookup.find(parent_id)
            if task is not None:
                if self._states(parent_id, [task], NOTHING_ASSUMED)[task] == CANCELED:
                    return Parent(parent_id, task)
            elif parent.failed + parent.canceled if parent else self._never_finished(parent_id):
                return Parent(parent_id)
        return Parent(job.record.after_each[0])

    def has_lost_a_parent(self, job: Job) -> bool:
        """Whether an `--after-each` parent that did not finish has been forgotten."""
        gone = (each for each in job.record.after_each if self._lookup.find(each) is None)
        return any(map(self._never_finished, gone))

    def may_be_doomed(self, job: Job) -> bool:
        """False if no task of an `--after-each` parent has failed or was canceled."""
        parents = filter(None, map(self._lookup.find, job.record.after_each))
        return any(each.failed or each.canceled for each in parents) or self.has_lost_a_parent(job)

    def verdicts(
        self, job: Job, tasks: Mapping[int, Outcome | None], assumed: Assumed = NOTHING_ASSUMED
    ) -> dict[int, bool]:
        """For each task, whether it is ready. One whose parent will not finish is left out."""
        found = dict.fromkeys(tasks, True)
        for parent in job.record.after_each:
            asked = [n for n in found if not ((outcome := tasks[n]) and outcome.attempt)]
            for task, state in self._states(parent, asked, assumed).items():
                if state == CANCELED:
                    del found[task]
                elif state == WAITING:
                    found[task] = False
        return found

    def rest_that_could_run(self, job: Job, assumed: Assumed | None = None) -> Steps[int]:
        """Counts the tasks of its canceled `rest` that no parent dooms. `assumed` gets them."""
        if not job.record.after_each:
            if assumed:
                assumed.jobs[job.id] = None
            return job.rest
        count = 0
        for ids in all_tasks(job):
            rows = self._reader.task_states(job.id, ids)
            rest = {n: None for n in ids if n not in job.tasks and rows.get(n, _READY)[1] == READY}
            able = self.verdicts(job, rest, assumed or NOTHING_ASSUMED)
            if assumed and able:
                assumed.add(job, able)
            count += len(able)
            yield len(ids) // 4
        return count

    def unfinished(self, job: Job, ids: Sequence[int]) -> dict[int, Outcome | None]:
        """Those that have failed or were canceled. One of the canceled `rest` has no outcome."""
        rows, found = self._reader.task_states(job.id, ids), {}
        for task in (task for task in ids if task not in job.tasks):
            state, in_round = rows.get(task, (WAITING, None))
            if state != FINISHED and in_round == job.round:
                found[task] = self._reader.outcomes(job.id, task, task).get(task)
            elif state != FINISHED and job.rest_canceled:
                found[task] = None
        return found

    def in_scope(
        self, job_id: int, scope: Scope
    ) -> Iterator[tuple[Job, dict[int, Outcome | None]]]:
        """Its unfinished tasks in parts, each with the job as it is now.

        The canceled `rest` is left out, unless `scope` names tasks of it.
        """
        parts, first = in_parts(sorted(scope or ())), 0
        while job := self._lookup.find(job_id):
            if scope is None:
                if not (rows := self._reader.unfinished(job.id, job.round, first, AT_ONCE)):
                    return
                first = next(reversed(rows)) + 1
                yield job, dict(rows)
            elif ids := next(parts, None):
                yield job, self.unfinished(job, ids)
            else:
                return

    def count(self, roots: Mapping[int, Scope]) -> Steps[int]:
        """How many tasks `--downstream` would revive now."""
        scopes, assumed, count = dict(roots), Assumed(), 0
        for ids in self.later_jobs(min(roots) + 1, self._lookup.last_job) if roots else ():
            for job in filter(None, map(self._lookup.find, ids)):
                if (scope := scope_of(job, scopes)) != ():
                    scopes[job.id] = joined(scope, scopes.get(job.id, ()))
                    count += yield from self._count_in(job, scope, assumed)
                yield job.units
            yield 1
        return count

    def _count_in(self, job: Job, scope: Scope, assumed: Assumed) -> Steps[int]:
        count = 0
        if not job.canceled or self.failing_parent(job, assumed):
            return count
        if scope is None and job.rest_canceled and is_dependency(job, None):
            count += yield from self.rest_that_could_run(job, assumed)
        for now, tasks in self.in_scope(job.id, scope):
            lost = {n: outcome for n, outcome in tasks.items() if is_dependency(now, outcome)}
            if able := self.verdicts(now, lost, assumed):
                assumed.add(now, able)
            count += len(able)
            yield len(tasks)
        assumed.counts[job.id] = count
        return count

    def _has_lost_tasks(self, job: Job) -> bool:
        if job.cancel_reason == DEPENDENCY or (job.rest_canceled and is_dependency(job, None)):
            return True
        rows = self._reader.unfinished(job.id, job.round, 0, AT_ONCE)
        return any(outcome.reason == DEPENDENCY for outcome in rows.values())

    def _never_finished(self, job: int) -> bool:
        return any(self._reader.unfinished_among([job]))

    def _states(self, parent_id: int, tasks: Sequence[int], assumed: Assumed) -> dict[int, str]:
        """`FINISHED`, `WAITING`, or `CANCELED` for any other end and for one that is unknown."""
        if (parent := self._lookup.find(parent_id)) is None:
            return dict.fromkeys(tasks, CANCELED if self._never_finished(parent_id) else FINISHED)
        found = self._lookup.task_states(parent_id, tasks)
        for task, state in found.items():
            if state not in (FINISHED, WAITING):
                found[task] = WAITING if assumed.has(parent, task) else CANCELED
        return found


def scope_of(job: Job, scopes: Mapping[int, Scope]) -> Scope:
    """The job's tasks that must wait for any of these to finish; `()` if there are none."""
    record = job.record
    if any(map(scopes.__contains__, record.after)):
        return None
    for parent, task in record.after_tasks:
        if (scope := scopes.get(parent, ())) is None or task in scope:
            return None
    found: Scope = ()
    for parent in record.after_each:
        found = joined(found, scopes.get(parent, ()))
    return found


def joined(one: Scope, other: Scope) -> Scope:
    if one is None or other is None:
        return None
    return {*one, *other} if one and other else one or other


def is_dependency(job: Job, outcome: Outcome | None) -> bool:
    """Whether a task was canceled for a dependency. Without an outcome it is of the `rest`."""
    reason = outcome.reason if outcome else job.rest_canceled and job.rest_canceled[0]
    return reason == DEPENDENCY
