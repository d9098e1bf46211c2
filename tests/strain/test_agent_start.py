"""An agent that cannot start ends the MPI launcher that ran it, and nothing else."""

import signal
import subprocess
import sys

from tests.support import REPOSITORY

AGENT = REPOSITORY / "pilot/worker/bin/pq-agent"
BROKEN = {"PQ_AGENT_PYTHON": "/gone"}
CAPTURED = {"capture_output": True, "text": True, "timeout": 60}


def as_launcher(script, env):
    return subprocess.run(["mpiexec", "-c", script], executable="/bin/bash", env=env, **CAPTURED)


def test_a_waiting_launcher_is_ended():
    done = as_launcher(f"{AGENT} far true; while sleep 0.1; do :; done", BROKEN)
    assert done.returncode == -signal.SIGKILL
    assert "/gone: No such file" in done.stderr


def test_a_script_is_spared_whatever_its_name(tmp_path):
    script = tmp_path / "mpirun"
    script.write_text(f"#!/bin/sh\n{AGENT} far true\necho $?\nsleep 1.5\n")
    script.chmod(0o755)
    done = subprocess.run([script], env=BROKEN, **CAPTURED)
    assert (done.returncode, done.stdout) == (0, "127\n")


def test_an_agent_that_starts_leaves_no_trace():
    script = f"{AGENT} $HOSTNAME.domain 'echo ${{PQ_AGENT_WATCHER-unset}}'; true"
    done = as_launcher(script, {"PQ_AGENT_PYTHON": sys.executable})
    assert (done.returncode, done.stdout, done.stderr) == (0, "unset\n", "")
