"""Writes, gathered into one transaction per turn of the server."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgpack

from autoalloc.allocation import Account, Allocation
from pilot.model.job import TaskName
from pilot.server.store import records

READY = -1  # a round before all others; see `retried.py`

_INLINE_VALUE = 512  # larger ones would make the outcomes' tree slow to search
KEPT_EVENTS = 200_000
_KEPT_SUBMISSIONS = 100_000
_PROBE_BYTES = 1 << 17
_ROWS_AT_ONCE = 32
_CHUNK_ENTRIES = 512
_CHUNK_BYTES = 1 << 20

# In the order in which they run.
_STATEMENTS = {
    "meta": "REPLACE INTO meta VALUES (?, ?)",
    "environment": "INSERT INTO environments VALUES (?, ?, ?)",
    "template": "INSERT INTO templates VALUES (?, ?, ?, ?)",
    "job": "INSERT INTO jobs VALUES (?, ?, NULL, ?, NULL)",
    "job_template": "UPDATE jobs SET template = ? WHERE id = ?",
    "job_end": "UPDATE jobs SET state = ?, ended = ? WHERE id = ?",
    "progress": "REPLACE INTO progress VALUES (?, ?)",
    "entries": "INSERT INTO entries VALUES (?, ?, ?)",
    "task_end": "DELETE FROM tasks WHERE job = ? AND task = ?",
    "task": "REPLACE INTO tasks VALUES (?, ?, ?)",
    "attempt": "REPLACE INTO attempts VALUES (?, ?, ?, ?)",
    "ready": f"REPLACE INTO outcomes VALUES (?, ?, ?, ?, NULL, {READY})",
    "outcome_end": "DELETE FROM outcomes WHERE job = ? AND task = ?",
    # A second outcome for one task would be a bug, which the primary key turns into an error.
    "outcome": "INSERT INTO outcomes VALUES (?, ?, ?, ?, ?, ?)",
    "large_value": "REPLACE INTO large_values VALUES (?, ?, ?)",
    "call_identity": "REPLACE INTO call_identities VALUES (?, ?, ?, ?)",
    "job_lease": "INSERT INTO job_leases VALUES (?, ?)",
    "job_lease_gone": "DELETE FROM job_leases WHERE job = ?",
    "slurm_id": "INSERT INTO slurm_ids VALUES (?, ?)",
    "slurm_id_gone": "DELETE FROM slurm_ids WHERE job = ?",
    "forgotten": "INSERT INTO forgotten VALUES (?)",
    "never_finished": "REPLACE INTO never_finished VALUES (?, ?)",
    "job_gone": "DELETE FROM jobs WHERE id = ?",
    "progress_gone": "DELETE FROM progress WHERE job = ?",
    "ending_run": "REPLACE INTO ending_runs VALUES (?, ?)",
    "ending_run_gone": "DELETE FROM ending_runs WHERE run = ?",
    "key_gone": "DELETE FROM keys WHERE key = ?",
    "key": "INSERT INTO keys VALUES (?, ?, ?)",
    "submission": "INSERT INTO submissions (nonce, body) VALUES (?, ?)",
    "worker": "REPLACE INTO workers VALUES (?, ?, ?, ?)",
    "allocation": "REPLACE INTO allocations VALUES (?, ?, ?, ?)",
    "account": "REPLACE INTO accounts VALUES (?, ?)",
    "events": "INSERT INTO events VALUES (?, ?)",
}


class StoreWriter:
    """Nothing is on disk until `commit` returns. Any method may raise `sqlite3.Error`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.commits = 0
        self._use(database)
        self._wants_checkpoint = False
        self._rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in _STATEMENTS}
        self.pack = msgpack.Packer(unicode_errors="surrogateescape").pack

    def put_meta(self, key: str, value: object) -> None:
        self._rows["meta"].append((key, self.pack(value)))

    def put_environment(self, environment: int, digest: bytes, body: bytes) -> None:
        self._rows["environment"].append((environment, digest, body))

    def put_template(self, template: int, digest: bytes, body: bytes, environment: int) -> None:
        self._rows["template"].append((template, digest, body, environment))

    def put_job(self, job: int, template: int, record: records.JobRecord) -> None:
        self.put_jobs([(job, template, self.pack(record))])

    def put_jobs(self, rows: Sequence[tuple[int, int, bytes]]) -> None:
        """Each is an id, its template's id and its packed `JobRecord`."""
        self._rows["job"] += rows

    def put_job_template(self, job: int, template: int) -> None:
        self._rows["job_template"].append((template, job))

    def put_job_end(self, job: int, state: str | None, ended: float | None) -> None:
        self._rows["job_end"].append((state, ended, job))

    def put_progress(self, job: int, record: records.ProgressRecord) -> None:
        self._rows["progress"].append((job, self.pack(record)))

    def put_entries(self, job: int, first: int, entries: Sequence[str | bytes]) -> None:
        for start in range(0, len(entries), _CHUNK_ENTRIES):
            self._put_chunk(job, first + start, entries[start : start + _CHUNK_ENTRIES])

    def _put_chunk(self, job: int, first: int, entries: Sequence[str | bytes]) -> None:
        if (half := len(entries) // 2) and sum(map(len, entries)) > _CHUNK_BYTES:
            self._put_chunk(job, first, entries[:half])
            self._put_chunk(job, first + half, entries[half:])
        else:
            self._rows["entries"].append((job, first, self.pack(entries)))

    def put_task(self, job: int, task: int, record: records.TaskRecord) -> None:
        self._rows["task"].append((job, task, self.pack(record)))

    def put_outcome(
        self, job: int, task: int, outcome: records.Outcome, value: bytes | None, in_round: int
    ) -> None:
        if value is not None and len(value) > _INLINE_VALUE:
            self._rows["large_value"].append((job, task, value))
            value = None
        self._rows["task_end"].append((job, task))
        self._rows["outcome"].append(
            (job, task, outcome.state, self.pack(outcome), value, in_round)
        )

    def put_call_identity(
        self, identity: bytes, job: int, task: int, parents: Sequence[TaskName]
    ) -> None:
        self._rows["call_identity"].append((identity, job, task, self.pack(parents)))

    def put_job_lease(self, job: int, lease: str) -> None:
        self._rows["job_lease"].append((job, lease))

    def drop_job_lease(self, job: int) -> None:
        self._rows["job_lease_gone"].append((job,))

    def put_slurm_id(self, job: int, number: int) -> None:
        self._rows["slurm_id"].append((job, number))

    def put_ending_run(self, run: int, record: records.EndingRun) -> None:
        self._rows["ending_run"].append((run, self.pack(record)))

    def drop_ending_run(self, run: int) -> None:
        self._rows["ending_run_gone"].append((run,))

    def put_key(self, key: str, job: int, digest: bytes) -> None:
        self._rows["key"].append((self.pack(key), job, digest))

    def put_submission(self, nonce: str, jobs: Sequence[int]) -> None:
        self._rows["submission"].append((self.pack(nonce), self.pack(jobs)))

    def put_worker(self, worker: int, record: records.WorkerRecord) -> None:
        uid = self.pack(record.profile.uid)
        self._rows["worker"].append((worker, uid, record.state is None, self.pack(record)))

    def put_allocation(self, allocation: Allocation) -> None:
        body = self.pack(records.allocation_body(allocation))
        row = (allocation.order.token, allocation.is_live, allocation.submitted, body)
        self._rows["allocation"].append(row)

    def put_account(self, account: Account) -> None:
        self._rows["account"].append((account.name, self.pack(records.account_body(account))))

    def put_events(self, last: int, events: Sequence[tuple[Any, ...]]) -> None:
        self.put_packed_events(last, records.events_body(self.pack(events)))

    def put_packed_events(self, last: int, body: bytes) -> None:
        self._rows["events"].append((last, body))

    def put_attempt(self, job: int, task: int, outcome: records.Outcome) -> None:
        self._rows["attempt"].append((job, task, outcome.attempt, self.pack(outcome)))

    def put_ready(self, job: int, task: int, outcome: records.Outcome) -> None:
        self._rows["ready"].append((job, task, outcome.state, self.pack(outcome)))

    def put_never_finished(self, job: int, state: str) -> None:
        self._rows["never_finished"].append((job, state))

    def overrule_outcome(self, job: int, task: int, outcome: records.Outcome) -> None:
        """Its attempt stays on record."""
        if outcome.started is not None:
            self.put_attempt(job, task, outcome)
        self._rows["outcome_end"].append((job, task))

    def rewrite_outcome(self, job: int, task: int, outcome: records.Outcome) -> None:
        statement = "UPDATE outcomes SET body = ? WHERE job = ? AND task = ?"
        self.change(statement, [(self.pack(outcome), job, task)])

    def drop_job(self, job: int, key: str | None) -> None:
        """Its other rows are left to `purge`."""
        for name in ("forgotten", "job_gone", "progress_gone", "slurm_id_gone"):
            self._rows[name].append((job,))
        if key is not None:
            self._rows["key_gone"].append((self.pack(key),))

    def trim(self, last_event: int) -> None:
        self.change("DELETE FROM events WHERE last < ?", [(last_event - KEPT_EVENTS,)])
        self.change(
            "DELETE FROM submissions WHERE id < (SELECT max(id) FROM submissions) - ?",
            [(_KEPT_SUBMISSIONS,)],
        )

    def query(self, statement: str, *values: object) -> sqlite3.Cursor:
        """Runs a query, which sees all that has been put, committed or not."""
        self._flush()
        return self._database.execute(statement, values)

    def change(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """Runs a statement for each row, after all that has been put."""
        if rows:
            self._flush()
            self._execute(statement, rows)

    def commit(self) -> None:
        self._flush()
        if self._database.in_transaction:
            self._database.execute("COMMIT")
            self.commits += 1
        if self._wants_checkpoint:
            self._wants_checkpoint = False
            with contextlib.suppress(sqlite3.OperationalError):  # the commit stands
                self._database.execute("PRAGMA wal_checkpoint")

    def checkpoint_after_commit(self) -> None:
        """Only a checkpoint makes the file shorter."""
        self._wants_checkpoint = True

    def probe(self) -> None:
        """Commits enough to show that ordinary turns would fit on the disk."""
        self.put_meta("probe", os.urandom(_PROBE_BYTES))
        self.commit()

    def roll_back(self) -> None:
        for rows in self._rows.values():
            rows.clear()
        if self._database.in_transaction:
            with contextlib.suppress(sqlite3.Error):  # SQLite may have done it already
                self._database.execute("ROLLBACK")

    def close(self) -> None:
        self._database.close()

    def _use(self, database: sqlite3.Connection) -> None:
        # Or an insert of many rows would need a temporary file, and so a descriptor and room.
        database.execute("PRAGMA temp_store = MEMORY")
        self._database = database

    def _flush(self) -> None:
        for name, rows in self._rows.items():
            if rows:
                self._execute(_STATEMENTS[name], rows)
                rows.clear()

    def _execute(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if not self._database.in_transaction:
            self._database.execute("BEGIN")
        whole = 0
        if len(rows) >= _ROWS_AT_ONCE and (wide := _for_many_rows(statement)):
            whole = len(rows) - len(rows) % _ROWS_AT_ONCE
            groups = (rows[n : n + _ROWS_AT_ONCE] for n in range(0, whole, _ROWS_AT_ONCE))
            self._database.executemany(wide, ([*chain.from_iterable(each)] for each in groups))
        self._database.executemany(statement, rows[whole:])


def _for_many_rows(statement: str) -> str | None:
    """The same insert for `_ROWS_AT_ONCE` rows, which halves the time per row."""
    start, found, row = statement.partition(" VALUES ")
    return start + found + ",".join([row] * _ROWS_AT_ONCE) if found else None
