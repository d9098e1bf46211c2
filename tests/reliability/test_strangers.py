"""Other users of the login node, and peers of other versions, get nothing and harm nobody."""

import json
import stat

import psutil
import pytest
import zmq

from pilot import ServerUnavailable
from pilot.protocol import wire
from pilot.protocol.access import find_server
from pilot.protocol.connection import dial
from pilot.protocol.folder import Folder
from tests.cli.helpers import gated


def test_no_key_or_a_wrong_key_gets_no_answer(pq):
    pq.start()
    access = find_server(Folder(pq.dir))
    public, secret = (key.decode() for key in zmq.curve_keypair())
    with pytest.raises(ServerUnavailable):  # though it knows the server's public key
        dial(access._replace(client_public=public, client_secret=secret), 1)
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(f"tcp://127.0.0.1:{access.port}")
        plain.send(wire.encode(wire.RPC, 1, "stop", (True,)), zmq.DONTWAIT)
        assert not plain.poll(1000)
    dial(access, 30).close()


def test_secrets_are_private_and_never_in_arguments(pq):
    pq.dir.mkdir(mode=0o755)
    pq.start("queues: {q: {backend: local, cpus: 1}}")
    pq.until_state(pq.submit(*gated("go"), env={"TOKEN": "s3cr3t-value"}), "running")
    keys = json.loads((pq.dir / "keys.json").read_text())
    secrets = [keys["client_secret"], keys["server_secret"], "s3cr3t-value"]
    holders = [
        path
        for path in pq.dir.rglob("*")
        if path.is_file() and any(secret.encode() in path.read_bytes() for secret in secrets)
    ]
    assert {path.name.partition("-")[0] for path in holders} == {
        "keys.json",
        "server.json",
        "store",
    }
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [pq.dir, *holders]} == {0}
    arguments = str([each.info["cmdline"] for each in psutil.process_iter(["cmdline"])])
    assert not any(secret in arguments for secret in secrets)


def test_garbage_and_other_versions_cost_only_their_sender(pq):
    pq.start()
    job = pq.submit("true")
    connection = dial(find_server(Folder(pq.dir)), 30)
    for garbage in (b"", b"\xc1", b"\x91" * 100_000, wire.pack([1, "link", 1])):
        connection.socket.send(garbage)
    connection.socket.send_multipart([b"two", b"parts"])
    connection.socket.send(wire.pack([99, "call", 1, "stop", [True]]))
    assert connection.receive(30)[0] == wire.INCOMPATIBLE
    connection.close()
    assert pq.task(job)["state"] == "waiting"
    assert "protocol version 99, this pq 1" in (pq.dir / "server.log").read_text()


def test_a_client_of_another_version_is_told_both(pq):
    pq.start()
    (pq.cwd / "sitecustomize.py").write_text(
        "import pilot.protocol.wire\npilot.protocol.wire.PROTOCOL_VERSION = 99"
    )
    for args in (["jobs"], ["worker", "start", "--cpus", 1]):
        told = pq(*args, env={"PYTHONPATH": str(pq.cwd)}, code=2).stderr
        assert "protocol version 1, this pq 99" in told
