"""The listing behind squeue and sacct, on the simulated server."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from pilot.cli.as_slurm import formats
from pilot.cli.as_slurm.jobs import listed
from pilot.model.errors import Refused
from pilot.model.job import Labels
from pilot.model.script import SERIALS, Script
from pilot.model.slurm_ids import FIRST_ID
from pilot.protocol import rpc, wire
from pilot.protocol.as_slurm import Choice
from pilot.server.api.views import as_slurm
from pilot.server.store import format as store_format
from tests.reliability.sample import world_from
from tests.server.helpers import queues, restart, retry
from tests.simulation.user import User, world_with

SBATCH = {"dialect": "slurm", "script": Script("", b"true", 1), "as_slurm": Labels()}
ALL = Choice(ended_since=0.0)


def jobs(world, choice, **options):
    server = rpc.api(lambda *call: wire.unpack(wire.pack(world.server.call(*call))))
    return listed(server, choice, **options)


def lines(world, choice):
    return [(job.id.partition("_")[2], job.state) for job in jobs(world, choice)]


@pytest.fixture
def world():
    return world_with(queues(cpu="max_allocations: 1"))


def test_a_huge_array_is_a_few_lines(world):
    job = User(world).submit(tasks=50_000_000, seconds=lambda run: 999 if run.task else 1, **SBATCH)
    world.run_for(120)
    world.server.call("cancel", [(str(job), 7)])
    running = [(str(task), "RUNNING") for task in range(1, 5)]
    assert lines(world, Choice()) == [*running, ("[5-6,8-49999999]", "PENDING")]
    assert set(lines(world, ALL)) - set(lines(world, Choice())) == {
        ("0", "COMPLETED"),
        ("7", "CANCELLED"),
    }
    world.server.call("cancel", [(str(job), 9)])
    found = jobs(world, ALL)
    assert len({each.raw_id for each in found}) == len(found)
    ids = found[0].ids
    (one,) = jobs(world, Choice(((ids.at(20), None),)))
    assert (one.id, one.raw_id) == (f"{ids.of_job}_20", ids.at(20))


def test_every_task_is_listed_once_in_its_state_however_small_the_pages(world, monkeypatch):
    monkeypatch.setattr(as_slurm, "_PAGE", 8)
    monkeypatch.setattr(as_slurm, "_AT_ONCE", 3)
    user = User(world)
    first = user.submit(tasks=20, seconds=20, code=lambda run: run.task % 3, **SBATCH)
    user.submit(tasks=20, after_each=(first,), **SBATCH)
    user.submit()  # no script, so it has no id
    for _ in range(5):
        user.submit(tasks=2, **SBATCH)
    for step in range(12):
        world.run_for(17)
        if step == 5:
            retry(world, first)
            restart(world)
        tasks = [task for job in user.jobs if job != 3 for task in user.tasks(job)]
        expected = [(task["job"], task["task"], task["state"]) for task in tasks]
        for choice in (ALL, Choice()):
            found = jobs(world, choice, each_task=True)
            wanted = [e for e in expected if choice is ALL or e[2] in ("waiting", "running")]
            assert [(j.script.job, *j.each_task(), j.tasks.state) for j in found] == wanted


def test_ids_are_found_where_they_wrap_around(world):
    world.server.state.lookup._writer.put_meta("next_serial", SERIALS - 3)
    user = User(world)
    for tasks in (None, 4, None):
        user.submit(tasks=tasks, hold=True, **SBATCH)

    def found(serial):
        choice = Choice(((FIRST_ID + serial % SERIALS, None),))
        return [(job.script.job, *job.each_task()) for job in jobs(world, choice)]

    assert [found(serial) for serial in range(-4, 4)] == [
        *([], [(1, 0)], [(2, 0)], [(2, 1)], [(2, 2)], [(2, 0, 1, 2, 3)], [(3, 0)], [])
    ]


def test_a_canceled_job_is_completing_while_its_processes_may_live(world):
    job = User(world).submit(seconds=999, **SBATCH)
    world.run_for(120)
    world.server.call("cancel", [(str(job), None)])
    assert lines(world, Choice()) == [("", "COMPLETING")]
    world.run_for(30)
    assert lines(world, Choice()) == lines(world, Choice(ended_since=world.now - 10)) == []
    assert lines(world, Choice(ended_since=world.now - 40)) == [("", "CANCELLED")]


def test_a_requeue_that_is_repeated_ends_only_the_attempt_that_was_meant(world):
    user = User(world)
    job = user.submit(seconds=999, **SBATCH)
    world.run_for(120)
    assert [world.server.call("requeue", [(job, 0, 1)]) for _ in range(2)] == [1, 1]
    world.run_for(30)
    assert world.server.call("requeue", [(job, 0, 1)]) == 0
    assert (user.task(job)["state"], user.task(job)["attempt"]) == ("running", 2)


@pytest.mark.parametrize("version", range(3, store_format.FORMAT_VERSION + 1))
def test_a_stored_script_keeps_the_id_that_it_has_seen(version, tmp_path):
    stem = Path(__file__).parents[1] / "reliability" / "samples" / f"version-{version}"
    path = shutil.copy(stem.with_suffix(".db"), tmp_path)
    time = json.loads(stem.with_suffix(".json").read_text())["time"]
    world = world_from(store_format.connect(str(path)), time)
    job = jobs(world, ALL)[0]
    (view,) = world.server.call("jobs", [str(job.ids.of_job)], (), 0)["rows"]
    assert (view["id"], view["command"]) == (job.script.job, ("./job.sh",))


def test_times_as_sacct_reads_them():
    today = datetime.now().replace(hour=0, minute=0, second=0, microsecond=0)
    known = {
        **{"today": today, "midnight": today, "yesterday": today - timedelta(1)},
        **{
            "14:30": today.replace(hour=14, minute=30),
            "2:30:00 PM": today.replace(hour=14, minute=30),
        },
        **dict.fromkeys(("2026-03-04", "03/04/26", "030426", "03.04.26"), datetime(2026, 3, 4)),
        **dict.fromkeys(("2026-03-04T05:06", "03/04/26-05:06:00"), datetime(2026, 3, 4, 5, 6)),
        **dict.fromkeys(("0304", "03/04"), today.replace(month=3, day=4)),
    }
    assert {text: datetime.fromtimestamp(formats.read_moment(text)) for text in known} == known
    assert round(formats.read_moment("now") - formats.read_moment("now-2hours")) == 7200
    for text in ("", "now-1years", "2026-13-01", "soon"):
        with pytest.raises(Refused):
            formats.read_moment(text)
