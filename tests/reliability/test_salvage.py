"""Salvage keeps all of a sound store, and never turns damage into a wrong or silent result."""

import contextlib
import itertools
import json
import random
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from autoalloc.effects import Cancel
from pilot.model.errors import Refused
from pilot.model.job import Interpreter, JobSpec, Template
from pilot.model.matching import Request
from pilot.model.script import Script
from pilot.protocol.calls import Packed
from pilot.protocol.folder import Folder
from pilot.server.salvage.main import salvage
from pilot.server.salvage.pages import PAGE
from pilot.server.salvage.rebuild import Findings
from pilot.server.store import format as store_format
from pilot.server.store.receipt import Receipt, ReceiptFile
from tests.reliability.sample import QUEUES, holds, views, world_from
from tests.simulation.batch import BatchSystem
from tests.simulation.user import User, world_with

SAMPLES = Path(__file__).parent / "samples"
VERSIONS = range(1, store_format.FORMAT_VERSION + 1)
NOW = json.loads((SAMPLES / "version-4.json").read_text())["time"]


class LaterUser(User):
    """Its submissions are not taken for repeats of those in the store."""

    def __init__(self, world, first):
        super().__init__(world)
        self._names = itertools.count(first)


@pytest.fixture(autouse=True)
def _any_allocation_can_be_canceled(monkeypatch):
    """Each new site's batch system has never heard of the store's allocations."""
    real = BatchSystem.perform
    monkeypatch.setattr(
        BatchSystem,
        "perform",
        lambda batch, effect: isinstance(effect, Cancel) or real(batch, effect),
    )


def salvaged(folder, files, receipt=None, now=NOW):
    """The findings, and a simulated site on the new store."""
    folder.mkdir()
    for suffix, data in files.items():
        (folder / f"store-1.db{suffix}").write_bytes(data)
    with contextlib.closing(ReceiptFile(Folder(folder))) as file:
        file.write(receipt or Receipt())
    _, new, findings = salvage(Folder(folder), b"SPARE=1")
    assert {end: (folder / f"store-1.db{end}").read_bytes() for end in files} == files
    database = sqlite3.connect(":memory:", isolation_level=None)
    with contextlib.closing(store_format.connect(new)) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        store.backup(database)
    shutil.rmtree(folder)
    return findings, world_from(database, now)


def tasks_of(world):
    jobs = world.server.call("jobs", ["all"], (), 0)["rows"]
    pages = {job["id"]: world.server.call("tasks", str(job["id"]), None, (), 0) for job in jobs}
    return {job: {row["task"]: row for row in page["rows"]} for job, page in pages.items()}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("first_page", ["sound", "zeroed"])
def test_all_is_kept_of_the_sample_of_every_version(version, first_page, tmp_path):
    expected = json.loads((SAMPLES / f"version-{version}.json").read_text())
    data = (SAMPLES / f"version-{version}.db").read_bytes()
    data = data if first_page == "sound" else bytes(PAGE) + data[PAGE:]
    findings, world = salvaged(tmp_path / "pq", {"": data}, now=expected["time"])
    jobs = expected["views"]["jobs"]
    assert findings == Findings(jobs=len(jobs), last_job=jobs[-1]["id"])
    for job in jobs:
        job["open"] = False  # an executor goes on in a new job
    found = json.loads(json.dumps(views(world.server.call)))
    for name, value in expected["views"].items():
        assert holds(found[name], value), name


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """The files that a killed server left, its receipt, and its tasks."""
    path = Path(shutil.copy(SAMPLES / "version-4.db", tmp_path_factory.mktemp("crashed")))
    with contextlib.closing(store_format.connect(str(path))) as database:
        database.execute("PRAGMA synchronous = OFF")
        world = world_from(database, NOW)
        world.scripts.update(
            (job["name"], lambda _: (5, 0))
            for job in world.server.call("jobs", ["all"], (), 0)["rows"]
        )
        user = LaterUser(world, 100)
        for _ in range(8):
            parent = user.submit(tasks=9, seconds=3, code=lambda run: int(run.task == 4))
            user.submit(after=(parent,))
            world.server.call("cancel", [(str(user.submit(tasks=5)), None)])
            world.run_for(20)
        world.server.call("retry", "3")
        files = {end: Path(f"{path}{end}").read_bytes() for end in ("", "-wal")}
        return files, Receipt.of(database), tasks_of(world)


def test_all_is_kept_of_a_store_with_a_sound_log(crashed, tmp_path):
    files, receipt, before = crashed
    findings, world = salvaged(tmp_path / "pq", files, receipt)
    assert findings == Findings(jobs=len(before), last_job=receipt.last_job)
    for job, tasks in tasks_of(world).items():
        assert [row["state"] for row in tasks.values()] == [
            row["state"] for row in before[job].values()
        ]


