"""A worker loads all that it needs when it starts, so an upgrade under it changes nothing."""

import os
import shutil
import sys

import pytest

from pilot import Client
from pilot.model.job import Interpreter
from pilot.worker.calls.runner_file import RunnerFile
from pilot.worker.io.launch_error import LaunchError
from tests.support import REPOSITORY, until

PYTHON = Interpreter(sys.executable, "3", ())


def test_workers_import_nothing_once_connected_and_outlive_their_installation(
    pq, tmp_path, monkeypatch
):
    installation, temporary = tmp_path / "installation", tmp_path / "tmp"
    temporary.mkdir()
    for package in ("pilot", "autoalloc"):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY / package, installation / package, ignore=skipped)
    pq.start()
    access = tmp_path / "access.json"
    access.write_text(pq("server", "access").stdout)
    env = {
        "PYTHONPATH": str(installation),
        "PYTHONPROFILEIMPORTTIME": "1",
        "TMPDIR": str(temporary),
    }
    logs = [tmp_path / "plain.log", tmp_path / "access.log"]
    for log, options in zip(logs, [(), ("--access", access)], strict=True):
        with log.open("w") as file:
            pq.worker("--cpus", 1, "--mem", "4G", *options, env=env, stderr=file)
    agents = [link.resolve() for link in temporary.glob("*/pq-agent")]
    assert agents == [installation / "pilot/worker/bin/pq-agent"] * 2
    for path in installation.rglob("*.py*"):
        if path.name != "agent.py":
            path.unlink()

    assert pq("run", "--tmpdir", "--mem", "1G", "echo", "plain").stdout == "plain\n"
    pq("run", "no-such-command", code=None)
    array = pq.submit("--array", "1-4", "echo", "{task}")
    pq("wait", array)
    assert pq("logs", array).stdout.split() == ["1", "2", "3", "4"]
    copies = pq("run", "--nodes", 2, "--each-node", "printenv", "PQ_NODE_RANK").stdout
    assert sorted(copies.split()) == ["0", "1"]
    launch = '"$HYDRA_LAUNCHER_EXEC" "${PQ_NODES#*,}" printenv PQ_NODE_RANK'
    assert pq("run", "--nodes", 2, "sh", "-c", launch).stdout == "1\n"

    access.write_text(access.read_text(), encoding="utf-8-sig")  # as some editors save it
    pq("server", "restart")
    access.write_text(pq("server", "access").stdout)
    until(lambda: all(log.read_text().count("Connected as") > 1 for log in logs), what="both")
    monkeypatch.chdir(pq.cwd)
    monkeypatch.setenv("PQ_HOST", "127.0.0.1")
    with Client(pq.dir) as client:
        for options in ({}, {"tmpdir": True}, {"nodes": 2}):
            with client.executor(**options) as executor:
                assert list(executor.map(abs, [-1, -2])) == [1, 2]

    pq.close()
    for log in logs:
        before, _, after = log.read_text().partition("Connected as")
        assert "import time:" in before
        assert "Leaving" in after
        assert [line for line in after.splitlines() if "import time:" in line] == []


@pytest.mark.parametrize("is_link", [False, True])
def test_the_runner_is_written_again_after_a_cleaner_took_it(tmp_path, is_link):
    scratch = folder = tmp_path / "scratch"
    folder.mkdir()
    if is_link:
        scratch = tmp_path / "link"
        scratch.symlink_to(folder)
    runner = RunnerFile(str(scratch))
    source = (REPOSITORY / "pilot/worker/calls/runner.py").read_text()
    for clean in (lambda: None, (folder / "runner.py").unlink, lambda: shutil.rmtree(folder)):
        clean()
        assert runner.command(PYTHON)[-1] == str(scratch / "runner.py")
        assert (folder / "runner.py").read_text() == source
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_no_runner_starts_from_a_folder_that_another_user_has_taken(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    runner = RunnerFile(str(scratch))
    runner.command(PYTHON)
    os.chown(scratch, 12345, -1)
    with pytest.raises(LaunchError, match="belongs to another user"):
        runner.command(PYTHON)
