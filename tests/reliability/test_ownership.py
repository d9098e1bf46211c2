"""One server per folder."""

import json
import os
import shutil
import signal
import subprocess

import psutil

from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from pilot.protocol import wire
from pilot.protocol.access import find_server
from pilot.protocol.connection import dial
from pilot.protocol.folder import Folder
from tests.cli.helpers import gated
from tests.support import has_ended, until


def test_twenty_first_submits_start_one_server(pq):
    pq.write_queues("queues: {}")
    submits = [pq.spawn("submit", "true", stdout=subprocess.PIPE) for _ in range(20)]
    assert sorted(int(each.communicate()[0]) for each in submits) == list(range(1, 21))
    assert (pq.dir / "server.log").read_text().count("listens on") == 1


def test_a_replaced_server_that_wakes_up_acknowledges_nothing(pq):
    pq.start()
    pq.worker("--cpus", 1)
    job = pq.submit(*gated("go"))
    pq.until_state(job, "running")
    old = psutil.Process(pq.json("server", "status")["pid"])
    connection = dial(find_server(Folder(pq.dir)), 30)
    old.send_signal(signal.SIGSTOP)
    try:
        late = [Template(Request(), "/")], [JobSpec(0, ("true",), "late")]
        connection.send(wire.RPC, 1, "submit", ("nonce", *late))
        pq("server", "start", "--takeover")
        second = pq.submit("--name", "second", "true")
    finally:
        old.send_signal(signal.SIGCONT)
    until(lambda: not old.is_running() or old.status() == psutil.STATUS_ZOMBIE)
    assert connection.receive(0.2) is None
    connection.close()

    (pq.cwd / "go").touch()
    pq("server", "restart")
    pq("wait", "all")
    assert [(each["id"], each["name"]) for each in pq.json("jobs")] == [
        (1, "sh"),
        (second, "second"),
    ]
    assert pq.task(job)["attempt"] == 1


def test_a_silent_server_on_another_host_is_replaced_only_by_takeover(pq):
    pq.start()
    job = pq.submit("true")
    os.kill(pq.json("server", "status")["pid"], signal.SIGKILL)
    for path in (pq.dir / "claims/1", pq.dir / "server.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "login2"}))
    refused = pq("submit", "true", code=3)
    assert "login2" in refused.stderr and "--takeover" in refused.stderr
    pq("server", "start", "--takeover")
    assert [each["id"] for each in pq.json("jobs")] == [job]


def test_a_server_whose_folder_is_deleted_ends_its_workers_and_spares_the_next_server(pq):
    pq.start("queues: {here: {backend: local, cpus: 1}}")
    pq.until_state(pq.submit(*gated("never")), "running")
    (worker,), server = pq.json("worker", "list"), pq.json("server", "status")
    shutil.rmtree(pq.dir)
    pq.start()
    job = pq.submit("true")
    for pid in (worker["pid"], server["pid"]):
        until(lambda pid=pid: has_ended(pid), what=f"the end of process {pid}")
    pq.kill_server()
    pq("server", "start")
    assert pq.task(job)["state"] == "waiting"


def test_deleting_only_the_claims_ends_no_task(pq):
    pq.start("queues: {here: {backend: local, cpus: 1}}")
    pq.until_state(job := pq.submit(*gated("go")), "running")
    server = pq.json("server", "status")["pid"]
    shutil.rmtree(pq.dir / "claims")
    until(lambda: has_ended(server), what="the server's end")
    pq("server", "start")
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1
