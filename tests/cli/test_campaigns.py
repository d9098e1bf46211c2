"""Working on a campaign as a whole, from the command line and from Python."""

import sys

import pytest

from pilot import Client, Refused
from tests.cli.helpers import gated


def test_every_command_takes_a_campaign_or_a_name(shared):
    held = [
        shared.submit("--hold", "--name", name, "echo", name, env={"PQ_CAMPAIGN": "Scan.7"})
        for name in ("sim-1", "sim-2", "plot")
    ]
    other = shared.submit("--hold", "--name", "sim-3", "--campaign", "other", "true")
    first, _, last = held
    assert [job["id"] for job in shared.json("jobs", "@Scan.7")] == held
    assert [job["id"] for job in shared.json("jobs", "name:sim-[13]")] == [first, other]
    assert "Scan.7" in shared("jobs", first).stdout and "on hold" in shared("jobs", first).stdout
    for command in ("why", "show", "tasks", "logs"):
        assert [row["job"] for row in shared.json(command, "name:plot")] == [last]
    named = f"jobs {first}-{last}"
    assert named in shared("modify", "@Scan.7", "--priority", 3).stderr
    assert named in shared("cancel", "@Scan.7").stderr
    shared("wait", "@Scan.7", code=1)
    retried = shared("retry", "@Scan.7").stderr
    assert named in retried and f"`pq release {first}-{last}`" in retried
    shared("release", f"{first}-{last}")
    shared("wait", "@Scan.7")
    assert shared("logs", "@Scan.7").stdout.split() == ["sim-1", "sim-2", "plot"]
    assert f"job {other}" in shared("release", "@other").stderr
    assert named in shared("forget", "@Scan.7").stderr
    assert shared("wait", other)


@pytest.mark.parametrize("command", ["jobs", "wait", "why", "cancel", "retry", "hold", "forget"])
def test_a_pattern_that_matches_nothing_is_refused(shared, command):
    done = shared(command, "@nobody's", code=2)
    assert "No job matches" in done.stderr and not done.stdout


def test_show_and_listings_tell_each_task_s_entry_and_attempts(shared):
    (shared.cwd / "sizes").write_text("1\n150\n")
    eat = (
        "import sys, time; data = b'x' * (int(sys.argv[1]) << 20)\n"
        "time.sleep(60 if sys.argv[1:] == ['150', '1'] else 0)"
    )
    script = 'exec "$0" -c "$1" $PQ_ENTRY $PQ_ATTEMPT'
    job = shared.submit(
        "--each-line", "sizes", "--mem", "80M,1G", "sh", "-c", script, sys.executable, eat
    )
    shared("wait", job)
    assert [(row["entry"], row["attempt"]) for row in shared.json("tasks", job)] == [
        ("1", 1),
        ("150", 2),
    ]
    assert shared("tasks", job).stdout.splitlines()[2].endswith(" 150")
    first, second = shared.json("show", f"{job}.1")["attempts"]
    assert (first["reason"], first["request"]["mem"]) == ("memory", 80 << 20)
    assert first["peak_mem"] > 80 << 20 and first["ended"].endswith("Z")
    assert (second["state"], second["request"]["mem"]) == ("finished", 1 << 30)
    shown = shared("show", f"{job}.1").stdout
    assert all(text in shown for text in ("150", str(shared.cwd), "--mem 80M", "--mem 1G"))


def test_modify_gives_a_running_task_another_time(shared):
    job = shared.submit("--time", "1h", *gated("never"))
    shared.until_state(job, "running")
    assert "Changed 1 task." in shared("modify", job, "--time", "0.1s").stderr
    shared("wait", job, code=1)
    assert shared.task(job)["reason"] == "timeout"
    (shared.cwd / "never").touch()
    shared("retry", f"{job}.0", "--time", "1m")
    shared("wait", job)


def test_python_repairs_a_pipeline(shared):
    here = {"cwd": shared.cwd, "campaign": "from-python"}
    with Client(shared.dir) as pq:
        first = pq.submit(["sh", "-c", "[ $PQ_TASK_ID = 0 -o -e fixed ]"], array="0-1", **here)
        second = pq.submit(["true"], array="0-1", after_each=first, hold=True, **here)
        assert second.modify(mem="1G", priority=1) >= 1
        second.release()
        assert (first.wait(), second.wait()) == ("failed", "canceled")
        (shared.cwd / "fixed").touch()
        with pytest.raises(Refused, match="priority"):
            first.retry(priority=1)
        assert first.retry(1, downstream=True, time="1m") == 2
        assert [job.wait() for job in pq.jobs("@from-python")] == ["finished"] * 2
