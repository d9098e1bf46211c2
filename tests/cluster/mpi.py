"""Runs a real MPI program as a task, and reads what its ranks saw."""

import json
import re
import subprocess
from collections import Counter
from pathlib import Path

from tests.cluster.lab import SLURM
from tests.support import until

OPEN_MPI = ("mpirun.openmpi", "./openmpi")
MPICH = ("mpiexec.mpich", "./mpich")
SRUN_PMIX = ("srun", "--mpi=pmix", "./openmpi")
SRUN_PMI2 = ("srun", "--mpi=pmi2", "./mpich")
# Debian builds Slurm 26.05 without PMIx.
LAUNCHERS = (OPEN_MPI, MPICH, *([] if SLURM == "26.05" else [SRUN_PMIX]), SRUN_PMI2)
# Open MPI says this whenever its child, be that ssh or pq's agent, gets to run before it.
HARMLESS = re.compile(r".*plm:rsh: Warning: setpgid.*\n")


def start(pq, queue, server=""):
    """Builds the program, and starts a server with one queue that buys one allocation."""
    build(pq)
    pq.start(
        f"server: {{poll_interval: 1s, {server}}}\n"
        f"queues: {{only: {{backend: slurm, walltime: 30m, max_allocations: 1, {queue}}}}}"
    )


def build(pq):
    source = Path(__file__).parent / "mpi_probe.c"
    for kind in ("openmpi", "mpich"):
        subprocess.run([f"mpicc.{kind}", "-fopenmp", source, "-o", pq.cwd / kind], check=True)
    # Two cores stand for dozens, so waiting must not spin, and no fabric is worth probing for.
    pq.env |= {"OMP_WAIT_POLICY": "passive", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}


def lines_from(pq, job, name, count):
    """Waits until a running task has written so many lines to a file."""
    path, looks = pq.cwd / name, 0

    def written():
        nonlocal looks
        looks += 1
        if looks % 30 == 0:
            (view,) = pq.json("jobs", job)
            assert view["state"] in ("waiting", "running"), (view, pq("why", job).stdout)
        lines = path.read_text().splitlines() if path.exists() else []
        return len(lines) >= count and lines

    return until(written, timeout=120, what=f"{count} lines in {name}")


def world(pq, job, per_node, nodes=1):
    """The ranks of a running task, which must form one world on just the task's nodes."""
    size = per_node * nodes
    ranks = sorted(map(json.loads, lines_from(pq, job, f"{job}.ranks", size)), key=_number)
    assert [(r["rank"], r["size"], r["sum"]) for r in ranks] == [
        (number, size, sum(range(size))) for number in range(size)
    ]
    expected = Counter(pq.task(job)["nodes"] * per_node)
    assert Counter(rank["host"] for rank in ranks) == expected
    return ranks


def seen(ranks, key):
    """Each node's value, on which its ranks must agree."""
    found = {rank["host"]: rank[key] for rank in ranks}
    assert all(rank[key] == found[rank["host"]] for rank in ranks), ranks
    return found


def finish(pq, *jobs):
    """Lets the tasks end. All ranks' output must arrive, and no launcher may complain."""
    for job in jobs:
        (pq.cwd / f"{job}.go").touch()
    pq("wait", *jobs)
    for job in jobs:
        size = len((pq.cwd / f"{job}.ranks").read_text().splitlines())
        printed = (pq.cwd / f"pq-{job}.out").read_text().splitlines()
        assert sorted(printed) == sorted(f"rank {rank} is done" for rank in range(size))
        complaints = HARMLESS.sub("", (pq.cwd / f"pq-{job}.err").read_text())
        assert not complaints, complaints


def _number(rank):
    return rank["rank"]
