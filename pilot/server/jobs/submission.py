"""Checks submissions and takes them in: all of one, or nothing.

A large one is checked and prepared in slices. Its jobs then reach the store in one turn.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from autoalloc.queue import BATCH_BACKENDS
from pilot.hardware.limits import soft_limits
from pilot.model.errors import Refused
from pilot.model.interactive import check_interactive
from pilot.model.job import JobSpec, TaskName, Template
from pilot.model.ranges import Span, format_array, have_same_ids
from pilot.model.scratch import unset_scratch_warning
from pilot.model.script import SERIALS
from pilot.protocol.views import Submitted
from pilot.server.entities.job import Job, SharedTemplate
from pilot.server.jobs.calls import Calls
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.range_checks import check_spec, check_template
from pilot.server.jobs.request_checks import RequestChecks
from pilot.server.jobs.slices import REST, Slicer, Steps
from pilot.server.queueing.routing import Router
from pilot.server.store.event_log import EventLog, JobSubmitted, Page
from pilot.server.store.keys import key_digest
from pilot.server.store.notices import NO_LINE
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import JobRecord
from pilot.server.store.writer import StoreWriter

_AT_ONCE = 20
_EVENTS_PER_PAGE = 2000
_ENTRIES_PER_UNIT = 500
_OWN_LIMITS = soft_limits()  # as the server was started with


class _Batch:
    """New jobs that nobody knows of yet, made ready so that taking them in is quick."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.tasks = 0
        self.rows: list[tuple[int, int, bytes]] = []
        self.entries: list[tuple[Job, Sequence[str | bytes]]] = []
        self.slurm_ids: list[tuple[int, int]] = []
        self.pages: list[Page] = []
        self.events: list[JobSubmitted] = []  # those that fill no page
        self.notes: list[str] = []


