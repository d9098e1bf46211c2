"""The `notify` line as a real process."""

import json
import threading

import pytest

from pilot.client.channel import Channel
from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from pilot.protocol.folder import Folder
from pilot.server.api.notifier import LineEnd, Notify
from pilot.server.io.notify_line import run_line
from tests.cli.helpers import HOSTILE
from tests.support import has_ended, until


def run(line, folder, text="", limit=60):
    event = {"time": 0, "event": "work_stuck", "reason": text}
    return run_line(Notify("key", line, event), str(folder), threading.Event(), limit)


@pytest.mark.parametrize(
    ("line", "failure"),
    [
        ("true", None),
        ("head -c 5000000 /dev/zero; test $(wc -c) -gt 200000", None),
        ("printf 'no\\033[1m\\nroute\\n' >&2; exit 7", "exited with 7: no [1m route"),
        ("kill -KILL $$", "died of SIGKILL"),
    ],
)
def test_a_line_need_not_read_or_keep_quiet(tmp_path, line, failure):
    assert run(line, tmp_path, "x" * 200_000) == LineEnd(failure)


@pytest.mark.parametrize("line", ["sleep 600", "trap '' TERM; yes", "exec >&- 2>&- <&-; sleep 600"])
def test_a_line_that_does_not_end_is_killed(tmp_path, line):
    failure = run(line, tmp_path, "x" * 200_000, limit=0.2).failure
    assert failure.startswith("was killed after 0.2s") and len(failure) < 400


def test_children_may_finish_their_work_but_not_stay(tmp_path):
    assert run("(sleep 0.2; touch sent) >/dev/null 2>&1 &", tmp_path) == LineEnd()
    assert (tmp_path / "sent").exists()
    assert "killed" in run("sleep 600 & echo $! > pid", tmp_path, limit=2).failure
    until(lambda: has_ended(int((tmp_path / "pid").read_text())))


def start(pq, line):
    pq.start(json.dumps({"server": {"notify": line}}))


def end_a_job(pq, name="job"):
    with Channel(Folder(pq.dir)) as channel:
        spec = JobSpec(0, ("true",), name, notify=True)
        (job,) = channel.api.submit(name, [Template(Request(), "/")], [spec])["jobs"]
        channel.api.cancel([(str(job), None)])


def events(pq, name):
    return [line for line in pq("events").stdout.splitlines(True) if f'"event": "{name}"' in line]


def test_the_line_gets_the_event_as_data_and_its_failure_is_reported(pq):
    start(pq, "cat >> seen; pq server stop")
    end_a_job(pq, HOSTILE)
    (failed,) = until(lambda: events(pq, "notify_failed"))
    assert [(pq.dir / "seen").read_text()] == events(pq, "job_ended")
    assert not (pq.dir / "pwned").exists()
    for report in (failed, pq("status").stdout, (pq.dir / "server.log").read_text()):
        assert "exited with 2: error: The notify line cannot stop its own server" in report


def test_a_line_that_a_restart_cuts_short_runs_again_and_no_other_does(pq):
    start(pq, "if mkdir first; then echo $$ > pid; sleep 600; fi; sleep 0.5; cat >> seen")
    end_a_job(pq, "one")
    pid = int(until(lambda: (pq.dir / "pid").exists() and (pq.dir / "pid").read_text()))
    pq("server", "restart")
    assert has_ended(pid)
    end_a_job(pq, "two")
    pq("server", "stop")
    seen = map(json.loads, (pq.dir / "seen").read_text().splitlines())
    assert sorted(event["name"] for event in seen) == ["one", "two"]
