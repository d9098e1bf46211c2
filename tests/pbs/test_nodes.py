"""What tasks get on PBS's nodes, and what happens when PBS or a node interferes."""

import json
import os

import psutil
import pytest

from tests.cluster import mpi
from tests.cluster.test_as_slurm import check_own_srun
from tests.support import until

pytestmark = pytest.mark.lab(moms=("cn1", "gn1", "gn2"))

HELD = ("sh", "-c", 'until [ -e "$0" ]; do sleep 0.2; done')
FIRST_HANGS = ("sh", "-c", "touch up$PQ_JOB_ID; [ $PQ_ATTEMPT -gt 1 ] || sleep 300")

SITE_VARIABLES = """
for name, value in (("SCRATCHDIR", "/run/tmp"), ("PBS_NCPUS", "1"), ("KRB5CCNAME", "the-jobs")):
    event.job.Variable_List[name] = value
"""


def started(pq, *options):
    job = pq.submit(*options)
    until((pq.cwd / f"up{job}").exists, what=f"job {job}")
    return job


def gpus_of_two_jobs(pq):
    script = "echo $(uname -n) $CUDA_VISIBLE_DEVICES; until [ -e go ]; do sleep 0.2; done"
    jobs = [
        pq.submit("--alloc", name, "--gpus", 2, "--cpus", 1, "sh", "-c", script) for name in "ab"
    ]
    return sorted(mpi.lines_from(pq, job, f"pq-{job}.out", 1)[0] for job in jobs)


