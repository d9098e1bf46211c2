"""A worker that is killed inside its allocation, or that cannot save its results."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import has_ended, until

QUEUE = "queues: {here: {backend: local, cpus: 1, walltime: 1h, setup: echo >>'%s'}}"
STAYS_ONCE = (
    '[ "$PQ_ATTEMPT" = 1 ] || exec env; echo $$ "$OMPI_MCA_plm_rsh_agent" >up; exec sleep 600'
)


@pytest.mark.parametrize("victims", ["worker", "watchdog", "worker watchdog"])
def test_a_killed_worker_is_started_again_and_leaves_nothing_behind(pq, victims):
    setups, up = pq.cwd / "setups", pq.cwd / "up"
    pq.start(QUEUE % setups)
    job = pq.submit("sh", "-c", STAYS_ONCE)
    task, agent = until(lambda: up.exists() and up.read_text().split())
    (first,) = pq.json("worker", "list")
    pids = {"worker": first["pid"], "watchdog": psutil.Process(first["pid"]).ppid()}
    for number in signal.SIGSTOP, signal.SIGKILL:
        for victim in victims.split():
            os.kill(pids[victim], number)
    pq("wait", job, "--timeout", "60s")
    assert has_ended(int(task))
    assert not Path(agent).parent.exists()
    assert "PQ_NODE_SCRIPT" not in pq("logs", job).stdout
    (second,) = pq.json("worker", "list")
    assert second["allocation"] == first["allocation"] == pq.allocations()[0]["id"]
    assert second["time_left"] < first["time_left"]
    assert setups.read_text() == "\n"


# Runs pq with a disk that is full for farewells while the file `full` exists.
ON_A_FULL_DISK = """
import errno, os, sys
from pilot.worker import main
from pilot.worker.node.options import WorkerOptions

def write(*arguments, real=main.write_private):
    if os.path.exists("full"):
        open("refused", "w").close()
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    real(*arguments)

main.write_private = write
sys.exit(main.run_worker(WorkerOptions(cpus=1, declared=True, idle_timeout=0.5)))
"""


@pytest.mark.parametrize("is_freed", [True, False])
def test_results_wait_for_room_until_an_ending_signal(pq, is_freed):
    pq.start("{queues: {}, server: {worker_timeout: 2s}}")
    job = pq.submit("sh", "-c", "touch up; until [ -e full ]; do sleep 0.1; done")
    worker = pq.spawn_program("python", "-c", ON_A_FULL_DISK)
    until((pq.cwd / "up").exists)
    pq.kill_server()
    (pq.cwd / "full").touch()
    until((pq.cwd / "refused").exists)
    if is_freed:
        (pq.cwd / "full").unlink()
    else:
        worker.terminate()
    assert worker.wait(60) == 0
    assert len(list(pq.dir.glob("farewells/*"))) == is_freed
    if is_freed:
        pq("server", "start")
        pq("wait", job, "--timeout", "60s")
        assert pq.task(job)["attempt"] == 1
