"""Plain tasks under what real sites run: prologs, control groups and bound tasks."""

import json

import pytest

from tests.cluster import mpi
from tests.cluster.lab import ACCOUNTING, SLURM
from tests.cluster.mpi import MPICH, OPEN_MPI, SRUN_PMI2, finish, world


def start(pq, queue):
    pq.start(
        "server: {poll_interval: 1s}\n"
        f"queues: {{gpu: {{backend: slurm, walltime: 30m, max_allocations: 1, {queue}}}}}"
    )


def hog(megabytes, seconds=600):
    code = f"held = [b'x' * (10 << 20) for _ in range({megabytes // 10})]; print(flush=True)"
    return "python3", "-c", f"import time; {code}; time.sleep({seconds})"


def scored(score):
    """Shell code that waits for the score for memory kills, which comes just after the start."""
    return f"until grep -qx {score} /proc/$$/oom_score_adj; do sleep 0.1; done"


@pytest.mark.core
@pytest.mark.lab(**ACCOUNTING)
def test_each_rank_of_a_gpu_job_has_a_core_of_its_own(pq):
    mpi.build(pq)
    start(pq, "partition: gpu, nodes: 2, cpus: 2, gpus: 2")
    for launcher in (OPEN_MPI, MPICH, SRUN_PMI2):
        job = pq.submit("--alloc", "gpu", "--nodes", 2, *launcher, env={"OMP_PROC_BIND": "spread"})
        found = [(r["host"], r["cpus"], r["gpus"]) for r in world(pq, job, 2, nodes=2)]
        assert found == [(host, [n], "0,1") for host in ("gn1", "gn2") for n in (0, 1)], launcher
        finish(pq, job)


@pytest.mark.core
@pytest.mark.lab(hook="echo 'echo export JOB_TMP=$scratch/more' >>task-prolog", **ACCOUNTING)
def test_an_attempt_s_scratch_is_its_own_on_every_node_and_is_removed(pq, lab):
    start(pq, "nodes: 2, cpus: 2, scratch: JOB_TMP, setup: export LOCAL_SCRATCH=/from/setup")
    show = "echo $(hostname) $SITE_NODE_KEY $SLURM_TMPDIR $JOB_TMP $LOCAL_SCRATCH $TMPDIR"
    script = f"""for launcher in srun mpirun.openmpi mpiexec.mpich; do
        $launcher sh -c 'touch $SLURM_TMPDIR/made $JOB_TMP/made && {show}'; done"""
    options = ("--nodes", 2, "--cpus", 1, "--env", "TMPDIR=/run/tmp")
    folders = set()
    for _ in range(2):
        done = pq("run", *options, "sh", "-c", script, env={"SLURM_TMPDIR": "/of/the/submitter"})
        rows = sorted(line.split() for line in done.stdout.splitlines())
        own, more = rows[0][2:4]
        assert rows == [
            [host, f"key-of-{host}", own, more, "/from/setup", "/run/tmp"]
            for host in ("cn1", "cn2")
            for _ in range(3)
        ]
        assert own.startswith("/run/tmp/job.1/") and more.startswith("/run/tmp/job.1/more/")
        for host in ("cn1", "cn2"):
            assert not lab.path_on(host, own).exists()
            assert lab.path_on(host, "/run/tmp/job.1/more").is_dir()
        folders.add(own)
    assert len(folders) == 2


@pytest.mark.lab(hook="echo 'echo export SCRATCHDIR=/proc/none' >>task-prolog")
def test_a_task_does_not_start_without_its_scratch(pq):
    start(pq, "cpus: 1")
    assert "scratch folder /proc/none/" in pq("run", "touch", "ran", code=1).stderr
    assert (pq.task("last")["reason"], (pq.cwd / "ran").exists()) == ("launch", False)


def test_a_task_s_own_submits_and_warm_processes_get_scratch_of_their_own(pq):
    start(pq, "cpus: 2")
    inner = "pq run printenv SLURM_TMPDIR LOCAL_SCRATCH"
    outer, *inners = pq("run", "sh", "-c", f"echo $SLURM_TMPDIR; {inner}").stdout.split()
    assert inners[0] == inners[1] != outer
    code = """
import json, os, pilot
def look(): return os.getpid(), os.environ["TMPDIR"], os.path.isdir(os.environ["TMPDIR"])
with pilot.Client() as pq, pq.executor() as pool:
    print(json.dumps([pool.submit(look).result() for _ in range(2)]))"""
    first, second = json.loads(pq.run_program("python", "-c", code).stdout)
    assert first == second and first[1].startswith("/run/tmp/job.1/pq-") and first[2]


