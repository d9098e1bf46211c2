"""Brings a store from each format version to the next.

A migration works on rows as plain lists, since the records' classes describe only the latest
version. It never changes once it is released.
"""

import hashlib
import sqlite3
from collections.abc import Callable

from pilot.protocol.wire import pack, unpack


def _from_version_1(database: sqlite3.Connection) -> None:
    rows = database.execute("SELECT id, body FROM templates")
    requests, of_calls = {}, set()
    for template, body in rows:
        fields = unpack(body)
        requests[template] = fields[0]
        if fields[18] is not None:  # its interpreter
            of_calls.add(template)
    _give_runs_their_requests(database, requests)
    jobs = database.execute("SELECT id, template FROM jobs")
    _note_who_has_run_calls(database, {job for job, template in jobs if template in of_calls})


def _give_runs_their_requests(database: sqlite3.Connection, requests: dict[int, object]) -> None:
    """Version 1 knew only the job's."""
    statement = "SELECT job, task, tasks.body, template FROM tasks JOIN jobs ON job = id"
    for job, task, body, template in database.execute(statement).fetchall():
        *fields, run = unpack(body)[:7]
        if run:
            body = pack((*fields, (*run[:4], requests[template])))
            database.execute(
                "UPDATE tasks SET body = ? WHERE job = ? AND task = ?", (body, job, task)
            )


def _note_who_has_run_calls(database: sqlite3.Connection, jobs_of_calls: set[int]) -> None:
    """Workers of release 0.1.0 may get function calls only if they have run one before."""
    started_on, able = {}, set()
    for (body,) in database.execute("SELECT body FROM events ORDER BY last"):
        for _, name, *fields in unpack(body):
            if name == "task_started" and fields[0] in jobs_of_calls:
                started_on[fields[0], fields[1]] = fields[3]
            elif name == "task_ended" and fields[0] in jobs_of_calls:
                worker = started_on.pop((fields[0], fields[1]), None)
                if fields[2] == "finished" or fields[3] == "exit":
                    able.add(worker)
    for worker, body in database.execute("SELECT id, body FROM workers WHERE live").fetchall():
        if worker in able:
            profile, *rest = unpack(body)
            body = pack(((*profile[:16], "0.1.0", ("function calls",)), *rest))
            database.execute("UPDATE workers SET body = ? WHERE id = ?", (body, worker))


def _from_version_2(database: sqlite3.Connection) -> None:
    """No row changes. Version 3 has options that an older release would drop, such as scripts."""


_ADDED_IN_VERSION_4 = """
CREATE TABLE environments (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE forgotten (job INTEGER PRIMARY KEY);
CREATE TABLE ending_runs (run INTEGER PRIMARY KEY, body BLOB NOT NULL);
ALTER TABLE templates ADD COLUMN environment INTEGER;
ALTER TABLE jobs ADD COLUMN ended REAL;
ALTER TABLE outcomes ADD COLUMN round INTEGER NOT NULL DEFAULT 0;
CREATE INDEX templates_by_environment ON templates (environment);
CREATE INDEX jobs_by_template ON jobs (template);
CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL
"""


def _from_version_3(database: sqlite3.Connection) -> None:
    for statement in _ADDED_IN_VERSION_4.split(";"):  # `executescript` would commit
        database.execute(statement)
    _move_environments_out(database)
    rows = database.execute("SELECT job, body FROM progress")
    ends = ((unpack(body)[10], job) for job, body in rows)
    database.executemany("UPDATE jobs SET ended = ? WHERE id = ? AND state IS NOT NULL", ends)


def _move_environments_out(database: sqlite3.Connection) -> None:
    numbers: dict[bytes, int] = {}
    for (template,) in database.execute("SELECT id FROM templates").fetchall():
        (body,) = database.execute("SELECT body FROM templates WHERE id = ?", [template]).fetchone()
        request, cwd, environment, *rest = unpack(body)
        digest = hashlib.blake2b(environment, digest_size=20).digest()
        if digest not in numbers:
            numbers[digest] = len(numbers) + 1
            row = (numbers[digest], digest, environment)
            database.execute("INSERT INTO environments VALUES (?, ?, ?)", row)
        body = pack((request, cwd, b"", *rest))
        database.execute(
            "UPDATE templates SET digest = ?, body = ?, environment = ? WHERE id = ?",
            (
                hashlib.blake2b(digest + body, digest_size=20).digest(),
                body,
                numbers[digest],
                template,
            ),
        )


