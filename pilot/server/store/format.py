"""The store's tables and format version, and how a store is opened or migrated.

To change the format: raise `FORMAT_VERSION`, add a step to `migrations.py`, and add a
sample of the new version to the tests. Samples of older versions stay as they are.
"""

import contextlib
import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from urllib.parse import quote

from pilot.model.errors import NO_SPACE, Refused
from pilot.server.store.migrations import MIGRATIONS
from pilot.server.store.reserve import TO_START

FORMAT_VERSION = 8

_CHECKPOINT_PAGES = 300
_LOG_BYTES = 400 * 4120  # with room for a slice that begins just short of a checkpoint
_APPLICATION_ID = 0x70715354  # "pqST"

# Bodies are msgpack, since users' text need not be valid UTF-8. See `records.py` for their fields.
# An environment's body is its own bytes. `forgotten` lists jobs whose other rows have yet to go.
# `never_finished` lists forgotten jobs that had failed or were canceled; dependents ask that.
# `attempts` has those of a task's attempts that are not its outcome.
# `slurm_ids` has the id that a Slurm script's job goes by; see `pilot.model.slurm_ids`.
_TABLES = """
CREATE TABLE meta (key TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE environments (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body BLOB NOT NULL);
CREATE TABLE templates (
    id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body BLOB NOT NULL, environment INTEGER
);
CREATE INDEX templates_by_environment ON templates (environment);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, template INTEGER NOT NULL, state TEXT, body BLOB, ended REAL
);
CREATE INDEX unended_jobs ON jobs (id) WHERE state IS NULL;
CREATE INDEX failed_jobs ON jobs (id) WHERE state = 'failed';
CREATE INDEX jobs_by_template ON jobs (template);
CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL;
CREATE TABLE forgotten (job INTEGER PRIMARY KEY);
CREATE TABLE ending_runs (run INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE progress (job INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE entries (job INTEGER, first INTEGER, body BLOB NOT NULL, PRIMARY KEY (job, first));
CREATE TABLE tasks (job INTEGER, task INTEGER, body BLOB, PRIMARY KEY (job, task)) WITHOUT ROWID;
CREATE TABLE outcomes (
    job INTEGER, task INTEGER, state TEXT NOT NULL, body BLOB NOT NULL, value BLOB,
    round INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (job, task)
) WITHOUT ROWID;
CREATE INDEX unfinished_outcomes ON outcomes (job, task, round) WHERE state != 'finished';
CREATE TABLE attempts (
    job INTEGER, task INTEGER, attempt INTEGER, body BLOB NOT NULL, PRIMARY KEY (job, task, attempt)
) WITHOUT ROWID;
CREATE TABLE never_finished (job INTEGER PRIMARY KEY, state TEXT NOT NULL);
CREATE TABLE large_values (job INTEGER, task INTEGER, value BLOB, PRIMARY KEY (job, task));
CREATE TABLE job_leases (job INTEGER PRIMARY KEY, lease TEXT NOT NULL);
CREATE INDEX jobs_by_lease ON job_leases (lease);
CREATE TABLE slurm_ids (job INTEGER PRIMARY KEY, number INTEGER NOT NULL);
CREATE INDEX jobs_by_slurm_id ON slurm_ids (number);
CREATE TABLE call_identities (
    identity BLOB PRIMARY KEY, job INTEGER NOT NULL, task INTEGER NOT NULL, parents BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX identities_by_call ON call_identities (job, task);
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


class NoRoomToMigrate(sqlite3.OperationalError):
    """The store is still in its old format. The text is for the user."""


def connect(path: str, known_as: str | None = None) -> sqlite3.Connection:
    """Opens an existing store, in the current format."""
    name = known_as or path
    database = _open_store(path, name)
    with contextlib.ExitStack() as stack:
        stack.callback(database.close)
        is_old = _pragma(database, "user_version") < FORMAT_VERSION
        # A copy is checked as it was found.
        needs_vacuum = known_as is None and not _pragma(database, "auto_vacuum")
        if not (is_old or needs_vacuum):
            stack.pop_all()
            return database
        # Closing the file drops SQLite's locks, so the store is opened anew afterwards.
        with open(path, "r+b", buffering=0) as file, contextlib.closing(database):
            if is_old:
                _migrate(database, file.fileno(), name)
            if needs_vacuum:
                _make_shrinkable(database, file.fileno())
    return _open_store(path, name)


def _open_store(path: str, name: str) -> sqlite3.Connection:
    database = _open(path)
    try:
        # An exclusive lock spares WAL its shared memory, which network file systems lack.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if _pragma(database, "application_id") != _APPLICATION_ID:
            raise Damaged("it is empty, or not one of pq's stores")
        found = _pragma(database, "user_version")
        if found != FORMAT_VERSION and found not in MIGRATIONS:
            raise Refused(
                f"{name} has format version {found}, and this pq reads version {FORMAT_VERSION}. "
                "It was left as it is. Use the pq that wrote it, or a later one."
            )
        # Wiping freed pages would take as much log as the data that is dropped.
        database.execute("PRAGMA secure_delete = FAST")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        database.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
        database.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
    except BaseException:
        database.close()
        raise
    return database


def _migrate(database: sqlite3.Connection, file: int, name: str) -> None:
    """All steps or none, since no release may be able to open a format in between."""
    size = _size(database)
    try:
        with _giving_room_back(database, file):
            database.execute("BEGIN")
            for version in range(_pragma(database, "user_version"), FORMAT_VERSION):
                MIGRATIONS[version](database)
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            _lengthen(file, _size(database) + TO_START)
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        if not any(word in str(error) for word in ("full", "I/O")):  # a quota shows as the latter
            raise
        # All of the store may go through the log, and both grow by the new indexes.
        mebibytes = 2 * size // 2**20 + 2
        raise NoRoomToMigrate(
            f"Cannot upgrade {name} ({error}). It is unchanged, so the older pq can still use it. "
            f"Free up to {mebibytes} MiB of space or quota there, and start again."
        ) from None


def _make_shrinkable(database: sqlite3.Connection, file: int) -> None:
    """Rewrites a store from before version 4. Without the room, the next start tries again."""
    with contextlib.suppress(sqlite3.Error), _giving_room_back(database, file):
        _lengthen(file, _size(database) * 101 // 100 + TO_START)  # it gains a map of its pages
        database.execute("PRAGMA auto_vacuum = INCREMENTAL")
        database.execute("VACUUM")


@contextlib.contextmanager
def _giving_room_back(database: sqlite3.Connection, file: int) -> Iterator[None]:
    """Empties the log after one large transaction, whether or not that commits."""
    empty_log(database)  # now, as earlier commits may need room that the transaction would take
    length = os.fstat(file).st_size
    try:
        yield
    except BaseException:
        with contextlib.suppress(sqlite3.Error):
            database.rollback()
            empty_log(database)
        with contextlib.suppress(OSError, sqlite3.Error):
            os.ftruncate(file, max(length, _size(database)))
        raise
    with contextlib.suppress(sqlite3.Error):  # the commit stands
        empty_log(database)


def _lengthen(file: int, length: int) -> None:
    """Before a commit: a log whose pages do not fit the main file would keep its room for good."""
    start = os.fstat(file).st_size
    try:
        if length > start:
            os.posix_fallocate(file, start, length - start)
    except OSError as error:
        if error.errno in NO_SPACE:  # any other proves nothing
            raise sqlite3.OperationalError("database or disk is full") from None


def empty_log(database: sqlite3.Connection) -> None:
    """Moves all commits to the main file."""
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _size(database: sqlite3.Connection) -> int:
    return _pragma(database, "page_count") * _pragma(database, "page_size")


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def is_passing(error: Exception) -> bool:
    """True for a cause outside the store, such as a full disk, and False for damage."""
    words = ("full", "I/O", "locked", "readonly", "unable to open")
    return isinstance(error, sqlite3.OperationalError) and any(word in str(error) for word in words)


def reserve_log(path: str) -> None:
    """Fills an open store's log with zeros, which SQLite takes for its end.

    A commit that overwrites syncs in half the time of one that makes the file grow.
    """
    with contextlib.suppress(OSError), open(f"{path}-wal", "r+b") as file:
        file.write(bytes(max(_LOG_BYTES - file.seek(0, os.SEEK_END), 0)))
        file.flush()
        os.fsync(file.fileno())


def create(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    database = _open(path)
    try:
        database.execute("PRAGMA journal_mode = OFF")
        _create_tables(database)
    finally:
        database.close()


def _open(path: str) -> sqlite3.Connection:
    """Opens the file, without locks where there are none: they only keep other programs out."""
    options = "mode=rw"
    with open(path, "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                options += "&vfs=unix-none"
    address = f"file:{quote(os.fsencode(path))}?{options}"
    return sqlite3.connect(address, isolation_level=None, uri=True)


def in_memory() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", isolation_level=None)
    _create_tables(database)
    return database


def _create_tables(database: sqlite3.Connection) -> None:
    database.execute("PRAGMA auto_vacuum = INCREMENTAL")
    database.executescript(
        f"BEGIN; {_TABLES} PRAGMA application_id = {_APPLICATION_ID};"
        f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
    )
