"""`pq as-slurm` beside a real Slurm, and on a pool of SSH machines."""

import pytest

from tests.as_slurm.laptop import batch, sbatch, shell
from tests.cluster import mpi
from tests.support import until


@pytest.mark.core
def test_slurm_s_own_jobs_are_left_alone_and_pq_buys_from_slurm(lab, pq):
    real = lab.as_user(
        "sbatch", "--parsable", "-J", "mine", "-w", "cn4", "--wrap", "sleep 600"
    ).strip()
    # Even a login file that sets up the stand-ins leaves the real sbatch to the server.
    (lab.home / ".bash_profile").write_text(pq("as-slurm", "--env").stdout)
    pq.write_queues(
        "defaults: {backend: slurm, partition: cpu, cpus: 2, walltime: 10m}\n"
        "queues: {near: {}, far: {submit_host: login}}\nserver: {poll_interval: 1s}"
    )
    for queue in ("near", "far"):
        code = "srun printenv SLURM_JOB_ID SLURM_JOB_PARTITION; /usr/bin/scancel $SLURM_JOB_ID"
        job, partition = batch(pq, code, "-p", queue).split()
        assert partition == queue == pq.task(job)["alloc"]
    job = sbatch(pq, "-H", "-J", "mine", "--wrap", "true")
    assert shell(pq, "squeue -h -p cpu -o %i").stdout == f"{job}\n"
    assert "leaves Slurm's jobs alone" in shell(pq, f"scancel {real}").stderr
    shell(pq, f"! scontrol hold {real}; ! scontrol requeue {real}; scancel -n mine; scancel --me")
    assert pq.task(job)["state"] == "canceled"
    states = dict(lab.squeue("%i %T", "all"))
    assert len(states) == 3 and set(states.values()) == {"RUNNING"}


def test_mpich_under_pq_s_own_srun_on_two_machines(pq):
    pq.start("queues: {pool: {backend: ssh, hosts: [gn1, gn2], nodes: 2, cpus: 2}}")
    check_own_srun(pq)


def check_own_srun(pq):
    mpi.build(pq)
    code = "srun hostname | sort | uniq -c >hosts; srun ./mpich"
    job = pq.json("jobs", sbatch(pq, "-N", 2, "-n", 4, "--wrap", code))[0]["id"]
    mpi.world(pq, job, per_node=2, nodes=2)
    assert (pq.cwd / "hosts").read_text().split() == ["2", "gn1", "2", "gn2"]
    (pq.cwd / f"{job}.go").touch()
    until(lambda: pq.task(job)["state"] == "finished")
