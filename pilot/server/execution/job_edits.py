"""What users change about jobs after submitting them.

Each edit goes in slices, and checks all of its jobs before it changes the first.
"""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import CANCELED, FAILED, Template
from pilot.protocol import messages as m
from pilot.server.entities.job import Job, SharedTemplate
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.jobs.faults import BUG, Faults
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup, Spans
from pilot.server.jobs.slices import Slicer, Steps
from pilot.server.jobs.submission import Submissions, check_template
from pilot.server.queueing.routing import Router
from pilot.server.store.event_log import EventLog, JobModified, JobRetried
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

T = TypeVar("T")

_TASKS_AT_ONCE = 100


class JobEdits:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        router: Router,
        submissions: Submissions,
        dispatcher: RunDispatcher,
        events: EventLog,
        faults: Faults,
        slicer: Slicer,
    ) -> None:
        self.cancels = 0  # under way, so that jobs which they have yet to reach must not start
        self._slicer = slicer
        self._writer = writer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._router = router
        self._submissions = submissions
        self._dispatcher = dispatcher
        self._events = events
        self._faults = faults

    def cancel(self, targets: Sequence[tuple[str, int | None]]) -> Steps[int]:
        lookup = self._lookup
        spans = yield from lookup.resolve([job for job, task in targets if task is None])
        singles: dict[int, list[int]] = {}
        for selector, task in targets:
            if task is not None:
                job = lookup.one(selector)
                position_or_refuse(job, task)
                singles.setdefault(job.id, []).append(task)
                yield 1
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

    def stored_scripts(
        self, selector: str, brief: bool
    ) -> Steps[list[tuple[int, str, bytes | None, int]]]:
        rows: list[tuple[int, str, bytes | None, int]] = []
        last = None
        for job in self._lookup.within((yield from self._lookup.resolve([selector]))):
            template = job.template.value
            if _is_retried(job) and (script := template.script) and script.path:
                body = None if brief and script.body == last else script.body
                rows.append((job.id, os.path.join(template.cwd, script.path), body, job.waiting))
                last = script.body
            yield 1
        return rows

    def retry(self, selector: str, scripts: Sequence[tuple[int, bytes | None]]) -> Steps[int]:
        bodies, last = {}, b""
        for job_id, body in scripts:
            bodies[job_id] = last = last if body is None else body
        spans = yield from self._lookup.resolve([selector])
        yield from self._lifecycle.released()  # or it would miss jobs that are about to be canceled
        yield from self._check_retry(spans, bodies)
        yield from self._lifecycle.released()
        again, changed = 0, _Changed(self._lookup)
        for job in self._lookup.within(spans):
            if _is_retried(job):
                if job.id in bodies and job.template.value.script:
                    self._lifecycle.dequeue(job)
                    self._set_template(job, changed.share(job, _with_body, bodies[job.id]))
                if needed := self._time_it_lacked(job):
                    self._lifecycle.dequeue(job)
                    self._set_template(job, changed.share(job, _with_min_time, needed))
                again += self._retry(job)
                self._slicer.is_repeatable = False
            yield job.units + changed.take_units()
            yield from self._lifecycle.released()
        return again

    def modify(
        self, selector: str, allocs: Sequence[str] | None, priority: int | None, time: float | None
    ) -> Steps[int]:
        spans, options = (yield from self._lookup.resolve([selector])), (allocs, priority, time)
        checked = None
        for job in self._lookup.within(spans):
            if job.waiting and job.template is not checked:
                checked, new = job.template, _modified(job.template.value, options)
                check_template(new)
                if new.request != checked.value.request:
                    subject = f"Job {job.id} was not changed"
                    self._submissions.check_runnable(new.request, self._slicer.now, subject)
                yield checked.units
            yield 1
        count, changed = 0, _Changed(self._lookup)
        for job in self._lookup.within(spans):
            if job.waiting:
                count += job.waiting
                self._modify(job, changed.share(job, _modified, options))
            yield job.units + changed.take_units()
        return count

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

    def _set_template(self, job: Job, template: SharedTemplate) -> None:
        job.template = template
        self._writer.put_job_template(job.id, template.id)

    def _modify(self, job: Job, template: SharedTemplate) -> None:
        self._lifecycle.dequeue(job)
        self._set_template(job, template)
        for task in job.tasks.values():
            task.min_time = None
            self._lifecycle.touch(task)
            if task.run and task.run.started is None:
                self._dispatcher.revoke([task.run])
        self._lifecycle.enqueue(job)
        self._lifecycle.changed[job.id] = job
        self._events.add(self._slicer.now, JobModified(job.id))

    def _check_retry(self, spans: Spans, bodies: dict[int, bytes]) -> Steps[None]:
        of_calls: dict[int, None] = {}  # which a range passes over
        has_others = False
        for job in self._lookup.within(spans):
            if _is_retried(job):
                has_others = True
                if job.id in bodies and job.template.value.script:
                    check_template(_with_body(job.template.value, bodies[job.id]))
                after = job.record.after if job.started is None else ()
                left_out = [n for n in after if n < spans[0][0] or n in of_calls]
                if parent := next(self._reader.unfinished_among(left_out), None):
                    raise Refused(
                        f"Job {job.id} comes after job {parent}, which did not finish. "
                        f"First `pq retry {parent}`."
                    )
            elif job.failed or job.canceled:
                of_calls[job.id] = None
            yield job.units
        if of_calls and not has_others:
            first = next(iter(of_calls))
            raise Refused(f"Job {first} holds function calls. Submit those again from Python.")

    def _time_it_lacked(self, job: Job) -> float | None:
        """What sends a job that outlasted one queue's allocations to a longer queue of its own."""
        if job.fail_reason != m.WALLTIME or job.template.value.signal is not None:
            return None
        for outcome in self._reader.first_failure(job.id, job.round).values():
            if outcome.reason == m.WALLTIME:
                return self._router.beyond(job.template.value.request, outcome.alloc)
        return None

    def _retry(self, job: Job) -> int:
        lifecycle, again = self._lifecycle, job.failed + job.canceled
        has_ended = job.ended is not None
        if has_ended:
            lifecycle.reopen(job)
        lifecycle.dequeue(job)
        lifecycle.count_tasks(FAILED, -job.failed)
        lifecycle.count_tasks(CANCELED, -job.canceled)
        job.failed = job.canceled = 0
        job.fail_reason = job.cancel_reason = job.rest_canceled = None
        job.round += 1
        job.retried = job.cursor + len(job.skipped) - job.finished - len(job.tasks)
        self._lookup.find_retried(job)
        lifecycle.changed[job.id] = job
        self._events.add(self._slicer.now, JobRetried(job.id))
        if has_ended:
            lifecycle.open(job)
        else:
            lifecycle.enqueue(job)
        for task in lifecycle.ending_runs.tasks_of(job.id):  # only an object can be held
            lifecycle.issue_retried(job, task)
        return again