def test_a_warm_process_s_ranks_follow_it_to_other_cores(pq):
    start(pq, "cpus: 2")
    code = """
import os, subprocess, time, pilot
def where():
    ranks = subprocess.check_output("srun grep Cpus_allowed_list /proc/self/status".split())
    return os.getpid(), int(ranks.split()[1]), *os.sched_getaffinity(0)
with pilot.Client() as pq, pq.executor() as pool:
    print(*pool.submit(where).result())
    other = pq.submit(["sh", "-c", "touch up; sleep 600"])
    while not os.path.exists("up"): time.sleep(0.1)
    print(*pool.submit(where).result())"""
    first, second = map(str.split, pq.run_program("python", "-c", code).stdout.splitlines())
    assert (first[1:], second) == (["0", "0"], [first[0], "1", "1"])


@pytest.mark.core
def test_any_task_cancels_or_requeues_itself_alone(pq):
    start(pq, "cpus: 2")
    bystander = pq.submit("sleep", 600)
    script = (
        "[ $PQ_ATTEMPT = 1 ] && scontrol requeue $SLURM_JOB_ID || scancel $SLURM_JOB_ID; sleep 60"
    )
    pq("run", "sh", "-c", script, code=1)
    assert [pq.task("last")[key] for key in ("state", "attempt")] == ["canceled", 2]
    for command in ("scontrol update job=$SLURM_JOB_ID TimeLimit=1", "scancel $SLURM_JOB_ID.0"):
        assert pq("run", "sh", "-c", command, code=1).stderr.startswith("pq: ")
    other = "id=$(sbatch --parsable -p stuck --wrap true); scancel $id; squeue -ht all -j $id -o %T"
    assert pq("run", "sh", "-c", other).stdout == "CANCELLED\n"
    assert [pq.task(bystander)[key] for key in ("state", "attempt")] == ["running", 1]


def test_a_plain_task_s_login_shell_keeps_the_wrappers(pq):
    start(pq, "cpus: 2")
    bystander, cancel = pq.submit("sleep", 600), "scancel $SLURM_JOB_ID; sleep 60"
    for name, mode in (("runs", 0o755), ("is-read", 0o644)):
        (pq.cwd / name).write_text(f"#!/bin/sh -l\n{cancel}")
        (pq.cwd / name).chmod(mode)
    for command in (["runs"], ["is-read"], ["sh", "-lc", cancel], ["bash", "-lc", cancel]):
        pq("run", *command, code=1)
        assert pq.task("last")["state"] == "canceled"
    assert pq("run", "bash", "-lc", "type -p srun").stdout.endswith("/worker/bin/srun\n")
    assert [pq.task(bystander)[key] for key in ("state", "attempt")] == ["running", 1]


def test_an_srun_that_bypasses_the_wrapper_is_bound_or_says_so(pq):
    start(pq, "cpus: 2")
    pq.until_state(pq.submit("sleep", 600), "running")
    srun = ("/usr/bin/srun", "--overlap", "grep", "Cpus_allowed_list", "/proc/self/status")
    assert pq("run", "env", "-u", "SLURM_CPUS_PER_TASK", *srun).stdout.split()[1] == "1"
    assert "cannot be bound to the CPUs 1, and runs on 0" in pq("run", *srun).stderr


@pytest.mark.core
@pytest.mark.lab(conf="PartitionName=whole Nodes=gn[1-2] OverSubscribe=EXCLUSIVE", **ACCOUNTING)
def test_steps_get_the_cores_and_gpus_that_sbatch_would_give(pq):
    start(pq, "partition: whole, nodes: 2, exclusive: true, gpus: 4")
    cores = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    (pq.cwd / "where").write_text(f"echo $(hostname) $({cores})")
    (pq.cwd / "job.sh").write_text("#SBATCH -p whole -N2\nsrun -n4 sh where | sort")
    assert pq("run", "job.sh").stdout.splitlines() == ["gn1 0", "gn1 1", "gn2 0", "gn2 1"]

    # Four tasks that run at once, each with a step on its own core that can open its own GPU.
    (pq.cwd / "gpu").write_text(f"""
        LC_ALL=C cat /run/gpu$CUDA_VISIBLE_DEVICES 2>&1 | grep -q permitted && exit 1
        echo $(hostname) $({cores}) $CUDA_VISIBLE_DEVICES >>seen
        until [ $(wc -l <seen) -ge 4 ]; do sleep 0.1; done""")
    step = ("srun", "--tres-per-task=gres/gpu:1", "sh", "gpu")
    pq("run", "--array", "1-4", "--cpus", 1, "--gpus", 1, *step)
    seen = [line.split() for line in (pq.cwd / "seen").read_text().splitlines()]
    assert len({(host, core) for host, core, _ in seen if core.isdecimal()}) == 4
    assert len({(host, gpu) for host, _, gpu in seen}) == 4

    (pq.cwd / "job.sh").write_text("""#SBATCH -N1 -n2 --gres=gpu:2
        for option in --ntasks-per-gpu=1 --gpu-bind=map_gpu:1,0; do
            srun $option sh -c 'echo $SLURM_PROCID:$CUDA_VISIBLE_DEVICES' | sort | xargs
        done""")
    assert pq("run", "job.sh").stdout.splitlines() == ["0:0 1:1", "0:1 1:0"]


