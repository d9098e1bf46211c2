import os

import pytest

from pilot import Client
from tests.support import Pq


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch, tmp_path):
    """The client runs in this process, and hands its environment to servers and tasks."""
    for name in [name for name in os.environ if name.startswith(("PQ_", "SLURM_", "PBS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PQ_HOST", "127.0.0.1")
    monkeypatch.setenv("PQ_DIR", str(tmp_path / "pq"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One server with one worker, for the tests that disturb neither."""
    driver = Pq(tmp_path_factory.mktemp("shared"))
    try:
        driver.start()
        driver.worker("--cpus", 4, "--gpus", 2, "--mem", "4G")
        yield driver
    finally:
        driver.close()


@pytest.fixture
def client(shared):
    with Client(shared.dir) as client:
        yield client
    with Client(shared.dir) as cleaner:
        for job in cleaner.jobs(state=["waiting", "running"]):
            job.cancel()


class Gate:
    """Holds tasks until the test opens it."""

    def __init__(self, path):
        self.path = path
        self.command = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.02; done', path]

    def open(self):
        self.path.touch()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
