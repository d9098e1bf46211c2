"""`pq modify`, `pq hold` and `pq release`. Like all edits they check first, and go in slices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pilot.model.changes import Changes, changed_requests, changed_template
from pilot.model.errors import Refused
from pilot.model.selectors import named
from pilot.model.units import counted, format_duration
from pilot.protocol import features
from pilot.protocol.views import Edited
from pilot.server.entities.job import Job
from pilot.server.entities.run import Run
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.jobs.downstream import Downstream
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup, Spans
from pilot.server.jobs.request_checks import RequestChecks
from pilot.server.jobs.slices import Slicer, Steps
from pilot.server.jobs.templates import TemplateChanger
from pilot.server.store.event_log import EventLog, JobModified
from pilot.server.store.writer import StoreWriter


@dataclass
class _Tally:
    tasks: int = 0
    jobs: list[int] = field(default_factory=list)
    to_retry: list[int] = field(default_factory=list)  # jobs with failed or canceled tasks
    running: int = 0  # tasks that keep what they have
    beyond_walltime: int = 0  # these two count running tasks too
    on_outdated: int = 0


class Modifying:
    def __init__(
        self,
        writer: StoreWriter,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        downstream: Downstream,
        checks: RequestChecks,
        dispatcher: RunDispatcher,
        events: EventLog,
        slicer: Slicer,
    ) -> None:
        self._writer = writer
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._downstream = downstream
        self._checks = checks
        self._dispatcher = dispatcher
        self._events = events
        self._slicer = slicer

    def hold(self, selectors: Sequence[str], is_on: bool) -> Steps[Edited]:
        """A hold outlasts the job's end, so that a retry does not get past it."""
        tasks, jobs, early = 0, [], []
        for job in self._lookup.within((yield from self._lookup.resolve(selectors))):
            if job.on_hold != is_on and _is_modified(job):
                self._lifecycle.dequeue(job)
                job.on_hold = is_on
                self._recall_prefetched(job)
                if job.ended is None:
                    self._lifecycle.enqueue(job)
                else:
                    self._writer.put_progress(job.id, job.progress())
                self._note_modified(job)
                tasks += job.waiting
                jobs.append(job.id)
            early += [job.id] * (job.is_early and not is_on)
            yield job.units
        notes = [f"The --begin of {named(early)} has yet to come."] if early else []
        return {"tasks": tasks, "jobs": named(jobs), "downstream": 0, "notes": notes}

    def modify(self, selectors: Sequence[str], changes: Changes) -> Steps[Edited]:
        """A job without waiting tasks changes too, for those that may run again."""
        spans = yield from self._lookup.resolve(selectors)
        refusals = yield from self._check(spans, changes)
        tally, templates = _Tally(), TemplateChanger(self._lookup.templates)
        for job in self._lookup.within(spans):
            if _is_modified(job) and job.id not in refusals:
                self._modify(job, changes, templates, tally)
                if job.has_own_requests:
                    yield from self._modify_outcomes(job.id, changes)
            yield job.units + templates.take_units()
        notes = [*list(refusals.values())[:1], *_notes(tally, changes)]
        return {"tasks": tally.tasks, "jobs": named(tally.jobs), "downstream": 0, "notes": notes}

    def _check(self, spans: Spans, changes: Changes) -> Steps[dict[int, str]]:
        """Among several jobs, one that has nothing to change now is passed over if it is unfit."""
        refusals, checked = {}, None
        is_alone = len(spans) == 1 and spans[0][0] == spans[0][1]
        for job in self._lookup.within(spans):
            subject = f"Job {job.id} was not changed"
            try:
                if _is_modified(job) and job.template is not checked:
                    self._checks.check_changes(job.template.value, None, changes, subject)
                    checked = job.template
                    yield checked.units
                for own in {task.own for task in job.tasks.values() if task.own}:
                    self._checks.check_changes(job.template.value, own, changes, subject)
                if changes.time:
                    _check_workers(job, subject)
            except Refused as error:
                if is_alone or job.waiting or (changes.time and job.running):
                    raise
                refusals[job.id] = str(error)
            yield 1 + len(job.tasks)
        return refusals

    def _modify(
        self, job: Job, changes: Changes, templates: TemplateChanger, tally: _Tally
    ) -> None:
        self._lifecycle.dequeue(job)
        for task in job.tasks.values():
            task.min_time = None
            task.own = task.own and changed_requests(task.own, changes)
            self._lifecycle.touch(task)
        self._lifecycle.set_template(job, templates.share(job, changed_template, changes))
        self._recall_prefetched(job)
        retimed = self._change_times(job, changes.time[0], tally) if changes.time else 0
        self._note_modified(job)
        tally.tasks += job.waiting + retimed
        tally.jobs.append(job.id)
        tally.running += job.running
        if (job.failed or job.canceled) and not job.template.value.interpreter:
            tally.to_retry.append(job.id)

    def _change_times(self, job: Job, time: float, tally: _Tally) -> int:
        """Returns how many running tasks have a new limit."""
        count = 0
        for task in job.tasks.values():
            if not (run := task.run):
                continue
            if not _can_change_time(run):
                tally.on_outdated += run.started is not None
                continue
            request = task.requests[run.request.alternative]
            self._dispatcher.change_time(run, request)
            if run.started is not None and request.time == time:
                count += 1
                ends = run.started + (run.request.time or 0.0)
                deadlines = filter(None, (slot.worker.deadline for slot in run.slots))
                tally.beyond_walltime += any(deadline < ends for deadline in deadlines)
        return count

    def _modify_outcomes(self, job_id: int, changes: Changes) -> Steps[None]:
        """So that a retry does not bring back what these tasks had before."""
        for _, outcomes in self._downstream.in_scope(job_id, None):
            for task, outcome in outcomes.items():
                if outcome and outcome.own:
                    own = changed_requests(outcome.own, changes)
                    self._writer.rewrite_outcome(job_id, task, outcome._replace(own=own))
            yield len(outcomes)

    def _recall_prefetched(self, job: Job) -> None:
        for task in job.tasks.values():
            if task.run and task.run.started is None:
                self._dispatcher.revoke([task.run])

    def _note_modified(self, job: Job) -> None:
        if job.ended is None:
            self._lifecycle.changed[job.id] = job
        self._events.add(self._slicer.now, JobModified(job.id))


