"""Listings, `status`, `events` and `report`."""

import json
import re
import subprocess
from datetime import datetime, timezone

import pytest

from pilot import Client
from pilot.cli.render.table import width_of
from tests.cli.helpers import HOSTILE, Terminal, gated, without_escapes

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def age(stamp):
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", stamp)
    then = datetime.fromisoformat(stamp.replace("Z", "+00:00"))
    return (datetime.now(timezone.utc) - then).total_seconds()


def test_json_has_the_promised_keys_and_times_in_utc(shared):
    shared("run", "--name", HOSTILE, "true")
    (job,) = shared.json("jobs", "last")
    assert (job["name"], job["state"]) == (HOSTILE, "finished")
    assert job["tasks"] == {"waiting": 0, "running": 0, "finished": 1, "failed": 0, "canceled": 0}
    (task,) = shared.json("tasks", "last", env={"TZ": "JST-9"})
    expected = {
        "job": job["id"],
        "task": 0,
        "state": "finished",
        "reason": None,
        "exit_code": 0,
        "attempt": 1,
    }
    assert (expected | {"alloc": None, "batch_id": None}).items() <= task.items()
    assert task["started"] <= task["ended"]
    assert max(abs(age(task["started"])), abs(age(task["ended"]))) < 600
    (worker,) = shared.json("worker", "list")
    expected = {
        "allocs": [],
        "batch_id": None,
        "cpus": 8,
        "gpus": 2,
        "mem": 64 << 30,
        "tags": ["fast"],
    }
    assert (expected | {"resources": {}, "host": task["nodes"][0]}).items() <= worker.items()
    assert {"host", "pid", "version"} <= shared.json("server", "status").keys()
    assert shared.json("jobs", job["id"], "--state", "failed,waiting") == []


def test_tasks_logs_and_why_take_a_range(shared):
    first, last = shared.submit("--array", "1-2", "echo", "{task}"), shared.submit("echo", "x")
    both = f"{first}-{last}"
    shared("wait", both)
    listed = [line.split()[0] for line in shared("tasks", both).stdout.splitlines()]
    assert listed == ["TASK", f"{first}.1", f"{first}.2", f"{last}.0"]
    assert shared("logs", both).stdout == "1\n2\nx\n"
    assert [each["text"] for each in shared.json("logs", both)] == ["1\n2\n", "x\n"]
    assert [each["job"] for each in shared.json("why", both)] == [first, last]


@pytest.mark.parametrize("verb", ["jobs", "status"])
def test_colour_only_on_a_terminal_and_names_stay_text(shared, verb):
    shared.submit("--name", HOSTILE, *gated("go"))
    piped = shared(verb).stdout
    assert "\x1b" not in piped
    assert HOSTILE.replace("\x1b", r"\x1b").replace("\n", r"\n") in piped
    assert COLOUR.search(Terminal(shared, verb).finish())
    assert "\x1b" not in Terminal(shared, verb, env={"NO_COLOR": "1"}).finish()


def test_status_fits_one_screen_with_10_000_jobs(pq):
    queues = {f"queue{n}": {"backend": "local", "cpus": 1} for n in range(30)}
    pq.start(json.dumps({"queues": queues}))
    with Client(dir=pq.dir) as client:
        job = {"command": ["true"], "name": "計算" * 40, "tags": ["absent"], "no_check": True}
        client.submit_many([job] * 10_000)
    lines = without_escapes(Terminal(pq, "status", columns=80, lines=24).finish()).splitlines()
    assert len(lines) < 24
    assert max(map(width_of, lines)) <= 80
    assert any("10,000 waiting" in line for line in lines)
    assert len(pq("jobs").stdout.splitlines()) == 10_001


def test_events(shared):
    old = shared.submit("true")
    shared("wait", old)
    events = list(map(json.loads, shared("events").stdout.splitlines()))
    assert len([event for event in events if event.get("job") == old]) >= 2
    assert abs(age(events[-1]["time"])) < 600
    follower = shared.spawn("events", "--follow", stdout=subprocess.PIPE)
    assert json.loads(follower.stdout.readline()) == events[0]
    new = shared.submit("true")
    assert any(json.loads(line).get("job") == new for line in follower.stdout)
    follower.terminate()