def stored(database):
    """The bytes of its file."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(sqlite3.connect(f"{folder}/copy")) as copy:
            database.backup(copy)
        return Path(folder, "copy").read_bytes()


def listings(world):
    """Once the work that the last server had put off is done."""
    while world.server.machine.is_busy:
        world.server.call("status")
    call, query = world.server.call, world.server.database.execute
    tables = ("keys", "ending_runs", "submissions")
    return {
        "jobs": call("jobs", ["all"], (), 0)["rows"],
        "tasks": tasks_of(world),
        "totals": [call("status")[name] for name in ("jobs", "tasks")],
        "workers": call("workers", True),
        "queues": call("queues", True),
        **{table: query(f"SELECT * FROM {table}").fetchall() for table in tables},
    }


def check_sound(database, now, folder):
    """A server must find the same after a salvage as after a plain restart."""
    copy = sqlite3.connect(":memory:", isolation_level=None)
    database.backup(copy)
    receipt, expected = Receipt.of(database), listings(world_from(copy, now))
    findings, world = salvaged(folder, {"": stored(database)}, receipt, now)
    assert findings == Findings(jobs=len(expected["jobs"]), last_job=receipt.last_job)
    for name, found in listings(world).items():
        assert found == expected[name], name


def act(user, chance):
    world, call = user.world, user.world.server.call
    jobs = [job["id"] for job in call("jobs", ["all"], (), 0)["rows"]]
    if len(jobs) < 2 or chance.random() < 0.1:
        shapes = [{"max_fails": 2}, {"retries": 1}, {"nodes": 2}, {"max_parallel": 1}]
        shapes += [{"key": f"key{len(user.jobs)}"}, {"after": tuple(jobs[-1:])}]
        options = {"seconds": 4, "code": lambda run: int(run.task % 5 == 3)}
        if chance.random() < 0.2:
            user.submit_calls(12, **options)
        else:
            user.submit(tasks=12, **options, **chance.choice(shapes))
        return
    job = chance.choice(jobs)
    actions = [
        *[lambda: call("cancel", [(str(job), chance.randrange(12))])] * 3,
        *[lambda: call("retry", str(job))] * 3,
        *[lambda: world.run_for(chance.choice((0.1, 3, 10)))] * 3,
        lambda: call("cancel", [(str(job), None)]),
        lambda: call("modify", str(job), None, chance.randrange(3), None),
        lambda: call("forget", [str(job)]),
    ]
    with contextlib.suppress(Refused):
        chance.choice(actions)()


@pytest.mark.parametrize("seed", range(4))
def test_nothing_changes_in_a_sound_store_whatever_its_history(seed, tmp_path):
    world, chance = world_with(QUEUES, seed), random.Random(seed)
    user = User(world)
    world.referee.amended.update(range(100))
    world.referee.forgettable.update(range(100))
    for _ in range(12):
        for _ in range(5):
            act(user, chance)
        check_sound(world.server.database, world.now, tmp_path / "pq")


def test_a_retried_task_beyond_the_cursor_fails_no_other(tmp_path):
    world = world_with(QUEUES)
    job = str(User(world).submit(tasks=100, seconds=20, max_parallel=1))
    world.referee.amended.add(int(job))
    world.server.call("cancel", [(job, 90)])
    world.server.call("retry", job)
    for state in ("waiting", "running", "finished"):
        world.run_until(lambda state=state: tasks_of(world)[1][90]["state"] == state)
        check_sound(world.server.database, world.now, tmp_path / "pq")


def damage(data, chance):
    at, size = chance.randrange(len(data)), chance.choice((512, PAGE, 5 * PAGE))
    start = at - at % 512
    return chance.choice(
        (
            data[:at] + bytes([data[at] ^ chance.randrange(1, 256)]) + data[at + 1 :],
            data[:start] + bytes(size) + data[start + size :],
            data[:start] + chance.randbytes(size) + data[start + size :],
            data[:at],
        )
    )


def check_damage(crashed, folder, seed):
    (files, receipt, before), chance = crashed, random.Random(seed)
    files = dict(files)
    for suffix in chance.choices(list(files), k=chance.choice((1, 1, 3))):
        files[suffix] = damage(files[suffix] or b"x", chance)
    findings, world = salvaged(folder, files, receipt)
    after = tasks_of(world)
    assert set(before) <= {*after, *findings.missing} and not {*after} & {*findings.missing}
    for job in after.keys() & before.keys():
        for task, row in after[job].items():
            was = before[job][task]["state"]
            assert row["state"] != "finished" or was == "finished", (job, task)
            if was not in ("waiting", "running") and row["state"] in ("waiting", "running"):
                assert findings.lacks_latest, (job, task)
            if row["reason"] == "salvage":
                assert job in findings.unknown_tasks
    assert LaterUser(world, 200).submit() == receipt.last_job + 1
    world.server.call("retry", "all")
    world.server.call("cancel", [("all", None)])
    assert not world.server.state.lookup.unended


def test_seeded_damage_loses_nothing_without_a_word(crashed, tmp_path):
    for seed in range(16):
        check_damage(crashed, tmp_path / str(seed), seed)


def without(sql, tmp_path):
    path = Path(shutil.copy(SAMPLES / "version-4.db", tmp_path))
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(sql)
    return salvaged(tmp_path / "pq", {"": path.read_bytes()})


def test_a_job_whose_parent_is_lost_is_canceled(tmp_path):
    findings, world = without("DELETE FROM jobs WHERE id = 6", tmp_path)
    assert (findings.missing, findings.canceled) == ([6], [7])
    assert tasks_of(world)[7][0]["reason"] == "dependency"


def test_a_started_task_without_a_record_fails_and_can_be_retried(tmp_path):
    findings, world = without("DELETE FROM tasks WHERE job = 6", tmp_path)
    assert findings.unknown_tasks == {6: 1}
    assert "lost when the store was damaged" in world.server.call("why", "6", None)["summary"]
    assert world.server.call("retry", "6") == 1


def test_a_retried_task_beyond_the_cursor_fails_alone_if_its_record_is_lost(tmp_path):
    world = world_with(QUEUES)
    User(world).submit(tasks=100)
    world.server.call("cancel", [("1", 90)])
    world.server.call("retry", "1")
    world.server.database.execute("DELETE FROM outcomes")
    findings, world = salvaged(tmp_path / "pq", {"": stored(world.server.database)})
    assert findings.unknown_tasks == {1: 1} and tasks_of(world)[1][90]["reason"] == "salvage"


def test_each_call_gets_a_result_if_salvage_completes_its_cancel(tmp_path):
    world = world_with(QUEUES)
    job = User(world).submit_calls(50)
    world.server.send_call("cancel", ([(str(job), None)],), lambda _: None)
    assert world.server.state.lookup.unended[job].canceling
    _, world = salvaged(tmp_path / "pq", {"": stored(world.server.database)})
    assert len(world.server.call("watch_calls", job, tuple(range(50)))) == 50


def test_an_executor_s_calls_keep_their_parents_identities_and_values(tmp_path):
    world = world_with(QUEUES)
    python = Interpreter("python", "3.11", (), "a1", "e1")
    job = User(world).submit(interpreter=python, entries=(Packed(b"f", identity=b"i").to_bytes(),))
    world.server.call("add_calls", [(job, 1, [Packed(b"g", (), ((job, 0),)).to_bytes()])])
    world.server.database.executescript("DELETE FROM call_identities; DELETE FROM job_leases")
    scripts = world.scripts
    _, world = salvaged(tmp_path / "pq", {"": stored(world.server.database)})
    world.scripts |= scripts
    world.server.value_folders |= {"a1", "b2"}
    world.run_for(1000)
    first, second = tasks_of(world)[job].values()
    assert second["state"] == "finished" and first["ended"] <= second["started"]
    assert world.server.call("find_calls", [b"i"], []) == ((job, 0, (), False),)
    assert world.server.value_folders == {"a1"}
    (view,) = world.server.call("jobs", [str(job)], (), 0)["rows"]
    assert (view["state"], view["reason"]) == ("canceled", "salvage")  # calls may be missing


@pytest.mark.parametrize("harm", ["DELETE FROM keys", "UPDATE keys SET job = job % 4 + 1"])
def test_a_key_is_restored_from_its_job(harm, tmp_path):
    world, first = world_with(QUEUES), Template(Request(cpus=2), "/data", b"A=1", retries=2)
    templates = [first, first._replace(script=Script("./job.sh", b"true", 1), umask=0o077)]
    templates += [first._replace(interpreter=Interpreter("python", "3.11", ()))]
    specs = [
        JobSpec(0, ("one",), "plain", key="é \udc80", check=False),
        JobSpec(1, ("./job.sh",), "array", ((1, 6, 2),), after=(-1,), key="array"),
        JobSpec(0, ("{entry}",), "entries", entries=("a", "b") * 400, after_any=(-2,), key="each"),
        JobSpec(2, (), "calls", entries=(b"f",), key="calls"),
    ]
    world.server.call("submit", "first", templates, specs)
    world.server.call("extend", 4, 1, (b"g",))
    world.server.database.execute(harm)
    _, world = salvaged(tmp_path / "pq", {"": stored(world.server.database)})
    assert world.server.call("submit", "again", templates, specs)["jobs"] == (1, 2, 3, 4)
    with pytest.raises(Refused, match="belongs to job 1"):
        world.server.call("submit", "other", templates, [specs[0]._replace(command=("two",))])


def test_a_job_never_goes_on_by_itself_in_another_environment(tmp_path):
    findings, world = without("DELETE FROM environments", tmp_path)
    assert not findings.missing and not world.server.state.lookup.unended
    assert 6 in findings.new_environment and tasks_of(world)[1][0]["state"] == "finished"
