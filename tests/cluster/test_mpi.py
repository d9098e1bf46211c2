"""Unmodified launchers keep to their task's nodes, CPUs and GPUs."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster import mpi
from tests.cluster.mpi import LAUNCHERS, MPICH, OPEN_MPI, SRUN_PMI2, finish, seen, world
from tests.support import REPOSITORY, until


@pytest.mark.core
@pytest.mark.slow
def test_two_tasks_halve_an_allocation_without_ssh(pq, lab):
    (lab.dir / "etc" / "user_key.pub").write_text("")
    pq.run_program("ssh", "cn2", "true", host="cn1", code=255)
    mpi.start(pq, "partition: cpu, nodes: 4, cpus: 2")
    script = 'export NOTE="$NOTE, then the script"; "$@"'
    for launcher in LAUNCHERS:
        command = ("--nodes", 2, "sh", "-c", script, "sh", *launcher)
        jobs = [pq.submit(*command, env={"NOTE": name}) for name in "ab"]
        a, b = (seen(world(pq, job, 2, nodes=2), "note") for job in jobs)
        assert sorted([*a, *b]) == ["cn1", "cn2", "cn3", "cn4"], launcher
        assert {*a.values(), *b.values()} == {"a, then the script", "b, then the script"}
        finish(pq, *jobs)
    assert len(pq.allocations()) == 1


@pytest.mark.eight_cpus
@pytest.mark.slow
def test_four_single_node_tasks_fill_two_nodes(pq):
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 8")
    for launcher in LAUNCHERS:
        jobs = [pq.submit("--ranks-per-node", 4, *launcher) for _ in range(4)]
        hosts = sorted(world(pq, job, 4)[0]["host"] for job in jobs)
        assert hosts == ["cn1", "cn1", "cn2", "cn2"], launcher
        finish(pq, *jobs)


@pytest.mark.eight_cpus
@pytest.mark.slow
def test_tasks_that_share_nodes_see_their_own_gpus(pq):
    mpi.start(pq, "partition: gpu, nodes: 2, cpus: 8, gpus: 4")
    shape = ("--nodes", 2, "--cpus", 2, "--gpus", 2)

    def gpus(job):
        ranks = world(pq, job, 2, nodes=2)
        assert {rank["amd"] for rank in ranks} == {"unset"}
        return {host: set(ids.split(",")) for host, ids in seen(ranks, "gpus").items()}

    for launcher in LAUNCHERS:
        third = pq.submit("--gpus", 1, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec sleep 600")
        (taken,) = mpi.lines_from(pq, third, f"pq-{third}.out", 1)
        (crowded,) = pq.task(third)["nodes"]
        first = pq.submit(*shape, *launcher)
        a = gpus(first)
        assert a["gn1"] != a["gn2"]
        assert taken not in a[crowded]
        pq("cancel", third)
        second = pq.submit(*shape, *launcher)
        b = gpus(second)
        for host in ("gn1", "gn2"):
            assert sorted([*a[host], *b[host]]) == ["0", "1", "2", "3"], launcher
        finish(pq, first, second)


@pytest.mark.eight_cpus
def test_hybrid_ranks_share_the_task_s_cpus_and_its_tmpdir(pq, lab):
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 8")
    for launcher in (OPEN_MPI, MPICH, SRUN_PMI2):
        job = pq.submit("--nodes", 2, "--cpus", 6, "--ranks-per-node", 2, "--tmpdir", *launcher)
        ranks = world(pq, job, 2, nodes=2)
        assert {rank["threads"] for rank in ranks} == {3}, launcher
        folders = seen(ranks, "tmpdir")
        assert len(set(folders.values())) == 2
        assert all(lab.path_on(*each).is_dir() for each in folders.items())
        finish(pq, job)
        assert not any(lab.path_on(*each).exists() for each in folders.items())


def only_plugin(name):
    hook = f"sed -i 's,^TaskPlugin=.*,TaskPlugin=task/{name},' slurm.conf"
    return pytest.param(name, marks=pytest.mark.lab(eight_cpus=True, hook=hook))


@pytest.mark.parametrize("plugin", [only_plugin("none"), only_plugin("affinity"), "cgroup"])
def test_pinning_survives_the_launcher(pq, plugin):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    pin = f"taskset -c {cpus[0]},{cpus[1]} pq"
    mpi.start(pq, f"partition: cpu, nodes: 2, cpus: 2, hyperthreads: true, pq_command: '{pin}'")
    for launcher in (OPEN_MPI, MPICH, SRUN_PMI2):
        jobs = [pq.submit("--nodes", 2, "--cpus", 1, *launcher) for _ in cpus]
        a, b = (seen(world(pq, job, 1, nodes=2), "cpus") for job in jobs)
        for host in ("cn1", "cn2"):
            assert sorted(a[host] + b[host]) == cpus, launcher
        finish(pq, *jobs)


@pytest.mark.core
def test_srun_s_options_keep_their_meaning_within_the_task(pq):
    mpi.start(pq, "partition: cpu, nodes: 4, cpus: 2")
    other = pq.submit("--nodes", 2, "sleep", 600)
    pq.until_state(other, "running")
    script = """
        on() { srun "$@" hostname | sort | xargs; }
        on -n 2
        on --ntasks-per-node=1
        on -N1 -n1 -r 1
        on -N1 -n2 --exclude=${PQ_NODES%,*}
        on -N1 -n1 -w $1
        srun -N1 -n1 echo -x -r 5
        for _ in 1 2 3 4; do
            srun --exclusive -N1 -n1 -c2 sh -c 'echo $(hostname)+ >>log
                until [ $(wc -l <log) -ge 2 ]; do sleep 0.1; done; echo $(hostname)- >>log' &
        done
        wait
    """
    done = pq("run", "--nodes", 2, "bash", "-c", script, "bash", pq.task(other)["nodes"][0])
    a, b = pq.task("last")["nodes"]
    assert done.stdout.splitlines() == [f"{a} {b}", f"{a} {b}", b, f"{b} {b}", "", "-x -r 5"]
    log = (pq.cwd / "log").read_text().split()
    assert (len(log), sorted(log[:2])) == (8, [f"{a}+", f"{b}+"])
    for host in (a, b):
        assert "++" not in "".join(line[-1] for line in log if line.startswith(host))


@pytest.mark.core
@pytest.mark.eight_cpus
def test_srun_shares_out_the_task_s_own_gpus(pq):
    mpi.start(pq, "partition: gpu, cpus: 8, gpus: 4")
    pq.until_state(pq.submit("--gpus", 2, "sleep", 600), "running")
    script = """#!/bin/bash
        #SBATCH --ntasks=2 --gpus-per-task=1 --export=ALL,NOTE=kept
        echo $NOTE
        gpus() { srun "$@" printenv CUDA_VISIBLE_DEVICES | sort | xargs; }
        gpus
        unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK
        gpus
        gpus --gpus-per-task=1
        gpus --gpus-per-task 1 --gpu-bind=none
        gpus --gres=gpu:a100
        gpus --gres=gpu:3
        for _ in 1 2 3; do
            srun -n1 --gres gpu:1 sh -c 'echo $CUDA_VISIBLE_DEVICES+ >>log
                until [ $(wc -l <log) -ge 2 ]; do sleep 0.1; done
                echo $CUDA_VISIBLE_DEVICES- >>log' &
        done
        wait
    """
    (pq.cwd / "job.sh").write_text(script.replace("\n        ", "\n"))
    done = pq("run", "job.sh")
    assert done.stdout.splitlines() == ["kept", "2 3", "2,3 2,3", "2 3", "2,3 2,3", "2 2", ""]
    assert "more GPUs than the task's 2" in done.stderr
    log = (pq.cwd / "log").read_text().split()
    assert (len(log), sorted(log[:2]), log[2][-1]) == (6, ["2+", "3+"], "-")


def test_each_node_starts_a_copy_and_one_failure_fails_all(pq):
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 2")
    script = "echo $(hostname) $PQ_NODE_RANK $PET_NODE_RANK $PET_NNODES $MASTER_ADDR:$MASTER_PORT"
    done = pq("run", "--nodes", 2, "--each-node", "sh", "-c", script)
    first, second = pq.task("last")["nodes"]
    port = done.stdout.split(":")[-1].strip()
    assert set(done.stdout.splitlines()) == {
        f"{first} 0 0 2 {first}:{int(port)}",
        f"{second} 1 1 2 {first}:{int(port)}",
    }
    script = "[ $PQ_NODE_RANK = 0 ] && exec sleep 600; exit 7"
    pq("run", "--nodes", 2, "--each-node", "sh", "-c", script, code=7)
    assert f"on {pq.task('last')['nodes'][1]}" in pq("why", "last").stdout


def test_the_local_backend_launches_without_slurm(pq):
    mpi.build(pq)
    pq.start("queues: {pair: {backend: local, nodes: 2, cpus: 4, gpus: 4, max_allocations: 1}}")
    for launcher in (OPEN_MPI, MPICH):
        wide = pq.submit("--nodes", 2, "--cpus", 2, *launcher)
        narrow = pq.submit("--ranks-per-node", 2, *launcher)
        world(pq, wide, 2, nodes=2)
        world(pq, narrow, 2)
        finish(pq, wide, narrow)


def test_the_example(pq):
    shutil.copytree(REPOSITORY / "examples" / "mpi", pq.cwd, dirs_exist_ok=True)
    pq("alloc", "load", "queues.yaml")
    printed = pq.run_program("./run.sh").stdout
    assert printed.splitlines() == [
        f"pi = 3.14159265 from {ranks} ranks of {threads} threads"
        for ranks, threads in ((2, 1), (4, 1), (4, 2))
    ]


def test_launchers_work_with_an_awkward_tmpdir(pq):
    folder = pq.cwd / ("a:b, é|" * 20)
    folder.mkdir()
    mpi.start(pq, f"partition: cpu, nodes: 2, cpus: 2, setup: \"export TMPDIR='{folder}'\"")
    for launcher in (OPEN_MPI, MPICH, SRUN_PMI2):
        job = pq.submit("--nodes", 2, "--tmpdir", *launcher)
        folders = seen(world(pq, job, 2, nodes=2), "tmpdir").values()
        assert all(folder in Path(path).resolve().parents for path in folders)
        finish(pq, job)
    pq("server", "stop")
    until(lambda: not any(os.path.lexists(os.path.dirname(path)) for path in folders))
    assert not list(folder.glob("pq-*"))


def test_the_agent_has_the_worker_s_libraries_and_ranks_have_the_task_s(pq):
    python = pq.cwd / "python"  # as one from a module, which cannot start without its libraries
    python.write_text(f'#!/bin/sh\n[ "$LD_LIBRARY_PATH" = /module ] && exec {sys.executable} "$@"')
    python.chmod(0o755)
    pq.env["LD_LIBRARY_PATH"] = "/module"
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 1")
    ask = "$HYDRA_LAUNCHER_EXEC ${PQ_NODES#*,} 'echo ${LD_LIBRARY_PATH-unset}'"
    script = f"PQ_AGENT_PYTHON=./python LD_LIBRARY_PATH=/own; {ask}; unset LD_LIBRARY_PATH; {ask}"
    assert pq("run", "--nodes", 2, "sh", "-c", script).stdout == "/own\nunset\n"
