"""What users change about jobs after submitting them."""

import os
from collections.abc import Mapping, Sequence

from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import CANCELED, FAILED, FINISHED, WAITING
from pilot.server.entities.job import Job, Task
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.jobs.faults import BUG, Faults
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.submission import Submissions, check_template
from pilot.server.store.event_log import EventLog, JobForgotten, JobModified, JobRetried
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter


class JobEdits:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        submissions: Submissions,
        dispatcher: RunDispatcher,
        events: EventLog,
        faults: Faults,
    ) -> None:
        self._writer = writer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._submissions = submissions
        self._dispatcher = dispatcher
        self._events = events
        self._faults = faults

    def cancel(self, targets: Sequence[tuple[str, int | None]], now: float) -> int:
        whole = list(self._lookup.select_unended([job for job, task in targets if task is None]))
        singles: dict[int, list[int]] = {}
        for selector, task in targets:
            if task is not None:
                job = self._lookup.one(selector)
                position_or_refuse(job, task)
                singles.setdefault(job.id, []).append(task)
        asked = {*singles, *(each.id for each in whole)}
        resisting = sorted(filter(self._faults.resists_cancel, asked))
        unended = self._lookup.unended
        canceled = 0
        for job_id, tasks in singles.items():
            if job_id in unended and job_id not in resisting:
                canceled += self._lifecycle.cancel_tasks(unended[job_id], tasks, now)
        # The latest first, so that each is canceled by the user and not for its dependency.
        for job in reversed(whole):
            if job.ended is None and job.id not in resisting:
                canceled += self._lifecycle.cancel_job(job, "user", now)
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

    def withdraw(self, job_id: int, tasks: Sequence[int], now: float) -> list[int]:
        job = self._lookup.one(str(job_id))
        if job.ended is None:
            free = [n for n in tasks if n not in job.tasks or job.tasks[n].run is None]
            self._lifecycle.cancel_tasks(job, free, now)
        results = ((task, self._reader.result(job_id, task)) for task in tasks)
        return [task for task, result in results if result and result[0].state == CANCELED]

    def stored_scripts(self, selector: str) -> list[tuple[int, str, bytes, int]]:
        return [
            (job.id, os.path.join(job.template.value.cwd, script.path), script.body, job.waiting)
            for job in self._to_retry(selector)
            if (script := job.template.value.script) and script.path
        ]

    def retry(self, selector: str, bodies: Mapping[int, bytes], now: float) -> int:
        jobs = self._to_retry(selector)
        ids = {job.id for job in jobs}
        changes = []
        for job in jobs:
            self._check_retry(job, ids)
            if job.id in bodies and (script := job.template.value.script):
                new = job.template.value._replace(script=script._replace(body=bodies[job.id]))
                check_template(new)
                changes.append((job, new))
        for job, new in changes:
            self._lifecycle.dequeue(job)
            job.template = self._lookup.templates.share(new)
            self._writer.put_job_template(job.id, job.template.id)
        return sum(self._retry(job, now) for job in jobs)

    def modify(
        self,
        selector: str,
        allocs: Sequence[str] | None,
        priority: int | None,
        time: float | None,
        now: float,
    ) -> int:
        changes = []
        for job in self._lookup.select([selector]):
            if not job.waiting:
                continue
            old = job.template.value
            request = old.request._replace(
                allocs=old.request.allocs if allocs is None else tuple(allocs),
                time=old.request.time if time is None else time,
            )
            new = old._replace(
                request=request, priority=old.priority if priority is None else priority
            )
            check_template(new)
            if request != old.request:
                self._submissions.check_runnable(request, now, f"Job {job.id} was not changed")
            changes.append((job, new))
        for job, new in changes:
            self._lifecycle.dequeue(job)
            job.template = self._lookup.templates.share(new)
            self._writer.put_job_template(job.id, job.template.id)
            for task in job.tasks.values():
                task.min_time = None
                self._lifecycle.touch(task)
                if task.run and task.run.started is None:
                    self._dispatcher.revoke([task.run])
            if not job.blockers:
                self._lifecycle.enqueue(job)
            self._lifecycle.changed[job.id] = job
            self._events.add(now, JobModified(job.id))
        return sum(job.waiting for job, _ in changes)

    def forget(self, selectors: Sequence[str], now: float) -> int:
        """Drops ended jobs. A range skips unended ones, but naming one by its id is refused."""
        for selector in selectors:
            if "-" not in selector and selector.strip().lower() != "all":
                job = self._lookup.one(selector)
                if job.ended is None:
                    raise Refused(f"Job {job.id} has not ended. First `pq cancel {job.id}`.")
        ids, keys = [], []
        for job in self._lookup.select(selectors):
            if job.ended is None:
                continue
            ids.append(job.id)
            if job.record.key is not None:
                keys.append(job.record.key)
            self._lifecycle.count_job(job.state, -1)
            counts = {FINISHED: job.finished, FAILED: job.failed, CANCELED: job.canceled}
            for state, count in (counts | {"all": job.count}).items():
                self._lifecycle.count_tasks(state, -count)
            self._events.add(now, JobForgotten(job.id))
        self._writer.drop_jobs(ids, keys)
        self._lifecycle.drop_recent(set(ids))
        return len(ids)

    def _to_retry(self, selector: str) -> list[Job]:
        jobs = [job for job in self._lookup.select([selector]) if job.failed or job.canceled]
        # Nobody would read a function call's second result, so a range passes over those.
        return [job for job in jobs if not job.template.value.interpreter] or jobs

    def _check_retry(self, job: Job, also_retried: set[int]) -> None:
        if job.template.value.interpreter:
            raise Refused(f"Job {job.id} holds function calls. Submit those again from Python.")
        if job.started is not None:
            return
        for parent in filter(None, map(self._lookup.find, job.record.after)):
            if parent.state in (FAILED, CANCELED) and parent.id not in also_retried:
                raise Refused(
                    f"Job {job.id} comes after job {parent.id}, which did not finish. "
                    f"First `pq retry {parent.id}`."
                )

    def _retry(self, job: Job, now: float) -> int:
        lifecycle, again, has_ended = (
            self._lifecycle,
            job.failed + job.canceled,
            job.ended is not None,
        )
        if has_ended:
            lifecycle.reopen(job)
        lifecycle.dequeue(job)
        lifecycle.count_tasks(FAILED, -job.failed)
        lifecycle.count_tasks(CANCELED, -job.canceled)
        for state in (FAILED, CANCELED):
            for task_id, outcome in self._reader.outcomes_in(job.id, state).items():
                position = position_or_refuse(job, task_id)
                if position < job.cursor:
                    task = job.tasks[task_id] = Task(job, task_id, position, state)
                    lifecycle.move(task, WAITING)
                    task.attempt, task.may_linger = outcome.attempt, True
                    lifecycle.touch(task)
        self._writer.drop_unfinished_outcomes(job.id)
        job.failed = job.canceled = 0
        job.fail_reason = job.cancel_reason = job.rest_canceled = None
        job.skipped = frozenset()
        lifecycle.changed[job.id] = job
        self._events.add(now, JobRetried(job.id))
        if has_ended:
            lifecycle.open(job, now)
        elif not job.blockers:
            lifecycle.enqueue(job)
        return again


def position_or_refuse(job: Job, task: int) -> int:
    position = job.position_of(task)
    if position is None:
        raise Refused(f"Job {job.id} has no task {task}. See `pq tasks {job.id}`.")
    return position
