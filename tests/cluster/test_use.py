"""The use of ranks that Slurm starts, which are not the worker's children."""

from tests.cluster import mpi
from tests.support import until

MB = 1 << 20
RANK = f"""
import os, time
held = b"x" * 60 * {MB}
while time.process_time() < 1:
    pass
while not os.path.exists("go"):
    time.sleep(0.1)
"""


def test_srun_s_ranks_count_on_every_node_and_once(pq):
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 2")
    job = pq.submit("--nodes", 2, "--ranks-per-node", 2, "srun", "python", "-c", RANK)
    until(lambda: (pq.task(job)["cpu_time"] or 0) > 3.9, what="the CPU time of four ranks")
    assert 240 * MB < until(lambda: pq.task(job)["use"]["mem"]) < 360 * MB
    (pq.cwd / "go").touch()
    pq("wait", job)
    task = pq.task(job)
    assert 3.9 < task["cpu_time"] < 6 and 120 * MB < task["peak_mem"] < 200 * MB
