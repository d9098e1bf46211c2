"""The store holds an environment once and shrinks again, and bulk calls let others through."""

import os
import shutil
import sys
import textwrap

from pilot.server.store import format as store_format
from tests.support import REPOSITORY, until


def python(pq, program, **options):
    return pq.run_program(sys.executable, "-c", textwrap.dedent(program), **options).stdout


def store_bytes(pq):
    return sum(path.stat().st_size for path in pq.dir.glob("store-*"))


def test_jobs_with_a_folder_each_share_their_environment_and_leave_no_trace(pq):
    pq.start()
    empty, large = store_bytes(pq), {"LARGE": os.urandom(50_000).hex()}
    program = """
        import os, pilot
        for n in range(3000):  # whose environments would not fit in one message
            os.mkdir(str(n))
        command = ["sh", "-c", "echo $LARGE"]
        pilot.Client().submit_many([{"command": command, "cwd": str(n)} for n in range(3000)])
    """
    python(pq, program, env=large)
    assert store_bytes(pq) < empty + 3_000_000
    pq("server", "restart")
    pq("cancel", "1-2999")
    pq.worker()
    pq("wait", 3000)
    assert pq("logs", 3000).stdout.strip() == large["LARGE"]
    pq("forget", "all")
    assert store_bytes(pq) < empty + 200_000


def test_another_client_sees_a_bulk_call_half_done(pq):
    pq.start()
    program = """
        import threading, pilot
        from pilot.client.channel import Channel
        from pilot.protocol.folder import Folder

        pilot.Client().submit_many([["true", str(n)] for n in range(20_000)])
        bulk, other = Channel(Folder()), Channel(Folder())
        everything = ("cancel", [("all", None)])
        for call in (everything, ("retry", "all"), everything, ("forget", ["all"])):
            thread, seen = threading.Thread(target=bulk.call, args=call), set()
            thread.start()
            while thread.is_alive():
                seen.add(other.call("status")["jobs"]["canceled"])
            print(bool(seen - {0, 20_000}))
    """
    assert python(pq, program).split() == ["True"] * 4


def test_an_older_store_becomes_able_to_shrink(tmp_path):
    path = shutil.copy(REPOSITORY / "tests/reliability/samples/version-3.db", tmp_path)
    database = store_format.connect(str(path))
    assert database.execute("PRAGMA auto_vacuum").fetchone() == (2,)
    assert database.execute("SELECT count(*) FROM environments").fetchone() == (2,)
    undated = "SELECT id FROM jobs WHERE (state IS NULL) != (ended IS NULL)"
    assert not database.execute(undated).fetchall()
    database.close()


def test_keep_forgets_the_jobs_that_have_ended(pq):
    pq.start("server: {keep: 1s}")
    ended, waiting = pq.submit("true"), pq.submit("true")
    pq("cancel", ended)
    until(lambda: [job["id"] for job in pq.json("jobs", "all")] == [waiting])
