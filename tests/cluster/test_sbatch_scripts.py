"""The sbatch scripts in examples/shell give the same results under sbatch and under pq."""

import re
import shutil
import subprocess

import pytest

from tests.support import REPOSITORY, until

EXAMPLES = REPOSITORY / "examples" / "shell"
SCRIPTS = ("array.sbatch", "hybrid.sbatch", "gpu.sbatch")
QUEUES = """
server: {poll_interval: 1s}
defaults: {backend: slurm, cpus: 8, walltime: 30m}
queues:
  wide: {partition: cpu, constraint: mc, nodes: 2}
  small: {partition: cpu, constraint: mc, max_allocations: 1}
  cards: {partition: gpu, gpus: 4}
  never: {partition: stuck}
"""


def results(folder):
    """Each output file's lines. Ids, the choice among equal nodes and ranks' order may differ."""
    return {
        re.sub(r"-\d+", "-ID", path.name): sorted(
            re.sub(r"\b([cg]n)\d\b", r"\1", path.read_text()).splitlines()
        )
        for path in folder.glob("*.out")
    }


@pytest.mark.core
@pytest.mark.eight_cpus
def test_same_results(pq, lab, tmp_path):
    shutil.copytree(EXAMPLES, pq.cwd, dirs_exist_ok=True)
    subprocess.run(
        ["mpicc.openmpi", "-fopenmp", "hybrid.c", "-o", "hybrid"], cwd=pq.cwd, check=True
    )
    plain = shutil.copytree(pq.cwd, tmp_path / "sbatch")
    for script in SCRIPTS:
        lab.as_user("sbatch", script, cwd=plain)
    lab.until_empty()
    expected = results(plain)
    assert len(expected) == 4 + 1 + 1
    assert expected["hybrid-ID.out"] == [
        f"rank {rank} of 4 on cn: 2 ranks here, 2 threads" for rank in range(4)
    ]

    pq.start(QUEUES)
    jobs = [pq.submit(script) for script in SCRIPTS]
    pq("wait", *jobs)
    assert results(pq.cwd) == expected
    assert [job["alloc"] for job in pq.json("jobs")] == [["small"], ["wide"], ["cards"]]


def test_why_gives_slurms_reason_for_a_scripts_partition(pq):
    pq.start(QUEUES.replace("cpus: 8", "cpus: 2"))
    (pq.cwd / "job.sh").write_text("#!/bin/sh\n#SBATCH -p stuck\n")
    job = pq.submit("job.sh")
    until(lambda: "PartitionDown" in pq("why", job).stdout, what="Slurm's reason")
    assert "PartitionDown" in pq("status").stdout
    (pq.cwd / "job.sh").write_text("#!/bin/sh\n#SBATCH -p short\n")
    assert "line 2: no queue has short" in pq("submit", "job.sh", code=2).stderr


def test_a_dependency_names_pq_s_job_unless_slurm_has_one_with_that_id(lab, pq):
    pq.start("queues: {}")
    theirs = int(lab.as_user("sbatch", "--parsable", "--hold", "--wrap", "true", cwd=pq.cwd))
    (pq.cwd / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -a 1-2 -d aftercorr:{theirs}\n")
    assert "could name jobs of pq's or of sbatch's" in pq("submit", "job.sh", code=2).stderr
    lab.as_user("scancel", theirs)

    known = lab.as_user("squeue", "--me", "-h", "-t", "all", "-o", "%A").split()
    many = "from pilot import Client; Client().submit_many([['true']] * %d, array='1-2')"
    pq.run_program("python", "-c", many % (ours := max(map(int, known)) + 1))
    (pq.cwd / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -a 1-2 -d aftercorr:{ours}\n")
    (parent,) = pq.json("show", pq.submit("job.sh"))["parents"]
    assert (parent["kind"], parent["job"]) == ("after_each", ours)
