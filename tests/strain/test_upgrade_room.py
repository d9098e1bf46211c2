"""On a disk that is nearly full, a store is upgraded or copied whole or not at all."""

import contextlib
import os
import shutil
import sqlite3
import sys

from pilot.protocol.wire import pack
from pilot.server.store.format import FORMAT_VERSION, connect, create
from tests.strain.test_full_folder import pq  # noqa: F401
from tests.support import REPOSITORY

KIB = 1024


def put_old_store(folder, scratch):
    """With nothing under way, and jobs enough that an upgrade makes it grow."""
    path = shutil.copy(REPOSITORY / "tests/reliability/samples/version-1.db", scratch)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("BEGIN")
        for rows in ("allocations", "workers", "tasks", "jobs WHERE state IS NULL"):
            database.execute(f"DELETE FROM {rows}")
        for job in range(100, 6000):
            database.execute(
                f"INSERT INTO jobs SELECT {job}, template, state, body FROM jobs LIMIT 1"
            )
            database.execute(f"INSERT INTO progress SELECT {job}, body FROM progress LIMIT 1")
        database.execute("REPLACE INTO meta VALUES ('last_job', ?)", [pack(job)])
        database.execute("COMMIT")
    folder.mkdir(mode=0o700)
    shutil.copyfile(path, folder / "store-1.db")


def contents(folder, scratch):
    for path in folder.glob("store-*"):
        shutil.copyfile(path, scratch / path.name)
    with contextlib.closing(sqlite3.connect(scratch / "store-1.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], list(database.iterdump())


def room(folder):
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize


def test_an_upgrade_without_room_changes_nothing_and_keeps_no_room(pq):  # noqa: F811
    put_old_store(pq.dir, pq.cwd)
    before, fill = contents(pq.dir, pq.cwd), pq.dir.parent / "fill"
    pq.fill()
    refusals = 0
    while True:
        os.truncate(fill, fill.stat().st_size - 220 * KIB)
        free = room(pq.dir)
        done = pq("server", "start", code=None)
        if done.returncode == 0:
            break
        refusals += 1
        assert contents(pq.dir, pq.cwd) == before
        assert room(pq.dir) > free - 32 * KIB
        assert done.returncode == 3 and "MiB" in done.stderr and "older pq" in done.stderr
    assert refusals > 1 and pq.json("jobs", "5999")
    pq("server", "stop", "--force")
    assert contents(pq.dir, pq.cwd)[0] == FORMAT_VERSION


def test_a_takeover_keeps_the_store_if_its_copy_has_no_room_for_the_log(pq):  # noqa: F811
    pq.dir.mkdir(mode=0o700)
    path, fill = str(pq.cwd / "store-1.db"), pq.dir.parent / "fill"
    create(path)
    with contextlib.closing(connect(path)) as database:
        database.execute("INSERT INTO meta VALUES ('probe', randomblob(500000))")
        for suffix in ("", "-wal"):
            shutil.copy(path + suffix, pq.dir)
    before = {each: each.read_bytes() for each in pq.dir.iterdir()}
    pq.fill()
    os.truncate(fill, fill.stat().st_size - sum(map(len, before.values())) - 100 * KIB)
    program = (
        "from pilot.server.store.files import Folder, Receipt, current, move_to_copy;"
        "move_to_copy(Folder(), current(Folder()), Receipt())"
    )
    assert "disk is full" in pq.run_program(sys.executable, "-c", program, code=1).stderr
    assert {each: each.read_bytes() for each in pq.dir.iterdir()} == before