@pytest.mark.lab(LAB_NODES="n-", **ACCOUNTING)
def test_srun_takes_the_names_in_pq_nodes(pq):
    start(pq, "nodes: 2, cpus: 1")
    done = pq("run", "--nodes", 2, "bash", "-c", 'srun -N1 -n1 -w "${PQ_NODES#*,}" hostname')
    assert done.stdout == "cn2\n"


@pytest.mark.eight_cpus
@pytest.mark.lab(
    hook="sed -i 's/ThreadsPerCore=1/ThreadsPerCore=2/; s/PerCPU=2048/PerCPU=200/' slurm.conf",
    **ACCOUNTING,
)
def test_hardware_threads_add_no_memory_and_serve_a_script_that_needs_them(pq):
    start(pq, "cpus: 4")
    (pq.cwd / "job.sh").write_text("#SBATCH -N 1 -n 8\necho $SLURM_CPUS_ON_NODE; srun echo | wc -l")
    assert pq("run", "job.sh").stdout == "8\n8\n"
    assert pq.json("worker", "list")[0]["mem"] == 800 << 20


@pytest.mark.core
@pytest.mark.parametrize(
    "launcher", [(), ("srun",), ("sh", "-c", f'{scored(1000)}; "$@"; echo went on', "sh")]
)
@pytest.mark.lab(conf="" if SLURM == "22.05" else "TaskPluginParam=OOMKillStep", **ACCOUNTING)
def test_the_task_over_its_share_is_killed_and_named(pq, launcher):
    start(pq, "cpus: 2, mem: 900M")
    within = pq.submit("--mem", "700M", *hog(600))
    mpi.lines_from(pq, within, f"pq-{within}.out", 1)
    pq("run", *launcher, *hog(400), code=None)
    assert pq.task("last")["reason"] == "memory"
    assert "Memory ran out on cn1" in pq("why", "last").stdout
    assert [pq.task(within)[key] for key in ("state", "attempt")] == ["running", 1]
    assert len(pq.json("worker", "list", "--all")) == 1


def test_a_rank_killed_for_memory_fails_a_script_that_goes_on(pq):
    start(pq, "cpus: 2, mem: 900M")
    grow = "import time; held = [b'x' * (10 << 20) for _ in range(30)]; time.sleep(3); held[0] * 99"
    pq("run", "sh", "-c", 'srun -n1 python3 -c "$0"; echo went on', grow, code=None)
    assert pq.task("last")["reason"] == "memory"


def test_a_call_killed_for_memory_has_that_reason(pq):
    start(pq, "cpus: 2, mem: 900M")
    code = """
import pilot
with pilot.Client() as pq, pq.executor() as pool:
    pool.submit(lambda: len(b"x" * (1500 << 20))).exception()"""
    pq.run_program("python", "-c", code)
    assert pq.task("last")["reason"] == "memory"


def test_an_innocent_victim_runs_again_for_free(pq):
    start(pq, "cpus: 2, mem: 900M")
    # It makes itself the kernel's first choice, as a large task would be.
    script = f'{scored(300)}; echo 1000 >/proc/$$/oom_score_adj; exec "$@"'
    choose_me = ("sh", "-c", script, "sh")
    within = pq.submit("--mem", "700M", *choose_me, *hog(600))
    mpi.lines_from(pq, within, f"pq-{within}.out", 1)
    pq("run", *hog(400), code=None)
    assert pq.task("last")["reason"] == "memory"
    mpi.lines_from(pq, within, f"pq-{within}.out", 2)
    assert "for another task's memory" in pq("why", within).stdout


def test_workers_that_share_a_host_keep_their_own_devices(pq):
    mpi.build(pq)
    pq.start()
    for n in (0, 1):
        pq.worker("--cpu-ids", n, "--gpu-ids", n + 2, host="cn1")
    for launcher in (OPEN_MPI, MPICH):
        job = pq.submit("--nodes", 2, *launcher)
        found = [(rank["cpus"], rank["gpus"]) for rank in world(pq, job, 1, nodes=2)]
        assert sorted(found) == [([0], "2"), ([1], "3")], launcher
        finish(pq, job)


def test_the_file_of_pq_init_takes_what_sbatch_takes(pq):
    pq("init")
    for partition in ("cpu", "gpu", "short"):
        pq("alloc", "load")
        pq("alloc", "pause", partition)
    for header in ("-t 8:00:00", "-p short -t 2", "-n 5", "-N 2 -n 3", "--ntasks=1#2"):
        (pq.cwd / "job.sh").write_text(f"#SBATCH {header}\n")
        pq("submit", "job.sh")
    pq.submit("true")
    assert "takes only tasks pinned" in pq("why", "last").stdout
