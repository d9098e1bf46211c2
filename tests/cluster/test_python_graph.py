"""A driver is killed half-way through a graph of CPU, GPU and MPI functions, and run again."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import until

QUEUES = """
server: {poll_interval: 1s}
defaults: {backend: slurm, cpus: 2, walltime: 30m, max_allocations: 1}
queues:
  cpu: {partition: cpu, nodes: 2}
  gpu: {partition: gpu, gpus: 2}
"""
DRIVER = """
import json, os, time
import numpy, pilot

def began(name):
    with open("began", "a") as file:
        print(name, file=file)

def sample(table, number):
    began(f"sample-{number}")
    return table * (number + 1)

def refine(array, number):
    began(f"refine-{number}")
    assert os.environ["CUDA_VISIBLE_DEVICES"] and os.uname().nodename.startswith("gn")
    while number >= 2 and not os.path.exists("go"):
        time.sleep(0.05)
    return array + 1

def solve(arrays, half):
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    began(f"solve-{half}-rank-{world.rank}")
    assert len(set(world.allgather(os.uname().nodename))) == 2
    return world.allreduce(int(sum(arrays)[world.rank :: world.size].sum()))

def add(*by_rank):
    began("add")
    return [sum(each) for each in zip(*by_rank)]

with pilot.Client() as pq, pq.executor(key="graph", alloc="cpu") as pool:
    table = pq.put(numpy.arange(200_000))
    on_gpu = pool.options(alloc="gpu", gpus=0.5, cpus=1)
    fabric = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
    on_ranks = pool.options(nodes=2, ranks_per_node=2, each_rank=True, env=fabric)
    refined = [on_gpu.submit(refine, pool.submit(sample, table, n), n) for n in range(4)]
    halves = [on_ranks.submit(solve, refined[n : n + 2], n) for n in (0, 2)]
    print(halves[0].task, halves[0].result()[0], flush=True)
    refined[3].result()
    print(json.dumps(pool.submit(add, *halves).result()))
"""


@pytest.mark.slow
def test_no_finished_call_is_repeated(pq):
    def start():
        command = [sys.executable, "driver.py"]
        return pq.spawn_program(*command, stdout=subprocess.PIPE)

    def began():
        return Counter((pq.cwd / "began").read_text().split())

    pq.start(QUEUES)
    (pq.cwd / "driver.py").write_text(DRIVER)
    first = start()
    half_way = first.stdout.readline()
    until(lambda: began()["refine-2"], what="a call that outlives the driver")
    first.kill()
    first.communicate()
    mpi_job = half_way.partition(".")[0]
    assert not began()["solve-2-rank-0"]
    assert pq.json("jobs", mpi_job)[0]["state"] != "finished"

    second = start()
    assert second.stdout.readline() == half_way
    (pq.cwd / "go").touch()
    answer = json.loads(second.communicate()[0])
    assert second.returncode == 0
    assert answer == [sum(range(200_000)) * (1 + 2 + 3 + 4) + 4 * 200_000] * 4
    assert set(began().values()) == {1} and len(began()) == 4 + 4 + 2 * 4 + 1
