"""With `$PQ_DIR` full, results are kept and there is a way out."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Pq, until


class OnSmallDisk(Pq):
    """`$PQ_DIR` lies on a disk of its own, in a mount namespace that all commands enter."""

    def __init__(self, root, holder):
        super().__init__(root)
        self.env["PQ_DIR"] = f"{root}/disk/pq"
        self.dir = Path(f"/proc/{holder}/root{root}/disk/pq")
        user = () if os.geteuid() == 0 else ("--user", "--preserve-credentials")
        self._prefix = ["nsenter", f"--target={holder}", *user, "--mount", f"--wd={self.cwd}"]

    def command(self, *argv, host="login"):
        return [*self._prefix, *super().command(*argv)]

    def fill(self):
        with contextlib.suppress(OSError), open(self.dir.parent / "fill", "ab", 0) as file:
            while True:
                file.write(bytes(4096))


@pytest.fixture
def pq(tmp_path):
    (tmp_path / "disk").mkdir()
    script = "mount -t tmpfs -o size=8m disk disk && echo && exec cat"
    command = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as holder:
        assert holder.stdout.readline()
        driver = OnSmallDisk(tmp_path, holder.pid)
        yield driver
        driver.close()


def submit_until_refused(pq):
    for _ in range(50):
        pad = {f"PAD{n}": os.urandom(50_000).hex() for n in range(3)}
        done = pq("submit", "--no-check", "--tag", "never", "true", env=pad, code=None)
        if done.returncode:
            return done
    raise AssertionError("the disk never filled")


def test_a_full_disk_keeps_results_and_lets_the_user_out(pq):
    pq.start()
    pq.worker("--cpus", "2")
    gated = "until [ -e go ]; do sleep .1; done"
    job = pq.submit("--array", "1-3", "sh", "-c", gated)
    pq.until_state(job, "running")
    pq.fill()
    refused = submit_until_refused(pq)
    assert refused.returncode == 3 and "pq forget" in refused.stderr
    pq.fill()

    (pq.cwd / "go").touch()
    until(lambda: pq.json("jobs", job)[0]["tasks"]["finished"] == 2)
    assert "is full" in pq.json("status")["warnings"][0] and "is full" in pq("why", job).stdout
    pq("cancel", "2-99")
    pq("forget", "2-99")
    assert [task["state"] for task in pq.json("tasks", job)] == ["finished", "finished", "waiting"]
    pq.fill()
    pq("server", "restart")
    pq.fill()
    pq.kill_server()
    pq("server", "start")

    (pq.dir.parent / "fill").unlink()
    pq("wait", job)
    assert {task["attempt"] for task in pq.json("tasks", job)} == {1}


def test_forget_alone_frees_a_disk_that_the_store_has_filled(pq):
    pq.start()
    code = (
        "import os, pilot\n"
        "client = pilot.Client()\n"
        "while True: client.submit(['true'], env={'PAD': os.urandom(50_000).hex()})"
    )
    assert "is full" in pq.run_program(sys.executable, "-c", code, code=1).stderr
    pq("cancel", "all")
    pq("forget", "all")
    until(lambda: pq("submit", "true", code=None).returncode == 0)
