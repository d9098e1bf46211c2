"""`pq cancel`, and other ways to cancel. It checks all of its jobs first, and goes in slices."""

from collections.abc import Sequence

from pilot.model.errors import ServerUnavailable
from pilot.model.job import CANCELED
from pilot.server.jobs.faults import BUG, Faults
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup, Targets
from pilot.server.jobs.slices import Slicer, Steps
from pilot.server.jobs.task_parents import TaskParents
from pilot.server.store.reader import StoreReader

_TASKS_AT_ONCE = 100


class Canceling:
    def __init__(
        self,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        task_parents: TaskParents,
        faults: Faults,
        slicer: Slicer,
    ) -> None:
        self.cancels = 0  # under way, so that jobs which they have yet to reach must not start
        self._slicer = slicer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._task_parents = task_parents
        self._faults = faults

    def cancel(self, targets: Targets) -> Steps[int]:
        lookup = self._lookup
        spans = yield from lookup.resolve([job for job, task in targets if task is None])
        singles = yield from lookup.single_tasks(targets)
        whole = lookup.unended_ids(spans)
        resisting = sorted(set(filter(self._faults.resists_cancel, (*singles, *whole))))
        canceled, has_put_off = 0, False
        self.cancels += 1
        for job_id, tasks in singles.items():
            if job_id not in resisting:
                canceled += yield from self._cancel_tasks(job_id, tasks, even_if_held=True)
                has_put_off |= self._lifecycle.is_releasing(job_id)
        # The latest first, so that each is canceled by the user and not for its dependency.
        for job in filter(None, map(lookup.unended.get, reversed(whole))):
            if job.id not in resisting:
                units = job.units
                canceled += self._lifecycle.cancel_job(job, "user", self._slicer.now)
                has_put_off |= bool(job.canceling) or self._lifecycle.is_releasing(job.id)
                yield units
        self.cancels -= 1
        if has_put_off:
            yield from self._lifecycle.released(and_canceled=True)
        if self._task_parents.is_busy:
            yield from self._task_parents.settled()
        if resisting:
            raise ServerUnavailable(
                f"Canceling job {', '.join(map(str, resisting))} triggers a bug in pq. It is set "
                "aside and starts nothing more; `pq worker stop` ends what it runs. Any other "
                "jobs were canceled."
            )
        return canceled

    def end_faulty_tasks(self, now: float) -> None:
        """Cancels the running tasks in which a bug has recurred, though their job is set aside."""
        for job_id, fault in self._faults.set_aside.items():
            if (job := self._lookup.unended.get(job_id)) and (fault.ends_all or fault.ends_tasks):
                held = (each.id for each in job.tasks.values() if each.run)
                if ids := [each for each in held if fault.ends_all or each in fault.ends_tasks]:
                    self._lifecycle.cancel_tasks(job, ids, now, reason=BUG)

    def withdraw(self, job_id: int, tasks: Sequence[int]) -> Steps[list[int]]:
        self._lookup.one(str(job_id))
        yield from self._cancel_tasks(job_id, tasks, even_if_held=False)
        withdrawn = []
        for task in tasks:
            if (result := self._reader.result(job_id, task)) and result[0].state == CANCELED:
                withdrawn.append(task)
            yield 1
        return withdrawn

    def _cancel_tasks(self, job_id: int, tasks: Sequence[int], even_if_held: bool) -> Steps[int]:
        canceled = 0
        for start in range(0, len(tasks), _TASKS_AT_ONCE):
            if (job := self._lookup.unended.get(job_id)) is None:
                break
            some = tasks[start : start + _TASKS_AT_ONCE]
            if not even_if_held:
                some = [n for n in some if n not in job.tasks or job.tasks[n].run is None]
            canceled += self._lifecycle.cancel_tasks(job, some, self._slicer.now)
            yield len(some)
        return canceled
