"""The `server`, `worker` and `alloc` commands."""

import json
import signal
import socket
import subprocess

import pytest

from tests.cli.helpers import gated
from tests.support import until


@pytest.mark.parametrize(
    "args",
    ["jobs --json", "status", "wait all", "alloc list", "server status", "server stop", "top"],
)
def test_without_a_server(pq, args):
    done = pq(*args.split(), code=3)
    assert done.stdout == ""
    assert "pq server start" in done.stderr
    assert not pq.dir.exists()


def test_a_bad_queue_file_costs_no_server_and_can_be_replaced(pq):
    pq.start()
    before = pq.json("server", "status")
    pq.write_queues("queues: {cpu: {bakend: local}}")
    assert "bakend" in pq("server", "restart", code=2).stderr
    assert pq.json("server", "status") == before

    for name in "first.yaml", "second.yaml":  # in place of a bad file, then of a missing one
        pq("server", "stop")
        (pq.cwd / name).write_text("queues: {}")
        pq("alloc", "load", name)
        (pq.cwd / name).unlink()
        assert "is gone" in pq("server", "restart", code=2).stderr


def test_start_restart_and_stop(pq):
    pq.start()
    assert "already" in pq("server", "start").stderr
    assert json.loads(pq("server", "access").stdout)["addresses"] == ["127.0.0.1"]
    worker = pq.worker("--cpus", 1)
    job = pq.submit(*gated("go"))
    pq.until_state(job, "running")
    first = pq.json("server", "status")

    pq("server", "restart", env={"PQ_HOST": ""})
    assert pq.json("server", "status")["pid"] != first["pid"]
    assert json.loads(pq("server", "access").stdout)["addresses"] == ["127.0.0.1"]
    assert (pq.task(job)["state"], pq.task(job)["attempt"]) == ("running", 1)

    assert "--force" in pq("server", "stop", code=2).stderr
    pq("server", "stop", "--force")
    pq("server", "status", code=3)
    worker.wait(60)
    pq("server", "start")
    assert pq.task(job)["state"] == "waiting"


def test_foreground(pq):
    pq.write_queues("queues: {}")
    server = pq.spawn("server", "start", "--foreground", stderr=subprocess.PIPE)
    assert any("The server is listening" in line for line in server.stderr)
    assert pq.json("server", "status")["pid"] == server.pid
    assert "already" in pq("server", "start", "--foreground").stderr
    pq("server", "stop")
    assert server.wait(60) == 0


def test_dir_option(pq):
    pq.start()
    pq("--dir", "../pq", "server", "status", env={"PQ_DIR": str(pq.cwd / "elsewhere")})


def test_worker_stop(pq):
    pq.start()
    worker = pq.worker("--cpus", 1)
    pq("worker", "stop", 99, code=2)
    pq("worker", "stop", 1)
    assert worker.wait(60) == 0
    until(lambda: pq.json("worker", "list") == [])
    assert "stopped" in pq("worker", "list", "--all").stdout


def test_load_starts_a_server_even_if_the_last_file_is_gone(pq):
    first = pq.cwd / "first.yaml"
    first.write_text("queues: {one: {backend: local, cpus: 1}}")
    pq("alloc", "load", "first.yaml")
    pq("server", "stop")
    first.unlink()
    pq("alloc", "load", "/dev/stdin", input="queues: {two: {backend: local, cpus: 1}}")
    pq("alloc", "load", "/dev/stdin", input="queues:\n\ttabbed: {}", code=2)
    pq("server", "restart")
    (queue,) = pq.json("alloc", "list")
    assert {
        "name": "two",
        "state": "active",
        "reason": None,
        "allocations": [],
    }.items() <= queue.items()


def test_allocations_are_listed_read_and_canceled(pq):
    pq.start("queues: {q: {backend: local, cpus: 1, setup: echo preparing}}")
    pq.until_state(pq.submit(*gated("go")), "running")
    assert pq("alloc", "list").stdout.splitlines()[2].split()[:2] == ["q.1", "running"]
    assert "preparing" in pq("alloc", "logs", "q").stdout
    pq("alloc", "pause", "q")
    assert "q.1" in pq("alloc", "cancel", "q.1").stderr
    pq.until_state(1, "waiting")
    assert "'q'" in pq("alloc", "resume", "qq", code=2).stderr


def test_alloc_test_passes_names_faults_and_always_releases(pq):
    pq.start("""
        queues:
          good: {backend: local, nodes: 2, cpus: 2}
          broken: {backend: local, cpus: 1, setup: "echo no such module >&2; exit 1"}
          slow: {backend: local, cpus: 1, setup: "sleep 600"}
    """)
    assert "2 nodes" in pq("alloc", "test", "good").stdout
    assert "no such module" in pq("alloc", "test", "broken", code=1).stderr
    pq("alloc", "test", "slow", "--timeout", "0.1s", code=124)
    interrupted = pq.spawn("alloc", "test", "slow", stderr=subprocess.PIPE)
    assert "slow.2" in interrupted.stderr.readline()
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(60) == 130
    until(lambda: all(allocation["ended"] for allocation in pq.allocations()))
    assert len(pq.allocations()) == 4
    assert pq.json("jobs") == []


def test_host_and_port(pq):
    with socket.socket() as probe:
        probe.bind(("127.0.0.2", 0))
        port = probe.getsockname()[1]
    pq.write_queues("queues: {}")
    pq("server", "start", "--host", "127.0.0.2", "--port", port)
    access = json.loads(pq("server", "access").stdout)
    assert (access["addresses"], access["port"]) == (["127.0.0.2"], port)


def test_two_workers_offering_one_gpu_are_warned_of(pq):
    pq.start()
    for _ in range(2):
        pq.worker("--cpus", 1, "--gpu-ids", 0)
    (warning,) = pq.json("status")["warnings"]
    assert "GPU" in warning