class Submissions:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        calls: Calls,
        router: Router,
        events: EventLog,
        slicer: Slicer,
    ) -> None:
        self.is_busy = False  # with one, whose ids, keys, parents and templates must stay as found
        self._slicer = slicer
        self._writer = writer
        self._reader = reader
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._calls = calls
        self._router = router
        self._checks = RequestChecks(router, slicer)
        self._events = events

    def submit(
        self,
        nonce: str,
        templates: Iterable[Template],
        specs: Sequence[JobSpec],
        older_entries: Mapping[int, tuple[str, ...]],
    ) -> Steps[Submitted]:
        while self.is_busy:
            yield REST
        if (earlier := self._reader.submission(nonce)) is not None:
            return self._answer(earlier, ())
        self.is_busy = True
        try:
            checked: list[Template] = []
            for template in templates:
                yield from _pause(len(checked))
                check_template(template)
                checked.append(template)
            ids, new, keys = yield from self._examine(checked, specs, older_entries)
            batch = yield from self._prepare(nonce, checked, new)
        finally:
            self.is_busy = False
        self._take_in(batch)
        for key, (job_id, digest) in keys.items():
            self._writer.put_key(key, job_id, digest)
        self._writer.put_submission(nonce, ids)
        notes = self._notes(ids, bool(new)) + batch.notes
        if not self._events.notices.line and any(spec.notify for _, spec in new):
            notes.append(NO_LINE)
        if len(new) > 1:
            yield from self._lifecycle.released()
        return self._answer(ids, notes)

    def _answer(self, ids: Sequence[int], notes: Sequence[str]) -> Submitted:
        job = self._lookup.find(ids[0]) if len(ids) == 1 else None
        slurm_ids = job and job.slurm_ids
        return {"jobs": ids, "notes": notes, "slurm_id": slurm_ids.of_job if slurm_ids else None}

    def _prepare(
        self, nonce: str, templates: Sequence[Template], new: Sequence[tuple[int, JobSpec]]
    ) -> Steps[_Batch]:
        """Of all that it makes, it stores only the templates."""
        batch = _Batch()
        jobs = batch.jobs
        shared: dict[int, SharedTemplate] = {}
        now = self._slicer.now
        for job_id, spec in new:
            yield from _pause(len(jobs))
            if spec.template not in shared:
                template = _with_shared_limits(templates[spec.template])
                shared[spec.template] = self._lookup.templates.share(template)
                batch.notes += self._unset_scratch(template)
                batch.notes += self._router.useless_pins(template.request)
                batch.notes += self._checks.useless_ways(template)
                if jobs:
                    yield shared[spec.template].units
            record = JobRecord(
                spec.command,
                spec.name,
                spec.array,
                None if spec.entries is None else len(spec.entries),
                spec.after,
                spec.after_any,
                spec.key,
                now,
                0,  # a script's serial follows below
                spec.after_each,
                spec.after_tasks,
                spec.after_any_tasks,
                spec.campaign,
                spec.hold,
                now + spec.begin if spec.begin else None,
                spec.notify,
            )
            job = self._lookup.new_job(job_id, shared[spec.template], record)
            if job.template.value.script:
                job.record = record._replace(serial=self._take_serials(job.count, nonce))
                if ids := job.slurm_ids:
                    batch.slurm_ids.append((job_id, ids.of_job))
            jobs.append(job)
            batch.tasks += job.count
            batch.rows.append((job_id, job.template.id, self._writer.pack(job.record)))
            batch.events.append(JobSubmitted(job_id, spec.name, job.count))
            if len(batch.events) == _EVENTS_PER_PAGE:
                batch.pages.append(self._events.prepare(now, batch.events))
                batch.events.clear()
            if spec.entries:
                batch.entries.append((job, spec.entries))
                if units := len(spec.entries) // _ENTRIES_PER_UNIT:
                    yield units
        return batch

    def _take_in(self, batch: _Batch) -> None:
        if not batch.jobs:
            return
        self._lookup.last_job = batch.jobs[-1].id
        self._writer.put_meta("last_job", self._lookup.last_job)
        self._writer.put_jobs(batch.rows)
        for job_id, number in batch.slurm_ids:
            self._writer.put_slurm_id(job_id, number)
        for job, entries in batch.entries:
            self._writer.put_entries(job.id, 0, entries)
            if job.lease:
                self._calls.open(job, entries)
        self._events.add_prepared(batch.pages)
        for event in batch.events:
            self._events.add(batch.jobs[0].record.submitted, event)
        self._lifecycle.totals.count_tasks("all", batch.tasks)
        self._lifecycle.open_all(batch.jobs)

    def _examine(
        self,
        templates: Sequence[Template],
        specs: Sequence[JobSpec],
        older_entries: Mapping[int, tuple[str, ...]],
    ) -> Steps[tuple[list[int], list[tuple[int, JobSpec]], dict[str, tuple[int, bytes]]]]:
        """Each spec's job id, the new jobs with their dependencies as ids, and the new keys."""
        ids: list[int] = []
        new: list[tuple[int, JobSpec]] = []
        keys: dict[str, tuple[int, bytes]] = {}
        runnable: set[int] = set()
        next_id = self._lookup.last_job + 1
        for spec in specs:
            yield from _pause(len(ids))
            if not 0 <= spec.template < len(templates):
                raise Refused("A job names a template that the submission does not have.")
            template = templates[spec.template]
            check_spec(spec, template)
            if template.interpreter:
                self._calls.check_first(template, spec.entries)
            if template.pty:
                check_interactive(template, spec)
            if spec.after or spec.after_any:
                after = yield from self._ids(spec.after, ids)
                after_any = yield from self._ids(spec.after_any, ids)
                spec = spec._replace(after=after, after_any=after_any)
            if spec.after_each or spec.after_tasks or spec.after_any_tasks:
                which = f"Job {len(ids) + 1} of the {len(specs)}" if len(specs) > 1 else "The job"
                spec = yield from self._with_task_parents(spec, ids, new, f"{which} is refused")
            if spec.key is not None:
                digest = key_digest(self._writer, template, spec)
                if known := keys.get(spec.key) or self._reader.keyed(spec.key):
                    older = older_entries.get(len(ids))
                    if known[1] != digest and older and self._is_from_first_release(known[0]):
                        digest = key_digest(self._writer, template, spec._replace(entries=older))
                    if known[1] != digest:
                        raise Refused(
                            f"The key '{spec.key}' belongs to job {known[0]}, which has another "
                            f"command, folder or options. Use a new key, or `pq forget {known[0]}`."
                        )
                    ids.append(known[0])
                    continue
                keys[spec.key] = next_id, digest
            if spec.singleton:
                spec = spec._replace(after_any=(*spec.after_any, *self._namesakes(spec.name, new)))
            if spec.check and spec.template not in runnable:
                which = f"Job {len(ids) + 1} of the {len(specs)}" if len(specs) > 1 else "The job"
                self._checks.check_requests(template.requests, f"{which} is refused")
                runnable.add(spec.template)
            ids.append(next_id)
            new.append((next_id, spec))
            next_id += 1
        return ids, new, keys

    def _with_task_parents(
        self,
        spec: JobSpec,
        earlier: Sequence[int],
        new: Sequence[tuple[int, JobSpec]],
        subject: str,
    ) -> Steps[JobSpec]:
        """Checks its dependencies on single tasks, and gives their jobs as ids."""

        def ids_of(job_id: int) -> tuple[Span, ...]:
            if job_id > self._lookup.last_job:
                return _ids_in(new[job_id - self._lookup.last_job - 1][1])
            return self._lookup.one(str(job_id)).spans

        def called(job_id: int) -> str:
            """A job of this submission has no id unless all of it is accepted."""
            if job_id > self._lookup.last_job:
                return f"the job '{new[job_id - self._lookup.last_job - 1][1].name}'"
            return f"job {job_id}"

        after_each = yield from self._ids(spec.after_each, earlier)
        for parent in after_each:
            if not have_same_ids(ids_of(parent), _ids_in(spec)):
                own, other = (format_array(ids)[:60] for ids in (_ids_in(spec), ids_of(parent)))
                raise Refused(
                    f"{subject}: --after-each needs the same task ids in both jobs. It has {own}, "
                    f"and {called(parent)} has {other}. Give both the same --array, --each-line or "
                    "--from-json, or use --after."
                )
            yield 1
        found: list[set[TaskName]] = [set(), set()]
        for tasks, checked in zip((spec.after_tasks, spec.after_any_tasks), found, strict=True):
            for reference, task in tasks:
                (parent,) = yield from self._ids([reference], earlier)
                if not any(task in range(*span) for span in ids_of(parent)):
                    raise Refused(f"{subject}: {called(parent)} has no task {task} to come after.")
                checked.add((parent, task))
                yield 1
        tasks, any_tasks = (tuple(sorted(each)) for each in found)
        return spec._replace(after_each=after_each, after_tasks=tasks, after_any_tasks=any_tasks)

    def _is_from_first_release(self, job_id: int) -> bool:
        """Every later one records the submitter's umask."""
        job = self._lookup.find(job_id)
        return job is not None and job.template.value.umask is None

    def _namesakes(self, name: str, new: Sequence[tuple[int, JobSpec]]) -> list[int]:
        found = [job.id for job in self._lookup.unended.values() if job.record.name == name]
        ending = {run.job for run in self._lifecycle.ending_runs.runs.values()}
        canceled = filter(None, map(self._lookup.find, ending - self._lookup.unended.keys()))
        found += [job.id for job in canceled if job.record.name == name]
        return found + [job_id for job_id, spec in new if spec.name == name]

    def _take_serials(self, count: int, nonce: str) -> int:
        """The first of `count` numbers in a row, which start over after `SERIALS`.

        Each store begins somewhere else, since scripts name folders in shared places after them.
        """
        anywhere = int.from_bytes(hashlib.blake2b(self._writer.pack(nonce)).digest(), "big")
        first: int = self._reader.meta("next_serial", anywhere % SERIALS)
        self._writer.put_meta("next_serial", (first + count) % SERIALS)
        return first

    def _ids(self, references: Sequence[int], earlier: Sequence[int]) -> Steps[tuple[int, ...]]:
        found = set()
        for done, reference in enumerate(references):
            yield from _pause(done)
            if reference >= 0:
                found.add(self._lookup.spans([str(reference)])[0][0])
            elif -reference > len(earlier):
                raise Refused("A job can come only after jobs that precede it in the submission.")
            else:
                found.add(earlier[-reference - 1])
        return tuple(sorted(found))

    def _unset_scratch(self, template: Template) -> list[str]:
        """Warnings for queues without a batch system. On others, only the worker can tell."""
        if not template.scratch_used:
            return []
        queues = [
            self._router.config.queues.get(n) for n, _ in self._router.routes(template.request)
        ]
        if not queues or any(not q or q.backend in BATCH_BACKENDS or q.hosts for q in queues):
            return []
        setup = "\n".join(queue.setup for queue in queues if queue and queue.setup)
        return [unset_scratch_warning(name) for name in template.scratch_used if name not in setup]

    def _notes(self, ids: Sequence[int], is_new: bool) -> list[str]:
        if len(ids) != 1:
            return []
        if not is_new:
            return [f"The key belongs to job {ids[0]} already, so nothing new was submitted."]
        if self._router.waits_for_workers() and not self._router.has_workers:
            return [f"Job {ids[0]} waits for a worker. Start one with `pq worker start`."]
        return []


def _ids_in(spec: JobSpec) -> tuple[Span, ...]:
    return spec.array or ((0, len(spec.entries or ()) or 1, 1),)


def _pause(done: int) -> tuple[int, ...]:
    """The units to yield after so many items. Small submissions never pause."""
    return (_AT_ONCE,) if done % _AT_ONCE == _AT_ONCE - 1 else ()


def _with_shared_limits(template: Template) -> Template:
    """Settled at the submit, since a later server may be started with other limits."""
    shared = (limit[0] for limit in template.limits if limit in _OWN_LIMITS)
    return template._replace(shared_limits=tuple(shared))
