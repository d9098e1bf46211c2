"""A launcher whose agent cannot start fails with the cause, and does not wait for ever."""

import pytest

from tests.cluster import mpi

FAULTS = {
    "PQ_AGENT_PYTHON=/gone": "/gone: No such file",
    "PQ_AGENT_PYTHON=./crash": "no libpython",
    "PQ_AGENT=wrong": "does not answer at $PQ_AGENT",
}


@pytest.mark.slow
def test_the_launcher_ends_and_its_script_goes_on(pq):
    crash = pq.cwd / "crash"
    crash.write_text("#!/bin/sh\necho no libpython >&2\nkill -KILL $$\n")
    crash.chmod(0o755)
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 1")
    for launcher in "mpiexec.mpich", "mpirun.openmpi":
        for fault, cause in FAULTS.items():
            done = pq("run", "--nodes", 2, "env", fault, launcher, "hostname", code=None)
            assert done.returncode and cause in done.stderr, (launcher, done.stderr)
        script = f"PQ_AGENT_PYTHON=/gone {launcher} true || {launcher} sh -c 'sleep 2; hostname'"
        assert len(set(pq("run", "--nodes", 2, "sh", "-c", script).stdout.split())) == 2