_ADDED_IN_VERSION_5 = """
CREATE INDEX failed_jobs ON jobs (id) WHERE state = 'failed';
CREATE INDEX unfinished_outcomes ON outcomes (job, task, round) WHERE state != 'finished';
CREATE TABLE attempts (
    job INTEGER, task INTEGER, attempt INTEGER, body BLOB NOT NULL, PRIMARY KEY (job, task, attempt)
) WITHOUT ROWID;
CREATE TABLE never_finished (job INTEGER PRIMARY KEY, state TEXT NOT NULL)
"""


def _from_version_4(database: sqlite3.Connection) -> None:
    for statement in _ADDED_IN_VERSION_5.split(";"):
        database.execute(statement)
    database.executemany(
        "INSERT INTO never_finished VALUES (?, 'unknown')",
        [(n,) for n in _forgotten_failures(database)],
    )


def _forgotten_failures(database: sqlite3.Connection) -> set[int]:
    """Version 4 did not keep how a forgotten job had ended, but its dependents may show it.

    It is suspect if one was canceled for a dependency that no remaining parent explains, and
    cleared if another has started or still waits.
    """
    states = dict(database.execute("SELECT id, state FROM jobs"))
    suspect, cleared = set(), set()
    statement = "SELECT state, jobs.body, progress.body FROM jobs LEFT JOIN progress ON job = id"
    for state, record, progress in database.execute(statement):
        parents = unpack(record)[4]
        if not (forgotten := {each for each in parents if each not in states}):
            continue
        cancel_reason, started = unpack(progress)[8:10] if progress else (None, None)
        if state is None or started is not None:
            cleared |= forgotten
        elif cancel_reason == "dependency" and {states.get(n, "finished") for n in parents} == {
            "finished"
        }:
            suspect |= forgotten
    return suspect - cleared


def _from_version_5(database: sqlite3.Connection) -> None:
    """Version 6 only adds fields. An older release would run a `--pty` job without a terminal."""


_ADDED_IN_VERSION_7 = """
CREATE TABLE job_leases (job INTEGER PRIMARY KEY, lease TEXT NOT NULL);
CREATE INDEX jobs_by_lease ON job_leases (lease);
CREATE TABLE call_identities (
    identity BLOB PRIMARY KEY, job INTEGER NOT NULL, task INTEGER NOT NULL, parents BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX identities_by_call ON call_identities (job, task)
"""


def _from_version_6(database: sqlite3.Connection) -> None:
    for statement in _ADDED_IN_VERSION_7.split(";"):
        database.execute(statement)


def _from_version_7(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE slurm_ids (job INTEGER PRIMARY KEY, number INTEGER NOT NULL)")
    database.execute("CREATE INDEX jobs_by_slurm_id ON slurm_ids (number)")
    for template, body in database.execute("SELECT id, body FROM templates"):
        fields = unpack(body)
        if fields[17] != "slurm" or not any(fields[19:20]):  # its dialect, and its script
            continue
        for job, body in database.execute(
            "SELECT id, body FROM jobs WHERE template = ?", [template]
        ):
            record = unpack(body)
            tasks = sum(len(range(*span)) for span in record[2] or ()) or record[3] or 1
            number = (31 << 26) + (record[8] + tasks - 1) % (1 << 26)
            database.execute("INSERT INTO slurm_ids VALUES (?, ?)", (job, number))


# By the version that they start from.
MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {
    1: _from_version_1,
    2: _from_version_2,
    3: _from_version_3,
    4: _from_version_4,
    5: _from_version_5,
    6: _from_version_6,
    7: _from_version_7,
}
