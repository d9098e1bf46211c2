"""A store is opened whole, or left alone with a word on why."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from pilot.server.store import format as store_format
from tests.reliability.sample import KEYED, holds, views, world_from

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("version", range(1, store_format.FORMAT_VERSION + 1))
def test_the_sample_of_every_version_opens_whole_and_its_work_goes_on(version, tmp_path):
    expected = json.loads((SAMPLES / f"version-{version}.json").read_text())
    path = shutil.copy(SAMPLES / f"version-{version}.db", tmp_path)
    world = world_from(store_format.connect(str(path)), expected["time"])
    found = json.loads(json.dumps(views(world.server.call)))
    for name, value in expected["views"].items():
        assert holds(found[name], value), name

    world.scripts.update({job["name"]: lambda _: (1, 0) for job in found["jobs"]})
    world.server.call("resume_queue", "gpu")
    world.server.call("end_leases", ["b2"], True)  # as its executor does at the end
    (earlier,) = world.server.call("find_calls", [b"identity"], [])
    assert (earlier is not None) == (version >= 7)
    world.run_until(lambda: not world.server.state.lookup.unended)
    states = {
        job["name"]: job["state"] for job in world.server.call("jobs", ["all"], (), 0)["rows"]
    }
    unended = [job["name"] for job in found["jobs"] if job["ended"] is None]
    assert unended and {states[name] for name in unended} == {"finished"}
    assert {each.run.entry for each in world.referee.executions} >= {"alpha", "beta"}
    assert world.server.call("submit", "again", *KEYED)["jobs"] == (1,)
    unkeyed = KEYED[0], [KEYED[1][0]._replace(key=None)]
    assert world.server.call("submit", "new", *unkeyed)["jobs"] == (found["jobs"][-1]["id"] + 1,)


def stopped_with_a_job(pq):
    pq.start()
    pq.submit("true")
    pq("server", "stop")
    (path,) = pq.dir.glob("store-*")
    return path


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"x" * 100 + data[100:],
        lambda data: data[:4096] + bytes(len(data) - 4096),
    ],
    ids=["empty", "truncated", "header", "zeroed"],
)
def test_a_damaged_store_is_never_replaced(pq, damage):
    path = stopped_with_a_job(pq)
    path.write_bytes(damaged := damage(path.read_bytes()))
    told = pq("submit", "true", code=2).stderr
    assert f"{path} is damaged" in told and "moving" in told
    assert path.read_bytes() == damaged
    path.rename(pq.cwd / "damaged")
    assert pq.submit("true") == 2


def test_a_store_of_a_later_version_is_left_alone(pq):
    path = stopped_with_a_job(pq)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    told = pq("server", "start", code=2).stderr
    assert f"version 99, and this pq reads version {store_format.FORMAT_VERSION}" in told
    assert path.read_bytes() == before


def test_no_step_of_a_migration_stands_if_a_later_one_fails(tmp_path, monkeypatch):
    path = shutil.copy(SAMPLES / "version-1.db", tmp_path)

    def break_off(_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setitem(store_format.MIGRATIONS, store_format.FORMAT_VERSION - 1, break_off)
    with pytest.raises(sqlite3.OperationalError):
        store_format.connect(path)
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


def test_a_migration_is_applied_whole_or_not_at_all(tmp_path, monkeypatch):
    path, version = str(tmp_path / "store.db"), store_format.FORMAT_VERSION
    store_format.create(path)
    monkeypatch.setattr(store_format, "FORMAT_VERSION", version + 1)

    def migrate(database):
        database.execute("CREATE TABLE added (x)")

    def break_off(database):
        migrate(database)
        raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setitem(store_format.MIGRATIONS, version, break_off)
    with pytest.raises(sqlite3.OperationalError):
        store_format.connect(path)
    monkeypatch.setitem(store_format.MIGRATIONS, version, migrate)
    for _ in range(2):
        with contextlib.closing(store_format.connect(path)) as database:
            assert database.execute("SELECT * FROM added").fetchall() == []
