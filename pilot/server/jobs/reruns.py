"""`pq retry`. It goes in slices, and checks all of its jobs before it changes the first."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pilot.model.changes import (
    NO_CHANGES,
    Changes,
    Requests,
    changed_requests,
    changed_template,
)
from pilot.model.errors import Refused
from pilot.model.job import CANCELED, Template
from pilot.model.matching import Request
from pilot.model.selectors import as_typed, named
from pilot.protocol import messages as m
from pilot.protocol.views import Edited
from pilot.server.entities.job import Job
from pilot.server.jobs.downstream import (
    Assumed,
    Downstream,
    Parent,
    Scope,
    is_dependency,
    joined,
    scope_of,
)
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup, Targets
from pilot.server.jobs.range_checks import check_template
from pilot.server.jobs.request_checks import RequestChecks
from pilot.server.jobs.reviving import Revival, Reviver
from pilot.server.jobs.slices import Slicer, Steps
from pilot.server.jobs.task_parents import TaskParents
from pilot.server.jobs.templates import TemplateChanger
from pilot.server.queueing.routing import Router
from pilot.server.store.event_log import EventLog, JobRetried
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Outcome


@dataclass
class _Retry:
    """One RPC."""

    targets: dict[int, Scope]  # by job, in order of id
    changes: Changes
    bodies: dict[int, bytes]
    with_downstream: bool
    templates: TemplateChanger
    scopes: dict[int, Scope] = field(default_factory=dict)  # the targets, and what follows them
    again: dict[int, int] = field(default_factory=dict)  # how many tasks, by job
    downstream: int = 0  # of those
    on_hold: list[int] = field(default_factory=list)  # of those jobs
    left_out: dict[int, Parent] = field(default_factory=dict)  # jobs, each with a failed parent


class Reruns:
    def __init__(
        self,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        task_parents: TaskParents,
        downstream: Downstream,
        reviver: Reviver,
        router: Router,
        checks: RequestChecks,
        events: EventLog,
        slicer: Slicer,
    ) -> None:
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._task_parents = task_parents
        self._downstream = downstream
        self._reviver = reviver
        self._router = router
        self._checks = checks
        self._events = events
        self._slicer = slicer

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

    def retry(
        self,
        targets: Targets,
        changes: Changes,
        downstream: bool | None,
        scripts: Sequence[tuple[int, bytes | None]],
    ) -> Steps[Edited]:
        bodies, last = {}, b""
        for job_id, body in scripts:
            bodies[job_id] = last = last if body is None else body
        scopes = yield from self._scopes(targets)
        retry = _Retry(
            scopes, changes, bodies, bool(downstream), TemplateChanger(self._lookup.templates)
        )
        yield from self._task_parents.settled()  # or it would miss what is about to be canceled
        yield from self._check(retry)
        for ids in self._job_ids(retry):
            for job_id in ids:
                yield from self._task_parents.settled()
                yield from self._retry_job(job_id, retry)
            yield 1
        notes = [self._left_out(*each) for each in list(retry.left_out.items())[:3]]
        if notes and not retry.again:
            raise Refused(notes[0])
        if retry.on_hold:
            typed = " ".join(as_typed(retry.on_hold))
            notes.append(f"The hold on {named(retry.on_hold)} stays, until `pq release {typed}`.")
        if downstream is False and self._lifecycle.totals.tasks()[CANCELED]:
            yield from self._task_parents.settled()
            retry.downstream = yield from self._downstream.count(retry.targets)
        return {
            "tasks": sum(retry.again.values()),
            "jobs": named(retry.again),
            "downstream": retry.downstream,
            "notes": notes,
        }

    def _scopes(self, targets: Targets) -> Steps[dict[int, Scope]]:
        lookup = self._lookup
        singles = yield from lookup.single_tasks(targets)
        found: dict[int, Scope] = {job: set(tasks) for job, tasks in singles.items()}
        for job in lookup.within((yield from lookup.resolve([n for n, t in targets if t is None]))):
            found[job.id] = None
            yield 1
        return dict(sorted(found.items())) if singles else found

    def _job_ids(self, retry: _Retry) -> Iterator[list[int]]:
        """In parts, the targets and all later jobs that could be downstream of them."""
        ids = list(retry.targets)
        if ids and retry.with_downstream:
            retry.scopes |= retry.targets  # those that have finished too
            yield from self._downstream.later_jobs(ids[0], self._lookup.last_job)
        else:
            yield ids

    def _check(self, retry: _Retry) -> Steps[None]:
        assumed, skipped, checked = Assumed(), None, None
        first = next(iter(retry.targets), 0)
        for job in filter(None, map(self._lookup.find, retry.targets)):
            scope = retry.targets[job.id]
            yield job.units
            if not (job.failed or job.canceled):
                continue
            if not _is_retried(job):  # it is skipped, unless there is nothing else
                skipped = skipped or job
                continue
            tasks = next(self._downstream.in_scope(job.id, scope), (job, {}))[1] if scope else {}
            if scope and not tasks:
                continue
            if job.id in retry.bodies and job.template.value.script:
                check_template(_with_body(job.template.value, retry.bodies[job.id]))
            parent = self._downstream.failed_parent(job, assumed)
            if parent and not (retry.with_downstream and job.id > first):
                raise Refused(self._left_out(job.id, parent))
            assumed.jobs[job.id] = None
            if retry.changes != NO_CHANGES and (job.template is not checked or tasks):
                checked = job.template
                for own in {None, *(outcome.own for outcome in tasks.values() if outcome)}:
                    subject = f"Job {job.id} was not retried"
                    self._checks.check_changes(checked.value, own, retry.changes, subject)
        if skipped and not assumed.jobs:
            if skipped.template.value.pty:
                raise Refused(f"Job {skipped.id} needs a terminal. Start anew with `pq run --pty`.")
            raise Refused(f"Job {skipped.id} holds function calls. Submit those again from Python.")
        if retry.changes != NO_CHANGES and not assumed.jobs:
            raise Refused(
                "None of these tasks has failed or was canceled, so the new limits would reach "
                "none. `pq modify` changes those that wait."
            )

    def _retry_job(self, job_id: int, retry: _Retry) -> Steps[None]:
        if (job := self._lookup.find(job_id)) is None or job.template.value.pty:
            return
        lost = scope_of(job, retry.scopes) if retry.with_downstream else ()
        scope = retry.targets.get(job_id, ())
        if lost != ():
            retry.scopes[job_id] = joined(lost, scope)
        if scope != () and _is_retried(job):
            yield from self._retry_target(job, scope, retry)
        if lost != () and scope is not None and (job := self._lookup.find(job_id)) and job.canceled:
            before = retry.again.get(job_id, 0)
            if parent := self._downstream.failing_parent(job):
                retry.left_out[job_id] = parent
            else:
                yield from self._revive(job, lost, retry, is_target=False)
            retry.downstream += retry.again.get(job_id, 0) - before
        yield 1 + retry.templates.take_units() + (job.units if job else 0)

    def _retry_target(self, job: Job, scope: Scope, retry: _Retry) -> Steps[None]:
        if parent := self._downstream.failed_parent(job):
            retry.left_out[job.id] = parent
        elif _is_whole(job, scope, retry) and not (job.record.after_each or job.has_own_requests):
            self._change_template(job, scope, retry, with_limits=True)
            self._count(job, self._reviver.all_at_once(job), retry)
        else:
            yield from self._revive(job, scope, retry, is_target=True)

    def _change_template(self, job: Job, scope: Scope, retry: _Retry, with_limits: bool) -> None:
        """Once it is certain that some of the job runs again.

        With the new limits in the template, the retried tasks need no objects.
        """
        templates, set_template = retry.templates, self._lifecycle.set_template
        if job.id in retry.again:
            return
        if job.id in retry.bodies and job.template.value.script:
            set_template(job, templates.share(job, _with_body, retry.bodies[job.id]))
        if scope is None and (needed := self._time_it_lacked(job, retry.changes, with_limits)):
            set_template(job, templates.share(job, _with_min_time, needed))
        if with_limits and retry.changes != NO_CHANGES:
            for task in job.tasks.values():
                task.own = task.requests
                self._lifecycle.touch(task)
            set_template(job, templates.share(job, changed_template, retry.changes))

    def _revive(self, job: Job, scope: Scope, retry: _Retry, is_target: bool) -> Steps[None]:
        """Downstream it takes only what was canceled for a dependency, and changes no request."""
        job_id, rest_revived = job.id, None
        if scope is None and job.rest_canceled and (is_target or is_dependency(job, None)):
            rest_revived = yield from self._revive_rest(job, retry, is_target)
        for job, found in self._downstream.in_scope(job_id, scope):
            if self._downstream.failed_parent(job):
                break
            tasks = {
                task: outcome
                for task, outcome in found.items()
                if (is_target or is_dependency(job, outcome))
                # One of the rest that has ended again since then is not retried twice.
                and not (rest_revived and outcome and (outcome.ended or 0.0) > rest_revived)
            }
            verdicts = self._downstream.verdicts(job, tasks)
            if is_target and len(verdicts) < len(tasks):
                self._note_left_out(job, next(n for n in tasks if n not in verdicts), retry)
            if is_target and verdicts:
                is_all = _is_whole(job, scope, retry) and not self._downstream.may_be_doomed(job)
                self._change_template(job, scope, retry, with_limits=is_all)
            changes = retry.changes if is_target else NO_CHANGES
            revivals: dict[int, Revival] = {
                task: (tasks[task], self._requests(job, tasks[task], changes, scope), is_ready)
                for task, is_ready in verdicts.items()
            }
            if revivals:
                self._reviver.some(job, revivals)
                self._count(job, len(revivals), retry)
            yield len(found)
        if job_id in retry.again and (revived := self._lookup.unended.get(job_id)):
            self._reviver.review_reasons(revived)

    def _revive_rest(self, job: Job, retry: _Retry, is_target: bool) -> Steps[float | None]:
        """Returns the time at which the rest was revived, or None if it was not."""
        count = yield from self._downstream.rest_that_could_run(job)
        current = self._lookup.find(job.id)
        if not (current and current.rest_canceled) or self._downstream.failed_parent(current):
            return None
        if self._downstream.has_lost_a_parent(current):  # it may have been forgotten meanwhile
            count = 0
        if is_target and count < current.rest:
            self._note_left_out(current, None, retry)
        if not count:
            return None
        if is_target:
            self._change_template(current, None, retry, with_limits=True)
        self._reviver.the_rest(current)
        self._count(current, count, retry)
        return self._slicer.now

    def _requests(
        self, job: Job, outcome: Outcome | None, changes: Changes, scope: Scope
    ) -> Requests:
        requests = (outcome and outcome.own) or job.template.value.requests
        if changes != NO_CHANGES:
            requests = changed_requests(requests, changes)
        # The other tasks of a job that is retried whole have their `min_time` from its template.
        needed = outcome and (scope or outcome.own) and self._lacked(job, requests[0], outcome)
        return (_with_min_time_of(requests[0], needed), *requests[1:]) if needed else requests

    def _count(self, job: Job, tasks: int, retry: _Retry) -> None:
        if job.id not in retry.again:
            self._events.add(self._slicer.now, JobRetried(job.id))
            retry.on_hold += [job.id] * job.on_hold
        retry.again[job.id] = retry.again.get(job.id, 0) + tasks
        self._slicer.is_repeatable = False

    def _note_left_out(self, job: Job, task: int | None, retry: _Retry) -> None:
        if job.id not in retry.left_out:
            retry.left_out[job.id] = self._downstream.failed_own_parent(job, task)

    def _left_out(self, job_id: int, parent: Parent) -> str:
        name = str(parent.job) if parent.task is None else f"{parent.job}.{parent.task}"
        what = f"job {name}" if parent.task is None else f"task {name}"
        if (found := self._lookup.find(parent.job)) is None:
            return (
                f"Job {job_id} comes after {what}, whose job did not finish and has been "
                "forgotten. Submit what is left of it anew."
            )
        step = f"`pq why {name}` says what to retry first."
        if not (found.record.after or found.has_task_parents):
            step = f"First `pq retry {name}`."
        return f"Job {job_id} comes after {what}, which did not finish. {step}"

    def _time_it_lacked(self, job: Job, changes: Changes, with_limits: bool) -> float | None:
        """For the template, which takes the changes only `with_limits`."""
        if job.fail_reason != m.WALLTIME:
            return None
        request = job.template.value.request
        for outcome in self._reader.first_failure(job.id, job.round).values():
            if with_limits or self._lacked(job, request, outcome):
                return self._lacked(job, changed_requests((request,), changes)[0], outcome)
        return None

    def _lacked(self, job: Job, request: Request, outcome: Outcome) -> float | None:
        """What sends a task that outlasted one queue's allocations to a longer queue of its own."""
        if outcome.reason != m.WALLTIME or job.template.value.signal is not None:
            return None
        return self._router.beyond(request, outcome.alloc)


def _is_whole(job: Job, scope: Scope, retry: _Retry) -> bool:
    """True if it takes all of the job's tasks without objects, or changes no limit."""
    return scope is None and (retry.changes == NO_CHANGES or not job.waiting_rest)


def _is_retried(job: Job) -> bool:
    """Nobody would read a function call's second result, or sit at a task's terminal."""
    template = job.template.value
    return bool(job.failed or job.canceled) and not (template.interpreter or template.pty)


def _with_body(template: Template, body: bytes) -> Template:
    assert template.script
    return template._replace(script=template.script._replace(body=body))


def _with_min_time(template: Template, seconds: float) -> Template:
    return template._replace(request=_with_min_time_of(template.request, seconds))


def _with_min_time_of(request: Request, seconds: float) -> Request:
    if request.time_needed >= seconds or seconds > (request.time or seconds):
        return request
    return request._replace(min_time=seconds)