class _Changed:
    """Makes changed templates. It remembers the last, as jobs in a row mostly share theirs."""

    def __init__(self, lookup: JobLookup) -> None:
        self._templates = lookup.templates
        self._last: tuple[object, SharedTemplate] | None = None
        self._units = 0

    def share(self, job: Job, change: Callable[[Template, T], Template], how: T) -> SharedTemplate:
        key = (job.template, how)
        if not (self._last and self._last[0] == key and self._templates.is_stored(self._last[1])):
            self._last = key, self._templates.share(change(job.template.value, how))
            self._units = self._last[1].units
        return self._last[1]

    def take_units(self) -> int:
        units, self._units = self._units, 0
        return units


def _is_retried(job: Job) -> bool:
    """Nobody would read a function call's second result."""
    return bool(job.failed or job.canceled) and not job.template.value.interpreter


def _with_body(template: Template, body: bytes) -> Template:
    assert template.script
    return template._replace(script=template.script._replace(body=body))


def _with_min_time(template: Template, seconds: float) -> Template:
    request = template.request
    if request.time_needed >= seconds or seconds > (request.time or seconds):
        return template
    return template._replace(request=request._replace(min_time=seconds))


def _modified(
    old: Template, options: tuple[Sequence[str] | None, int | None, float | None]
) -> Template:
    allocs, priority, time = options
    request = old.request._replace(
        allocs=old.request.allocs if allocs is None else tuple(allocs),
        time=old.request.time if time is None else time,
    )
    return old._replace(request=request, priority=old.priority if priority is None else priority)


def position_or_refuse(job: Job, task: int) -> int:
    position = job.position_of(task)
    if position is None:
        raise Refused(f"Job {job.id} has no task {task}. See `pq tasks {job.id}`.")
    return position
