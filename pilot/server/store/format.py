"""The store's tables and format version, and how a store is opened or migrated.

To change the format: raise `FORMAT_VERSION`, add a migration from the previous version, and add a
sample of the new version to the tests. Samples of older versions stay as they are.
"""

import os
import sqlite3
from collections.abc import Callable

from pilot.model.errors import Refused

FORMAT_VERSION = 1
MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {}  # by the version they start from

_APPLICATION_ID = 0x70715354  # "pqST"

# Bodies are msgpack, since users' text need not be valid UTF-8. See `records.py` for their fields.
_TABLES = """
CREATE TABLE meta (key TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE templates (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE jobs (id INTEGER PRIMARY KEY, template INTEGER NOT NULL, state TEXT, body BLOB);
CREATE INDEX unended_jobs ON jobs (id) WHERE state IS NULL;
CREATE TABLE progress (job INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE entries (job INTEGER, first INTEGER, body BLOB NOT NULL, PRIMARY KEY (job, first));
CREATE TABLE tasks (job INTEGER, task INTEGER, body BLOB, PRIMARY KEY (job, task)) WITHOUT ROWID;
CREATE TABLE outcomes (
    job INTEGER, task INTEGER, state TEXT NOT NULL, body BLOB NOT NULL, value BLOB,
    PRIMARY KEY (job, task)
) WITHOUT ROWID;
CREATE TABLE large_values (job INTEGER, task INTEGER, value BLOB, PRIMARY KEY (job, task));
CREATE TABLE keys (key BLOB PRIMARY KEY, job INTEGER NOT NULL, digest BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE submissions (id INTEGER PRIMARY KEY, nonce BLOB NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE workers (id INTEGER PRIMARY KEY, uid BLOB NOT NULL UNIQUE, live INTEGER, body BLOB);
CREATE INDEX live_workers ON workers (id) WHERE live;
CREATE TABLE allocations (token TEXT PRIMARY KEY, live INTEGER, submitted REAL, body BLOB);
CREATE INDEX allocations_by_age ON allocations (live, submitted);
CREATE TABLE accounts (name TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE events (last INTEGER PRIMARY KEY, body BLOB NOT NULL);
"""


class Damaged(Exception):
    """The file is not a store that can be trusted."""


def connect(path: str) -> sqlite3.Connection:
    """Opens an existing store, in the current format."""
    database = sqlite3.connect(path, isolation_level=None)
    try:
        # An exclusive lock spares WAL its shared memory, which network file systems lack.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise Damaged("it is empty, or not one of pq's stores")
        _migrate(database, path)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA journal_size_limit = 67108864")
    except BaseException:
        database.close()
        raise
    return database


def create(path: str) -> None:
    """Whole or not at all, so that an empty file is always a sign of damage."""
    draft = f"{path}.draft"
    os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    database = sqlite3.connect(draft, isolation_level=None)
    try:
        database.execute("PRAGMA journal_mode = OFF")
        _create_tables(database)
    finally:
        database.close()
    os.replace(draft, path)


def in_memory() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", isolation_level=None)
    _create_tables(database)
    return database


def _create_tables(database: sqlite3.Connection) -> None:
    database.executescript(
        f"BEGIN; {_TABLES} PRAGMA application_id = {_APPLICATION_ID};"
        f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
    )


def _migrate(database: sqlite3.Connection, path: str) -> None:
    found = database.execute("PRAGMA user_version").fetchone()[0]
    if found != FORMAT_VERSION and found not in MIGRATIONS:
        raise Refused(
            f"{path} has format version {found}, and this pq reads version {FORMAT_VERSION}. "
            "It was left as it is. Use the pq that wrote it, or a later one."
        )
    for version in range(found, FORMAT_VERSION):
        database.execute("BEGIN")
        MIGRATIONS[version](database)
        database.execute(f"PRAGMA user_version = {version + 1}")
        database.execute("COMMIT")
