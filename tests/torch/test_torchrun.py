"""Real torchrun, without flags, on the cluster. `make test-torch` runs these."""

import json
import shutil

import pytest

from tests.cluster.mpi import lines_from
from tests.support import REPOSITORY

QUEUES = """
server: {poll_interval: 1s}
queues:
  pair: {backend: slurm, partition: gpu, nodes: 2, cpus: %d, gpus: 4, walltime: 30m,
         max_allocations: 1}
"""
ALL_REDUCE = """
import json, os, socket, time
import torch, torch.distributed as dist

job = os.environ["PQ_JOB_ID"]
dist.init_process_group("gloo")
total = torch.tensor([100 * int(job) + dist.get_rank()])
dist.all_reduce(total)
seen = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "MASTER_PORT")}
with open(f"{job}.ranks", "a") as file:
    file.write(json.dumps(seen | {"host": socket.gethostname(), "total": total.item()}) + "\\n")
while not os.path.exists("go"):
    time.sleep(0.1)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.eight_cpus
def test_two_trainings_all_reduce_across_the_same_two_nodes_at_once(pq):
    pq.start(QUEUES % 8)
    (pq.cwd / "reduce.py").write_text(ALL_REDUCE)
    command = ("--nodes", 2, "--cpus", 2, "--gpus", 2, "--each-node", "torchrun", "reduce.py")
    jobs = [pq.submit(*command) for _ in range(2)]
    everyone = []
    for job in jobs:
        ranks = [json.loads(line) for line in lines_from(pq, job, f"{job}.ranks", 4)]
        assert [rank["total"] for rank in ranks] == [400 * job + 0 + 1 + 2 + 3] * 4
        assert sorted(rank["host"] for rank in ranks) == ["gn1", "gn1", "gn2", "gn2"]
        everyone += ranks
    assert len({rank["MASTER_PORT"] for rank in everyone}) == 2
    assert {(rank["host"], rank["CUDA_VISIBLE_DEVICES"]) for rank in everyone} == {
        (host, gpus) for host in ("gn1", "gn2") for gpus in ("0,1", "2,3")
    }
    (pq.cwd / "go").touch()
    pq("wait", *jobs)


def test_the_example_trains(pq):
    pq.start(QUEUES % 2)
    shutil.copy(REPOSITORY / "examples" / "mpi" / "train.py", pq.cwd)
    done = pq("run", "--nodes", 2, "--cpus", 2, "--each-node", "torchrun", "train.py")
    assert sorted(done.stdout.splitlines()) == [
        f"rank {rank} of 4 on gn{rank // 2 + 1}: y = 3.000x" for rank in range(4)
    ]
    done = pq("run", "--gpus", 2, "torchrun", "train.py")
    assert done.stdout.count("of 2") == done.stdout.count("y = 3.000x") == 2
