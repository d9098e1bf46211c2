"""What a worker says when no server answers."""

import signal
import socket
import subprocess

import pytest
import zmq

from pilot.protocol.access import Access
from pilot.worker.io.unreachable import explain
from tests.support import Pq


@pytest.fixture
def closed():
    """A socket that holds a port, and refuses connections until it listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def access_to(held, host):
    public, secret = (key.decode() for key in zmq.curve_keypair())
    return Access(public, public, secret, host, ("127.0.0.1",), held.getsockname()[1], 1)


def test_the_cause_and_the_advice_fit_the_case(closed):
    access = access_to(closed, "elsewhere")
    refused = f"No server answers at 127.0.0.1:{access.port} (refused)."
    assert explain(access, was_reached=True) == refused
    assert "SSH tunnel" in explain(access._replace(host=""))
    closed.listen()
    assert "(it connects, but this server does not reply)" in explain(access)


def test_a_worker_says_it_once_and_again_as_it_leaves(tmp_path, closed):
    pq, access = Pq(tmp_path), access_to(closed, "elsewhere")
    (tmp_path / "access").write_text(access.to_text())
    options = ("--access", tmp_path / "access", "--allocation", "pq-x")
    worker = pq.spawn("worker", "start", *options, stderr=subprocess.PIPE)
    try:
        waiting = next(line for line in worker.stderr if "No server" in line)
        worker.send_signal(signal.SIGTERM)
        (last,) = worker.stderr.readlines()
    finally:
        pq.end_children()
    for line in waiting, last:
        assert f"127.0.0.1:{access.port} (refused)" in line
        assert "elsewhere listens only on loopback" in line and "$PQ_HOST" in line
