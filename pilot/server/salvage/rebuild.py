"""Writes a consistent store from the remains of a damaged one, and finds what is missing."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from autoalloc.allocation import Account
from pilot.model.job import FINISHED, JobSpec, Template
from pilot.model.ranges import TaskIds
from pilot.protocol.schema import Malformed, read, trusted
from pilot.protocol.wire import unpack
from pilot.server.entities.job import Job, SharedTemplate
from pilot.server.jobs.templates import Templates
from pilot.server.salvage.jobs import JobRepair, task_totals
from pilot.server.salvage.remains import Remains, digest
from pilot.server.store import records
from pilot.server.store.keys import key_digest
from pilot.server.store.reader import StoreReader
from pilot.server.store.receipt import Receipt
from pilot.server.store.writer import StoreWriter

_JOBS_PER_COMMIT = 1000
_AS_IN_SPEC = ("after_each", "after_tasks", "after_any_tasks", "campaign", "hold", "notify")


@dataclass
class Findings:
    """The lists hold ids of jobs."""

    jobs: int = 0  # that were saved
    last_job: int = 0
    missing: list[int] = field(default_factory=list)
    unknown_tasks: dict[int, int] = field(default_factory=dict)  # how many failed, by job
    new_environment: list[int] = field(default_factory=list)
    canceled: list[int] = field(default_factory=list)
    lacks_latest: bool = False  # results and changes
    lost_accounts: list[str] = field(default_factory=list)  # the queues' names
    lost_allocations: int = 0


@dataclass
class Omissions:
    """What decodes, but has kept a server from starting."""

    jobs: set[int] = field(default_factory=set)
    runs: bool = False
    workers: bool = False
    allocations: bool = False


class Rebuild:
    def __init__(
        self,
        remains: Remains,
        writer: StoreWriter,
        omit: Omissions,
        spare_environment: bytes,
        now: float,
    ) -> None:
        self._remains, self._writer, self._omit, self._now = remains, writer, omit, now
        self._spare_environment = spare_environment
        self._templates = Templates(writer, StoreReader(writer))
        self._template = lru_cache(64)(self._read_template)
        self._environment = lru_cache(64)(self._read_environment)
        self._findings = Findings()
        self._reopenings = 0
        self._workers: dict[int, records.WorkerRecord] = {}
        self._submitted: set[int] = set()  # as the events tell
        self._forgotten: set[int] = set()
        self._states: dict[int, str | None] = {}  # of the saved jobs; None while unended
        self._keys: dict[str, tuple[int, bytes]] = {}  # of the saved jobs: their ids and digests

    def run(self, given: Receipt) -> Findings:
        findings, writer = self._findings, self._writer
        findings.lacks_latest = self._copy_events() < given.last_event
        self._copy_supply()
        self._copy_workers()
        self._copy_ending_runs()
        known = max(given.last_job, self._meta("last_job", int) or 0)
        stored = (job for job, _ in self._remains.each("job"))
        findings.last_job = known if given.store else max(known, *stored, *self._submitted, 0)
        self._copy_jobs()
        self._copy_keys()
        self._copy_submissions()
        writer.put_meta("last_job", findings.last_job)
        if store := given.store or self._meta("store_id", str):
            writer.put_meta("store_id", store)
        if serial := self._meta("next_serial", int):
            writer.put_meta("next_serial", serial)
        self._copy_forgotten_costs()
        writer.put_meta("reopenings", self._reopenings)
        writer.commit()
        return findings

    def _copy_forgotten_costs(self) -> None:
        keys = (key for key, _ in self._remains.each("meta"))
        rows = [key for key in keys if key.startswith(records.FORGOTTEN_COSTS)]
        kinds = dict.fromkeys(rows, tuple[records.ForgottenCost, ...]) | {"forgotten_jobs": int}
        for key, kind in kinds.items():
            if value := self._meta(key, kind):
                self._writer.put_meta(key, value)

    def _meta(self, key: str, kind: Any) -> Any:
        try:
            return read(kind, self._remains.one("meta", key))
        except Malformed:
            return None

    def _copy_events(self) -> int:
        last = 0
        for last, events in self._remains.each("events"):
            self._writer.put_events(last, events)
            for _, name, *fields in events:
                if name in ("job_submitted", "job_forgotten") and fields and type(fields[0]) is int:
                    (self._submitted if name == "job_submitted" else self._forgotten).add(fields[0])
        return last

    def _copy_supply(self) -> None:
        remains, findings = self._remains, self._findings
        accounts = {name: records.read_account(body) for name, body in remains.each("account")}
        found: Counter[str] = Counter()
        for _, body in remains.each("allocation"):
            allocation = records.read_allocation(body)
            name = allocation.queue.name
            if name not in accounts:
                accounts[name] = Account(name)
                findings.lost_accounts.append(name)
            if not self._omit.allocations:
                found[name] += 1
                self._writer.put_allocation(allocation)
            accounts[name].last_number = max(accounts[name].last_number, allocation.order.number)
        for name, account in accounts.items():
            findings.lost_allocations += max(account.last_number - found[name], 0)
            if self._omit.allocations:
                account = Account(name, last_number=account.last_number)
                findings.lost_accounts = list(accounts)
            self._writer.put_account(account)

    def _copy_workers(self) -> None:
        seen = set()
        for worker, fields in () if self._omit.workers else self._remains.each("worker"):
            record = trusted(records.WorkerRecord, fields)
            if record.profile.uid not in seen:
                seen.add(record.profile.uid)
                self._workers[worker] = record
                self._writer.put_worker(worker, record)

    def _copy_ending_runs(self) -> None:
        """They keep a canceled task from starting again beside its own processes."""
        live = {worker for worker, record in self._workers.items() if record.state is None}
        for run, fields in () if self._omit.runs else self._remains.each("ending_run"):
            record = trusted(records.EndingRun, fields)
            if workers := tuple(each for each in record.workers if each in live):
                self._writer.put_ending_run(run, record._replace(workers=workers))

    def _can_go_on(self, run: records.RunRecord) -> bool:
        has_workers = bool(run.slots) and all(slot.worker in self._workers for slot in run.slots)
        return has_workers and not self._omit.runs

    def _copy_jobs(self) -> None:
        findings, jobs, tasks = self._findings, Counter[str](), Counter[str]()
        wanted = [
            (job, stored)
            for job, stored in self._remains.each("job")
            if job <= findings.last_job and job not in self._omit.jobs
        ]
        findings.missing = self._absent({job for job, _ in wanted})
        lost = set(findings.missing)
        for number, (template, ended_as, fields) in wanted:
            record = trusted(records.JobRecord, fields)
            job = self._copy_job(number, template, ended_as, record, lost)
            if job is None:
                lost.add(number)
                continue
            self._states[number] = None if job.ended is None else job.state
            self._reopenings = max(self._reopenings, job.reopened.number if job.reopened else 0)
            if record.key is not None:
                self._keys[record.key] = number, self._key_digest(job, record.key)
            jobs.update([] if job.ended is None else [job.state])
            tasks.update(task_totals(job))
            if len(self._states) % _JOBS_PER_COMMIT == 0:
                self._writer.commit()
        never_finished = dict(self._remains.each("never_finished")) | dict.fromkeys(lost, "unknown")
        for number in never_finished.keys() - self._states.keys():
            self._writer.put_never_finished(number, never_finished[number])
        findings.jobs, findings.missing = len(self._states), sorted(lost)
        self._writer.put_meta("job_totals", dict(jobs))
        self._writer.put_meta("task_totals", dict(tasks))

    def _absent(self, found: Set[int]) -> list[int]:
        """Old events are dropped, so only the totals can show that the rest was forgotten."""
        ended = self._meta("job_totals", dict[str, int])
        stored = [state for _, (_, state, _) in self._remains.each("job") if state]
        has_all_ended = ended is not None and len(stored) == sum(ended.values())
        totals = self._meta("task_totals", dict[str, int]) or {}
        is_whole = has_all_ended and totals.get("all") == sum(map(self._count, found))
        first = (self._meta("last_job", int) or 0) + 1 if is_whole else 1
        ids = range(first, self._findings.last_job + 1)
        return [job for job in ids if job not in found and job not in self._forgotten]

    def _count(self, job: int) -> int:
        if progress := self._remains.one("progress", job):
            return int(progress[0])
        record = trusted(records.JobRecord, self._remains.one("job", job)[2])
        return TaskIds(record.array).count if record.array else record.entries or 1

    def _copy_job(
        self,
        number: int,
        template: int,
        ended_as: str | None,
        record: records.JobRecord,
        lost: Set[int],
    ) -> Job | None:
        findings = self._findings
        shared, has_environment = self._template(template)
        if shared is None:
            return None
        job = Job(number, shared, record)
        repair = JobRepair(job, self._remains, self._writer, self._now)
        if not repair.has_its_entries():
            return None
        is_orphan = any(
            parent in lost or self._states.get(parent) not in (None, FINISHED)
            for parent in record.after
        )
        of_tasks = (*record.after_each, *dict(record.after_tasks))
        is_orphan |= not lost.isdisjoint(of_tasks)
        repair.write(ended_as, has_environment, is_orphan, self._can_go_on)
        if repair.unknown_tasks:
            findings.unknown_tasks[number] = repair.unknown_tasks
        if not has_environment and job.state != FINISHED:
            findings.new_environment.append(number)
        if job.rest_canceled == ("dependency", self._now):
            findings.canceled.append(number)
        return job

    def _read_template(self, number: int) -> tuple[SharedTemplate | None, bool]:
        """And whether it has its own environment."""
        stored = self._remains.one("template", number)
        if stored is None:
            return None, False
        checksum, body, environment_id = stored
        try:
            template = read(Template, unpack(body))
        except Malformed:
            return None, False
        if environment_id is None:
            return self._templates.share(template), True
        own_sum, environment = self._environment(environment_id)
        if own_sum is not None and digest(own_sum + body) != checksum:
            return None, False
        shared = self._templates.share(template._replace(environment=environment))
        return shared, own_sum is not None

    def _read_environment(self, number: int) -> tuple[bytes | None, bytes]:
        found = self._remains.one("environment", number)
        return (None, self._spare_environment) if found is None else (digest(found), found)

    def _key_digest(self, job: Job, key: str) -> bytes:
        """The stored one, or else that of the job as it is now.

        The two differ after `modify` or with `--singleton`. A repeated submit is then refused.
        """
        stored = self._remains.one("key", self._writer.pack(key))
        if stored and stored[1] == job.id:
            return bytes(stored[2])
        record = job.record
        entries = (each for _, chunk in self._remains.parts("entries", job.id) for each in chunk)
        spec = JobSpec(
            template=0,
            command=record.command,
            name=record.name,
            array=record.array,
            entries=None if record.entries is None else tuple(islice(entries, record.entries)),
            after=record.after,
            after_any=record.after_any,
            key=key,
            **{name: getattr(record, name) for name in _AS_IN_SPEC},
        )
        return key_digest(self._writer, job.template.value, spec)

    def _copy_keys(self) -> None:
        for _, (key, job, asked) in self._remains.each("key"):
            if job in self._states:  # its own record may be the one that is damaged
                self._keys.setdefault(key, (job, asked))
        for key, (job, asked) in self._keys.items():
            self._writer.put_key(key, job, asked)

    def _copy_submissions(self) -> None:
        missing, last = set(self._findings.missing), self._findings.last_job
        for nonce, jobs in dict(each for _, each in self._remains.each("submission")).items():
            if all(job <= last and job not in missing for job in jobs):
                self._writer.put_submission(nonce, jobs)
