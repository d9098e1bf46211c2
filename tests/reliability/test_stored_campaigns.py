"""What a campaign has stored means the same after a salvage, and after a migration."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from pilot.model.errors import Refused
from pilot.protocol.wire import pack, unpack
from pilot.server.store import format as store_format
from tests.reliability.test_salvage import salvaged
from tests.server.helpers import retry, states
from tests.simulation.user import User, world_with


def test_a_salvage_keeps_every_way_to_wait(tmp_path):
    world = world_with()
    world.add_node(cpus=4, mem=64)
    user = User(world)
    finished, failed = user.submit(), user.submit(code=1, retries=1)
    user.submit(after=(finished,), code=1)
    user.submit(after=(finished,), hold=True)
    orphan = user.submit(after=(failed,))
    stage = user.submit(tasks=60, seconds=4)
    user.submit(tasks=60, seconds=200, after_each=(stage,))
    late = user.submit(tasks=5, begin=999.0)
    user.submit(tasks=5, after_each=(late,))
    world.run_for(10)
    world.server.call("forget", [str(finished), str(failed)])
    world.server.call("cancel", [(str(stage), None), (str(late), None)])
    retry(world, (late, 3), downstream=True, mem=(9,))
    world.run_for(2)
    with contextlib.closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
        world.server.database.backup(copy)

    _, after = salvaged(tmp_path / "pq", {"": (tmp_path / "copy.db").read_bytes()}, now=world.now)
    after.run_for(1)
    for job in range(3, 10):
        assert states(User(after), job) == states(user, job)
    for task in ("3", 0), (str(late), 3):
        assert after.server.call("show", *task) == world.server.call("show", *task)
    with pytest.raises(Refused, match="forgotten"):
        retry(after, orphan)


def test_a_migration_suspects_only_a_forgotten_parent_that_explains_a_cancel(tmp_path):
    path = shutil.copy(Path(__file__).parent / "samples" / "version-4.db", tmp_path)
    # Job 2 of the sample has failed, and the ids from 90 on have been forgotten.
    children = {101: ((90,), True), 102: ((2, 91), True), 103: ((92,), True), 104: ((92,), False)}
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        record = unpack(database.execute("SELECT body FROM jobs WHERE id = 2").fetchone()[0])
        progress = (1, 0, (), ("dependency", 1.0), 0, 0, 1, None, "dependency", None, 1.0)
        for job, (parents, is_canceled) in children.items():
            row = (
                job,
                "canceled" if is_canceled else None,
                pack((*record[:4], parents, *record[5:])),
            )
            database.execute("INSERT INTO jobs VALUES (?, 1, ?, ?, NULL)", row)
            if is_canceled:
                database.execute("INSERT INTO progress VALUES (?, ?)", (job, pack(progress)))
    with contextlib.closing(store_format.connect(str(path))) as database:
        assert database.execute("SELECT job FROM never_finished").fetchall() == [(90,)]