@pytest.mark.lab(moms=("gn1",))
def test_allocations_on_one_node_get_different_gpus_and_a_hook_s_word_counts(pq, lab):
    pq.queues(a="partition: gpu, gpus: 2", b="partition: gpu, gpus: 2")
    assert gpus_of_two_jobs(pq) == ["gn1 0,1", "gn1 2,3"]
    assert "may take the same" in pq("alloc", "logs", "a").stdout
    (pq.cwd / "go").touch()
    lab.until_empty()
    # As the stock cgroups hook writes it.
    lab.hook("gpus", "execjob_launch", r'event.env["CUDA_VISIBLE_DEVICES"] = "3\\,1"')
    shown = pq("run", "--gpus", 2, "--cpus", 1, "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert sorted(shown.strip().split(",")) == ["1", "3"]


@pytest.mark.slow
@pytest.mark.lab(moms=("gn1",))
def test_a_restarted_worker_gets_its_own_gpus_back_after_a_long_grace(pq):
    keys = "partition: gpu, gpus: 2, grace: 45s, idle_timeout: 1h, max_allocations: 1"
    pq.queues(a=keys, b=keys)
    pq("run", "--alloc", "a", "true")
    script = "trap '' TERM; echo $CUDA_VISIBLE_DEVICES >>got; [ $PQ_ATTEMPT -gt 1 ] || sleep 300"
    job = pq.submit("--alloc", "b", "--gpus", 2, "--cpus", 1, "sh", "-c", script)
    mpi.lines_from(pq, job, "got", 1)
    watchdog = psutil.Process(pq.json("worker", "list")[-1]["pid"]).parent()
    watchdog.kill()
    pq("wait", job, "--timeout", "90s")
    assert (pq.cwd / "got").read_text() == "2,3\n2,3\n"


@pytest.mark.lab(moms=("gn1", "gn2"), confined=True)
def test_the_stock_cgroups_hook_confines_workers_and_mpi_runs_under_it(pq, lab):
    stock = f"{os.environ['PBS_EXEC']}/lib/python/altair/pbs_hooks/pbs_cgroups.CF"
    with open(stock) as file:
        settings = json.load(file) | {"discover_gpus": False}
    (lab.dir / "cgroups.json").write_text(json.dumps(settings))
    lab.qmgr(
        f"import hook pbs_cgroups application/x-config default {lab.dir}/cgroups.json\n"
        "set hook pbs_cgroups enabled=true"
    )
    for host in lab.moms:
        hook = lab.path_on(host, "/run/pbs/mom_priv/hooks/pbs_cgroups.HK")
        until(lambda hook=hook: hook.exists() and "enabled=false" not in hook.read_text())
        lab.root("kill -HUP $(cat /run/pbs/mom_priv/mom.lock)", host)
        folder = lab.path_on(host, "/sys/fs/cgroup/cpuset/pbs_jobs.service/jobid")
        until(folder.exists, what="the hook's start")
    mpi.build(pq)
    pq.queues(small="partition: gpu")
    done = pq("run", "python3", "-c", "b'x' * (600 << 20)", code=137)
    assert "The worker has 256M in all" in done.stderr
    assert "Set the queue's `mem`" in pq("alloc", "logs", "small").stdout
    pq.write_queues("queues: {whole: {backend: pbs, partition: gpu, walltime: 10m}}")
    pq("alloc", "load")
    done = pq("alloc", "test", "whole", code=1)
    assert "confines the job to 1 of its" in done.stdout + done.stderr
    pq("server", "stop")
    lab.until_empty()

    pq.queues(q="partition: gpu, nodes: 2, mem: 1G, idle_timeout: 1h")
    for launcher in (mpi.OPEN_MPI, mpi.MPICH):
        job = pq.submit("--nodes", 2, *launcher)
        mpi.world(pq, job, 1, nodes=2)
        mpi.finish(pq, job)
    script = "cat /proc/self/cgroup; nproc"
    shown = pq("run", "sh", "-c", script).stdout
    assert "pbs_jobs.service/jobid/" in shown
    assert shown.endswith("\n1\n")
    assert [worker["mem"] for worker in pq.json("worker", "list")] == [1 << 30] * 2


def test_alloc_test_tries_two_nodes_with_gpus_and_mpi(pq, lab):
    pq.queues(q="partition: gpu, nodes: 2, cpus: 2, gpus: 2")
    shown = pq("alloc", "test", "q").stdout
    for check in ("walltime and sizes", "GPUs", "binding", "scratch", "MPI"):
        assert f"{check}: ok" in shown


def test_scripts_get_the_sites_variables_and_what_their_headers_mean(pq, lab):
    lab.hook("variables", "queuejob", SITE_VARIABLES)
    pq.env["KRB5CCNAME"] = "the-login-nodes"
    pq.queues(debug="partition: gpu, nodes: [1, 2], cpus: 2, gpus: 4")

    def run(header, line):
        (pq.cwd / "job.pbs").write_text(f"#!/bin/bash\n#PBS {header}\necho {line}\n")
        return pq("run", "job.pbs").stdout.split()

    shape = "$PQ_NUM_NODES $PQ_CPUS $CUDA_VISIBLE_DEVICES"
    assert run("-l select=2:system=polaris -l place=scatter", shape) == ["2", "2", "0,1,2,3"]
    assert run("-l ncpus=4,ngpus=8", shape) == ["2", "2", "0,1,2,3"]
    scratch, cpus, ticket = run("-l select=1:ncpus=1", "$SCRATCHDIR $PBS_NCPUS $KRB5CCNAME")
    assert (os.path.dirname(scratch), cpus, ticket) == ("/run/tmp", "1", "the-jobs")


def test_without_a_file_local_is_the_users_own_job(pq, lab):
    script = f"cd {pq.cwd}; pq run --nodes 2 printenv PQ_NODES >nodes; pq server stop; touch done"
    select = ("-q", "gpu", "-l", "select=2:ncpus=2", "-l", "place=scatter")
    pq.run_program("qsub", "-f", "-v", "PQ_DIR", *select, input=script)
    until((pq.cwd / "done").exists, what="the job's end")
    assert sorted((pq.cwd / "nodes").read_text().strip().split(",")) == ["gn1", "gn2"]


@pytest.mark.slow
def test_a_deleted_job_gets_one_signal_and_its_grace_on_each_node(pq, lab):
    lab.qmgr("set queue gpu kill_delay=120")
    (pq.cwd / "job.sh").write_text(
        "#!/bin/bash\n[ $PQ_ATTEMPT -gt 1 ] && exit\n"
        "trap 'sleep 12; echo $? >>saved; exit 1' TERM\necho >>up\n"
        "while :; do sleep 300 & wait; done\n"  # PBS signals a child before its parent
    )
    pq.queues(q="partition: gpu, nodes: 2, grace: 1m, max_allocations: 1")
    job = pq.submit("--array", "1-2", "job.sh")
    mpi.lines_from(pq, job, "up", 2)
    (batch_id,) = lab.jobs()
    until(lambda: lab.jobs()[batch_id]["substate"] == "42", what="PBS's view")
    lab.root(f"qdel {batch_id}")
    pq("wait", job)
    assert (pq.cwd / "saved").read_text() == "0\n0\n"


def test_a_script_that_outlives_its_killed_command_does_not_count_as_finished(pq, lab):
    (pq.cwd / "job.sh").write_text(
        "#!/bin/bash\n[ $PQ_ATTEMPT -gt 1 ] && exit\n"
        "trap : TERM\nsleep 1\necho >>up\nsleep 300\nexit 0\n"
    )
    pq.queues(q="max_allocations: 1")
    job = pq.submit("job.sh")
    mpi.lines_from(pq, job, "up", 1)
    (batch_id,) = lab.jobs()
    until(lambda: lab.jobs()[batch_id]["substate"] == "42", what="PBS's view")
    lab.root(f"qdel {batch_id}")
    pq("wait", job)
    assert pq.task(job)["attempt"] == 2


def test_a_dead_second_node_is_named_and_the_task_runs_again(pq, lab):
    lab.qmgr(
        "create queue any queue_type=e,enabled=true,started=true\nset server node_fail_requeue=3600"
    )
    pq.queues("worker_timeout: 6s", q="partition: any, nodes: 2, max_allocations: 1")
    job = started(pq, "--nodes", 2, *FIRST_HANGS)
    (batch_job,) = lab.jobs().values()
    second = batch_job["exec_host"].split("+")[1].partition("/")[0]
    lab("kill-node", second)
    pq("wait", job)
    assert second not in pq.task(job)["nodes"]
    reason = pq.allocations()[0]["reason"]
    assert f"PBS lost {second}" in reason
    assert "it was idle" not in reason


def test_a_job_outlives_its_suspension_and_a_restart_of_pbs(pq, lab):
    def allocation():
        (only,) = pq.allocations()
        return only

    pq.queues("worker_timeout: 6s", q="")
    job = pq.submit(*HELD, "go")
    pq.until_state(job, "running")
    until(lambda: [each["substate"] for each in lab.jobs().values()] == ["42"], what="PBS's view")
    lab.root(f"qsig -s suspend {allocation()['batch_id']}")
    until(lambda: allocation()["state"] == "suspended", what="the suspension")
    began = allocation()["started"]
    lab.root("qterm -t quick; until pbs_server &>/dev/null; do sleep 1; done", timeout=120)
    resume = f"qsig -s resume {allocation()['batch_id']}"
    lab.root(f"until {resume}; do sleep 1; done", timeout=120)
    until(lambda: allocation()["state"] == "running", what="the resumption")
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert (pq.task(job)["attempt"], allocation()["started"]) == (1, began)


def test_a_tool_that_speaks_slurm_runs_mpich_with_srun(pq):
    pq.queues(wide="partition: gpu, nodes: 2, cpus: 2")
    check_own_srun(pq)
