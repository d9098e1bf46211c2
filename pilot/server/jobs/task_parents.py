"""Dependencies on single tasks: `--after-each`, and `--after JOB.TASK`.

A task of an `--after-each` job is *unready* until its parents have finished, and until then has
neither an object nor a row. A *review* looks the parents up and makes such a task ready or cancels
it. A review may be repeated at will, so nothing of this is stored: whenever a job is opened, also
by a new server, a *sweep* reviews it against all that its parents have done.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from pilot.model.job import CANCELED, DEPENDENCY, FINISHED, WAITING
from pilot.server.entities.job import Job
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.slices import REST, Slicer, Steps
from pilot.server.store.reader import StoreReader

AT_ONCE = 250  # tasks in one review

_REVIEWS_PER_UNIT = 4  # tasks
_SPARED = 10  # slices' worth of objects


class TaskParents:
    def __init__(
        self, reader: StoreReader, lookup: JobLookup, lifecycle: Lifecycle, slicer: Slicer
    ) -> None:
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._slicer = slicer
        self._news = lifecycle.task_news
        self._children = self._news.children
        self._reviews: deque[tuple[int, Sequence[int]]] = deque()  # of a job's tasks
        self._singles: deque[tuple[int, int, int]] = deque()  # a job, and a task that it names
        self._sweeps: dict[int, Iterator[Sequence[int]]] = {}  # by job

    @property
    def is_busy(self) -> bool:
        return bool(
            self._news.ended or self._news.jobs or self._singles or self._reviews or self._sweeps
        )

    def settled(self) -> Steps[None]:
        """Waits until each job and task knows of its parents' ends."""
        while True:
            yield from self._lifecycle.released()
            if not self.is_busy:
                return
            self.advance(self._slicer.now)
            if self.is_busy:
                yield REST

    def advance(self, now: float) -> None:
        """One slice."""
        news, left = self._news, self._slicer.units * _REVIEWS_PER_UNIT
        while left > 0 and self.is_busy:
            if news.jobs:
                left -= self._follow(news.jobs.popleft())
            elif self._singles:
                left -= self._review_single(*self._singles.popleft(), now)
            elif self._reviews:
                left -= self._review(*self._reviews.popleft(), now)
            elif news.ended:
                parent = next(iter(news.ended))
                left -= self._pass_on(parent, news.ended.pop(parent))
            else:
                job_id = next(iter(self._sweeps))
                if tasks := next(self._sweeps[job_id], None):
                    self._reviews.append((job_id, tasks))
                else:
                    del self._sweeps[job_id]

    def sweep(self, job: Job) -> None:
        if job.record.after_each:
            self._sweeps[job.id] = self._ended_in_parents(job.id)

    def _follow(self, job: Job) -> int:
        """The job has been opened, or has ended. Returns the work that this took."""
        record, opened = job.record, self._lookup.unended.get(job.id)
        parents: list[tuple[int, int | None]] = [(each, None) for each in record.after_each]
        for parent, task in (*parents, *record.after_tasks, *record.after_any_tasks):
            by_task = self._children.setdefault(parent, {})
            children = by_task.setdefault(task, set())
            if opened:
                children.add(job.id)
                self._singles += [(job.id, parent, task)] if task is not None else []
            else:
                children.discard(job.id)
            if not children:
                del by_task[task]
            if not by_task:
                del self._children[parent]
        if opened:
            self.sweep(opened)
        else:
            self._sweeps.pop(job.id, None)
        return _REVIEWS_PER_UNIT * job.units

    def _pass_on(self, parent: int, tasks: list[int] | None) -> int:
        by_task = self._children.get(parent, {})
        stages = sorted(by_task.get(None, ()))
        for job in filter(None, map(self._lookup.unended.get, stages)):
            if tasks is None:
                self.sweep(job)
            else:
                self._reviews += ((job.id, some) for some in in_parts(sorted(set(tasks))))
        for task in by_task if tasks is None else tasks:
            if task is not None and task in by_task:
                self._singles += ((child, parent, task) for child in sorted(by_task[task]))
        return 1 + len(stages)

    def _review_single(self, job_id: int, parent: int, task: int, now: float) -> int:
        for must_finish in True, False:
            job = self._lookup.unended.get(job_id)
            if job is None or (parent, task, must_finish) not in job.awaited:
                continue
            state = self._lookup.task_states(parent, [task]).get(task, FINISHED)
            is_ending = task in self._lifecycle.ending_runs.tasks_of(parent)
            if must_finish and state not in (WAITING, FINISHED):
                self._lifecycle.cancel_job(job, DEPENDENCY, now)
            elif state != WAITING and (must_finish or not is_ending):
                self._lifecycle.stop_awaiting(job, (parent, task, must_finish))
        return _REVIEWS_PER_UNIT

    def _review(self, job_id: int, tasks: Sequence[int], now: float) -> int:
        job = self._lookup.unended.get(job_id)
        if job is None:
            return 1
        unready = [task for task in tasks if task in job.tasks and job.tasks[task].is_unready]
        unready += self._lookup.unready_without_objects(job, tasks)
        if unready:
            verdicts = self.verdicts(job, unready)
            self._lifecycle.make_ready(job, [n for n in verdicts if verdicts[n] == FINISHED])
            doomed = [task for task in verdicts if verdicts[task] == CANCELED]
            self._lifecycle.cancel_unready(job, doomed, DEPENDENCY, now)
        return len(tasks) // _REVIEWS_PER_UNIT + 2 * len(unready) + _REVIEWS_PER_UNIT

    def verdicts(self, job: Job, tasks: Sequence[int]) -> dict[int, str]:
        """For each task: `FINISHED` if all its parents have, `CANCELED` if one will not.

        A forgotten parent counts as finished, since its failures were passed on before it went.
        """
        found = dict.fromkeys(sorted(tasks), FINISHED)
        for parent in job.record.after_each:
            for task, state in self._lookup.task_states(parent, tasks).items():
                if state != FINISHED and found[task] != CANCELED:
                    found[task] = WAITING if state == WAITING else CANCELED
        return found

    def _ended_in_parents(self, job_id: int) -> Iterator[Sequence[int]]:
        """At least the ids of the tasks that have ended in any of them, a few at a time."""
        if (job := self._lookup.unended.get(job_id)) is None:
            return
        parents = list(map(self._lookup.find, job.record.after_each))
        if any(each and each.ended is not None and not each.finished for each in parents):
            self._lifecycle.cancel_job(job, DEPENDENCY, self._slicer.now)  # this writes no rows
            return
        for parent in job.record.after_each:
            first = 0
            while _may_be_unready(job) and (
                tasks := self._reader.tasks_with_outcomes(parent, first, AT_ONCE)
            ):
                yield tasks
                first = tasks[-1] + 1
        parents = list(map(self._lookup.find, job.record.after_each))
        if any(each is None or each.rest_canceled for each in parents):
            if len(parents) == 1 and parents[0]:
                self._cancel_rest(job, parents[0])
            has_rest = job.unready and not job.rest_canceled
            yield from all_tasks(job) if has_rest else in_parts(sorted(job.tasks))

    def _cancel_rest(self, job: Job, parent: Job) -> None:
        """Cancels a large job's doomed tasks as its `rest`, without a row for each.

        All outcomes of its one parent have been reviewed, and the `rest` of that is canceled.
        The tasks that are not doomed must become objects, so it does nothing if they are many.
        """
        units, others = self._slicer.units, job.retried + len(parent.tasks)
        if job.rest_canceled or not (
            job.unready > max(units, others) and others <= _SPARED * units
        ):
            return
        spared = self._lookup.unready_without_objects(job, parent.tasks)
        self._lifecycle.cancel_unready_rest(job, spared, self._slicer.now)


def _may_be_unready(job: Job) -> bool:
    return job.ended is None and bool(job.unready or job.tasks)


def in_parts(tasks: Sequence[int]) -> Iterator[Sequence[int]]:
    return (tasks[start : start + AT_ONCE] for start in range(0, len(tasks), AT_ONCE))


def all_tasks(job: Job) -> Iterator[Sequence[int]]:
    spans = job.record.array or ((0, job.count, 1),)
    return (part for span in spans for part in in_parts(range(*span)))
