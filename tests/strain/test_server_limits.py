"""The server outlasts a lack of threads or descriptors, and files that hang."""

import contextlib
import os
import resource
import subprocess

import psutil
import pytest

from pilot.client import channel
from pilot.model.errors import Refused
from pilot.output.relay import ANYWHERE, WRITE, FileOperation
from pilot.protocol import wire
from pilot.protocol.access import NoServer, find_server
from pilot.protocol.connection import Crowded, dial
from pilot.protocol.folder import Folder
from pilot.queuefile import source
from tests.support import until


def test_a_server_that_can_start_no_thread_waits_and_says_so(pq):
    # `ulimit -u` does not bind root. A lack of room for stacks fails threads in the same way.
    pq.write_queues("queues: {here: {backend: local, cpus: 1}}")
    pq.run_program("prlimit", f"--stack={1 << 30}:", "pq", "server", "start")
    server = psutil.Process(pq.json("server", "status")["pid"])
    before = server.rlimit(resource.RLIMIT_AS)
    server.rlimit(resource.RLIMIT_AS, (server.memory_info().vms + (1 << 29), before[1]))
    job = pq.submit("true")
    until(lambda: "ulimit -u" in str(pq.json("status")["warnings"]))
    assert "ulimit -u" in pq("why", job).stdout
    server.rlimit(resource.RLIMIT_AS, before)
    pq("wait", job)
    assert len(pq.allocations()) == 1


def test_a_server_out_of_descriptors_says_so_and_serves_the_connected(pq):
    pq.write_queues("queues: {}")
    pq.run_program("prlimit", "--nofile=64", "pq", "server", "start")
    access = find_server(Folder(pq.dir))
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(channel.Channel(Folder(pq.dir)))
        first.connect()
        with pytest.raises(Crowded, match="64 open files"):
            for _ in range(64):
                stack.callback(dial(access, 60).close)
        until(lambda: "open files" in str(first.api.status()["warnings"]))
        assert "open files" in (pq.dir / "server.log").read_text()
    assert pq.submit("true") == 1


def test_output_that_hangs_holds_up_only_its_own_file(pq):
    pq.start()
    stuck, other = pq.cwd / "stuck", pq.cwd / "other"
    os.mkfifo(stuck)
    with (
        open(os.open(stuck, os.O_RDWR), "rb") as reader,
        contextlib.closing(dial(find_server(Folder(pq.dir)), 60)) as link,
    ):
        for number, (path, data) in enumerate(
            [(stuck, bytes(1 << 20)), (stuck, b"end"), (other, b"free")], 1
        ):
            write = FileOperation(WRITE, str(path), offset=ANYWHERE, data=data)
            link.send(wire.RPC, number, "relay_output", ([write],))
        assert link.receive(60) == (wire.REPLY, (3, (None,)))
        assert other.read_bytes() == b"free"
        assert reader.read((1 << 20) + 3) == bytes(1 << 20) + b"end"


def test_a_queue_file_that_hangs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(source._promptly, "__defaults__", (0.1,))
    os.mkfifo(path := tmp_path / "queues.yaml")
    with pytest.raises(Refused, match=f"{path} gave no answer"):
        source.load_config(Folder(tmp_path))
    path.write_text("")  # which ends the thread that still waits


def test_a_restart_is_waited_for_whatever_the_date_of_its_mark(pq):
    folder = Folder(pq.dir)
    folder.create()
    with channel.restarting(folder):
        os.utime(pq.dir / "restarting", (0, 0))
        waiting = pq.spawn("jobs", stdout=subprocess.DEVNULL)
        assert channel._is_restarting(folder, first_seen=float("inf"))
        pq.start()
    assert waiting.wait(60) == 0


def test_a_restart_that_was_killed_is_not_waited_for(pq):
    Folder(pq.dir).create()
    code = "import os; from pilot.client.channel import *; "
    code += "mark = restarting(Folder()); mark.__enter__(); os._exit(0)"
    pq.run_program("python", "-c", code)
    assert not channel._is_restarting(Folder(pq.dir), first_seen=float("inf"))
    with pytest.raises(NoServer):
        channel.Channel(Folder(pq.dir)).connect()


def test_a_command_that_can_start_no_thread_says_so(pq):
    pq.start()
    limits = (f"--stack={1 << 32}:", f"--as={1 << 31}")
    assert "ulimit -u" in pq.run_program("prlimit", *limits, "pq", "jobs", code=3).stderr
