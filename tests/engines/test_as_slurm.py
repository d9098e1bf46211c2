"""Tools that know only Slurm, unchanged under `pq as-slurm`: on a cluster, and without Slurm."""

import pytest

from tests.as_slurm.laptop import without_slurm
from tests.engines.helpers import run, write

SUBMITIT = """
import os, pathlib, time, submitit

class Training:
    def __call__(self, resumed=False):
        if not resumed:
            pathlib.Path("training").touch()
            time.sleep(300)
        return "resumed", submitit.JobEnvironment().job_id, os.environ["SLURM_RESTART_COUNT"]

    def checkpoint(self, *_):
        return submitit.helpers.DelayedSubmission(self, resumed=True)

def rank():
    return submitit.JobEnvironment().global_rank

executor = submitit.AutoExecutor("logs/%j")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=5, slurm_array_parallelism=2)
training = executor.submit(Training())
squares = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
failing = executor.submit(divmod, 1, 0)
executor.update_parameters(timeout_min=1, slurm_signal_delay_s=50)
timed = executor.submit(Training())
executor.update_parameters(timeout_min=5, nodes=2, tasks_per_node=1)
wide = executor.submit(rank)
assert [job.result() for job in squares] == [4, 9, 16]
assert "ZeroDivisionError" in str(failing.exception())
assert timed.result() == ("resumed", timed.job_id, "1")
training._interrupt()
assert training.result() == ("resumed", training.job_id, "1")
assert wide.results() == [0, 1]
assert squares[1].get_info()["State"] == "COMPLETED"
"""
DASK = """
import os, subprocess, time
from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    host = {"host": os.environ.get("PQ_HOST") or os.uname().nodename, "dashboard_address": None}
    with SLURMCluster(cores=1, memory="500MB", walltime="00:05:00", log_directory="logs",
                      scheduler_options=host) as cluster, Client(cluster) as client:
        cluster.scale(2)
        client.wait_for_workers(2)
        assert client.submit(sum, client.map(abs, range(-9, 0))).result() == 45
        seen = set(client.run(os.getenv, "SLURM_JOB_ID").values())
        assert seen == {job.job_id for job in cluster.workers.values()}
        assert all(os.path.exists(f"logs/dask-worker-{job}.err") for job in seen)
    while subprocess.check_output(["squeue", "-h"]):
        time.sleep(0.5)
"""
PSIJ = """
import pathlib
from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1

executor = JobExecutor.get_instance("slurm")
executor.config.initial_queue_polling_delay = executor.config.queue_polling_interval = 1

def submit(code, **more):
    job = Job(JobSpec(executable="/bin/sh", arguments=["-c", code], **more))
    executor.submit(job)
    return job

out = pathlib.Path("ranks").absolute()
wide = submit("echo $SLURM_PROCID $SLURM_JOB_ID", launcher="srun", stdout_path=out,
              resources=ResourceSpecV1(node_count=2, processes_per_node=1))
codes = [submit(f"exit {code}", inherit_environment=not code) for code in (0, 3)]
canceled = submit("sleep 300")
assert [job.wait().exit_code for job in (*codes, wide)] == [0, 3, 0]
assert sorted(out.read_text().splitlines()) == [f"{n} {wide.native_id}" for n in (0, 1)]
canceled.wait(target_states=[JobState.ACTIVE])
assert canceled.native_id in executor.list()
canceled.cancel()
assert canceled.wait().state == JobState.CANCELED
"""
SNAKEFILE = """
rule all:
    input: "a", "b"

rule first:
    output: "a"
    threads: 2
    resources: mem_mb=1000
    shell: "echo $SLURM_JOB_ID >a"

rule fails_in_its_first_job:
    output: "b"
    retries: 1
    shell: "echo $SLURM_JOB_ID | tee -a tries >b; test $(head -1 tries) != $SLURM_JOB_ID"
"""
SNAKEMAKE = """
import pathlib, subprocess
done = subprocess.run(
    "snakemake --executor slurm --jobs 3 --seconds-between-status-checks 1 --local-cores 1 "
    "--slurm-init-seconds-before-status-checks 1 --default-resources runtime=5".split(),
    stderr=subprocess.PIPE, text=True)
assert done.returncode == 0, done.stderr
ids = [pathlib.Path(name).read_text().strip() for name in "ab"]
assert len(set(ids)) == 2 and all(f"SLURM jobid {each}" in done.stderr for each in ids)
states = subprocess.check_output("sacct -XPn -o state".split(), text=True).split()
assert sorted(states) == ["COMPLETED", "COMPLETED", "FAILED"], states
"""
TOOLS = {"submitit": SUBMITIT, "dask-jobqueue": DASK, "psij": PSIJ, "snakemake": SNAKEMAKE}


def run_tool(pq, tool):
    write(pq, "Snakefile", SNAKEFILE)
    program = write(pq, "program.py", TOOLS[tool])
    run(pq, "pq", "as-slurm", "python", program)
    return pq.json("jobs")


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_on_a_cluster(cluster, tool):
    cluster.write_queues(
        "server: {poll_interval: 1s}\nqueues:\n"
        "  cpu: {backend: slurm, nodes: 2, cpus: 2, walltime: 20m, max_allocations: 1}"
    )
    assert len(run_tool(cluster, tool)) >= 2
    ((name,),) = cluster.lab.squeue("%j", "all")
    assert name.startswith("pq-")


@pytest.mark.parametrize("tool", TOOLS)
def test_without_slurm(pq, tmp_path, tool):
    pq.env["HOME"] = str(tmp_path)
    assert len(run_tool(without_slurm(pq, tmp_path / "bin"), tool)) >= 2
