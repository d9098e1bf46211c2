"""A spent quota fails no task and loses no output, however the task and the file system tell it."""

from pathlib import Path

import pytest

from tests.benchmarks.slow_files import preloading
from tests.support import until

GATE = "touch ../up; until [ -e ../go ]; do sleep 0.1; done"


@pytest.fixture
def home(pq, tmp_path):
    """A folder with a quota for the worker, which also applies to tasks."""
    folder, source = pq.cwd / "home", Path(__file__).with_name("quota.c")
    folder.mkdir()
    pq.start()
    pq.env |= preloading(source, tmp_path) | {"QUOTA_FOLDER": str(folder)}
    pq.worker("--cpus", 1)
    return folder


def strained(pq, flag, *arguments):
    """The job's first attempt meets the quota, which lifts once pq has blamed it."""
    job = pq.submit("--cwd", flag.with_suffix(""), *arguments)
    until((pq.cwd / "up").exists)
    flag.touch()
    (pq.cwd / "go").touch()
    until(lambda: "quota" in pq("why", job).stdout or pq.json("jobs", job)[0]["ended"])
    flag.unlink()
    pq("wait", job)
    return job


@pytest.mark.parametrize("shape", [(), ("--array", "1-1")])
def test_a_task_that_does_not_say_why_it_failed_runs_again(pq, home, shape):
    body = f"echo a warning >&2; {GATE}; echo 42 >result 2>/dev/null"
    strained(pq, home.with_suffix(".spent"), *shape, "sh", "-c", body)
    assert (home / "result").read_text() == "42\n"


def test_output_that_is_dropped_after_a_slow_write_is_noticed(pq, home):
    body = f"{GATE}; echo precious"
    job = strained(pq, home.with_suffix(".late"), "--array", "1-1", "sh", "-c", body)
    assert pq("logs", job).stdout == "precious\n"