def _is_modified(job: Job) -> bool:
    may_be_retried = (job.failed or job.canceled) and not job.template.value.interpreter
    return job.ended is None or bool(may_be_retried)


def _can_change_time(run: Run) -> bool:
    return all(features.CHANGED_TIME in slot.worker.features for slot in run.slots)


def _check_workers(job: Job, subject: str) -> None:
    """If tasks wait too, they are changed, and a note tells of the others."""
    runs = (task.run for task in job.tasks.values() if task.run)
    if not job.waiting and not all(map(_can_change_time, runs)):
        raise Refused(f"{subject}: it runs on an outdated worker, which cannot change a limit.")


def _notes(tally: _Tally, changes: Changes) -> list[str]:
    notes = []
    fixed = (changes.allocs, changes.cpus, changes.gpus, changes.mem)
    if tally.running and any(each is not None for each in fixed):
        notes.append(
            f"For {counted(tally.running, 'running task')}, a change of queue, CPUs, GPUs or "
            "memory counts only from the next attempt on."
        )
    if tally.on_outdated:
        tasks = counted(tally.on_outdated, "running task")
        notes.append(f"The old --time stays for {tasks} on outdated workers.")
    if tally.beyond_walltime and changes.time:
        notes.append(
            f"For {counted(tally.beyond_walltime, 'running task')}, the allocation ends before "
            f"the new --time of {format_duration(changes.time[0])}."
        )
    if jobs := tally.to_retry:
        command = f"`pq retry {jobs[0]}`" if len(jobs) == 1 else "`pq retry`"
        notes.append(f"The failed and canceled tasks of {named(jobs)} get it with {command}.")
    return notes
