"""The documented upgrade, from each earlier release, under running work on the real cluster."""

import subprocess

import pytest

from pilot.version import __version__
from tests.cli.helpers import gated
from tests.cluster import mpi
from tests.cluster.test_recovery import MEETING
from tests.releases import until_connected
from tests.support import until

QUEUES = """\
defaults: {backend: slurm, cpus: 2, walltime: 20m, idle_timeout: 15m, max_allocations: 1}
queues:
  one: {partition: cpu}
  two: {partition: cpu, nodes: 2}
  later: {partition: stuck}
  calls: {partition: gpu}
server: {poll_interval: 1s}
"""
# After the upgrade, the old workers run the new release's agent, srun and task prolog.
LAUNCHES = "mpirun ./meeting && mpiexec.mpich uname -n >hydra && srun uname -n >srun"
CALL = "lambda n: __import__('os').system('until [ -e go ]; do sleep 0.1; done') or n * n"


@pytest.mark.slow
def test_all_work_finishes_on_attempt_1(pq, lab, installed, release):
    mpi.build(pq)
    build = ["mpicc.openmpi", "-x", "c", "-", "-o", pq.cwd / "meeting"]
    subprocess.run(build, input=MEETING, text=True, check=True)
    pq.start(QUEUES)
    plain = pq.submit("--alloc", "one", *gated("go", "echo plain"))
    wide = pq.submit("--alloc", "two", "--nodes", 2, "--cpus", 1, "sh", "-c", LAUNCHES)
    pending = pq.submit("--alloc", "later", "echo", "pending")
    waiter = pq.spawn("wait", plain, wide, pending)
    driver = installed.driver()
    driver("from pilot import Client; client = Client(); pool = client.executor(alloc='calls')")
    driver(f"futures = [pool.submit({CALL}, n) for n in range(6)]")
    until((pq.cwd / "met").exists, what="the MPI task")
    until(lambda: pq.json("status")["tasks"]["running"] == 4, what="two tasks and two calls")
    until(lambda: len(lab.squeue(states="PD")) == 1, what="the pending allocation")
    batch_ids = lab.squeue()

    installed.upgrade()
    pq("server", "restart")

    assert pq.json("server", "status")["version"] == __version__
    workers = until_connected(pq, 4)
    assert {(each["version"], each["outdated"]) for each in workers} == {(release[0], True)}
    assert lab.squeue() == batch_ids and waiter.poll() is None
    lab("run", "scontrol", "update", "PartitionName=stuck", "State=UP")
    (pq.cwd / "go").touch()
    assert waiter.wait(120) == 0
    assert driver("[future.result(120) for future in futures]") == [0, 1, 4, 9, 16, 25]
    assert driver("pool.submit(abs, -7).result(120)") == 7
    assert pq("logs", f"{plain}-{pending}").stdout == "plain\n2 ranks\npending\n"
    for launcher in ("hydra", "srun"):
        assert sorted((pq.cwd / launcher).read_text().split()) == pq.task(wide)["nodes"]
    assert [pq.task(pending)["batch_id"]] in batch_ids

    # An old worker still takes commands. For function calls, it is replaced despite the cap.
    again = pq.submit("--alloc", "one", "true")
    pq("wait", again)
    assert pq.task(again)["batch_id"] == pq.task(plain)["batch_id"]
    assert driver("client.executor(alloc='one').submit(abs, -1).result(120)") == 1
    old, new = (each for each in pq.allocations() if each["id"].startswith("one."))
    assert "outdated" in old["reason"] and new["state"] == "running"
    tasks = pq.json("tasks", "all")
    assert len(tasks) == 12
    assert {(task["state"], task["attempt"]) for task in tasks} == {("finished", 1)}
