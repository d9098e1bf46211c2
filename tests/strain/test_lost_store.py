"""Acknowledged jobs never vanish without a word, and no id is given twice."""

import pytest


def store_files(pq):
    return {path: path.read_bytes() for path in pq.dir.glob("store-*")}


def test_a_damaged_log_is_left_as_it_is_and_can_be_salvaged(pq):
    pq.start()
    for name in ("first", "second", "third"):
        pq.submit("--name", name, "true")
    assert "pq server stop" in pq("server", "salvage", code=2).stderr
    pq.kill_server()
    log = pq.dir / "store-1.db-wal"
    log.write_bytes(log.read_bytes().replace(b"second", b"Xecond", 1))
    before = store_files(pq)

    told = pq("submit", "true", code=2).stderr
    assert "jobs 2-3" in told and "pq server salvage" in told
    assert store_files(pq) == before

    found = pq.json("server", "salvage")
    assert (found["jobs"], found["missing"]) == (3, [])
    assert store_files(pq).items() > before.items()
    assert pq.submit("true") == 4
    assert [job["name"] for job in pq.json("jobs")] == ["first", "second", "third", "true"]


def test_salvage_names_the_jobs_that_it_cannot_find(pq):
    pq.start()
    pq.submit("true")
    log = pq.dir / "store-1.db-wal"
    earlier = log.read_bytes()
    pq.submit("true")
    pq.kill_server()
    log.write_bytes(earlier)
    assert "Missing: job 2." in pq("server", "salvage").stdout
    assert pq.submit("true") == 3


@pytest.mark.parametrize("pattern", ["store-*", "store-*-wal"])
def test_a_store_that_is_deleted_under_the_server_is_written_anew(pq, pattern):
    pq.start()
    pq.submit("true")
    for path in pq.dir.glob(pattern):
        path.unlink()
    pq.submit("true")
    pq.kill_server()
    assert "lost" not in pq("server", "start").stderr.lower()
    assert [job["id"] for job in pq.json("jobs")] == [1, 2]


def test_a_server_whose_store_is_gone_says_what_is_lost(pq):
    pq.start()
    pq.submit("true")
    pq.kill_server()
    for path in store_files(pq):
        path.unlink()
    told = "Lost with it: job 1."
    assert told in pq("server", "start").stderr
    assert told in pq.json("status")["warnings"][0]
    done = pq("submit", "true")
    assert done.stdout == "2\n" and told in done.stderr


@pytest.mark.parametrize("has_older_store", [False, True])
def test_a_log_whose_main_file_is_gone_is_left_for_salvage(pq, has_older_store):
    if has_older_store:
        pq.start()
        pq("server", "stop")
        pq("server", "salvage")
    pq.start()
    for _ in range(3):
        pq.submit("true")
    pq.kill_server()
    path = pq.dir / f"store-{1 + has_older_store}.db"
    path.unlink()
    before = store_files(pq)

    told = pq("server", "start", code=2).stderr
    assert f"{path} is damaged" in told and "pq server salvage" in told
    assert store_files(pq) == before

    found = pq.json("server", "salvage")
    assert (found["jobs"], found["missing"]) == (3, [])
    assert pq.submit("true") == 4


def test_a_log_that_holds_nothing_keeps_no_server_from_starting(pq):
    pq.start()
    pq.submit("true")
    pq("server", "stop")
    (pq.dir / "store-1.db").unlink()
    (pq.dir / "store-1.db-wal").write_bytes(bytes(10_000))
    assert "Lost with it: job 1." in pq("server", "start").stderr
