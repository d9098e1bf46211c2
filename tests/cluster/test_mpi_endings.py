"""However a task ends, nothing of it is left on any node; and a launcher never hangs."""

import os
import re
import signal

import psutil
import pytest

from tests.cluster import mpi
from tests.cluster.mpi import MPICH, OPEN_MPI, SRUN_PMI2
from tests.support import until

# Each rank leaves one child in the background, and one that belongs to nobody any more.
RANK = """\
#!/bin/sh
sleep 600 &
echo $! >>$PQ_JOB_ID.pids
env -i setsid -f sh -c "echo \\$\\$ >>$PQ_JOB_ID.pids; exec sleep 600" </dev/null >/dev/null 2>&1
echo $$ >>$PQ_JOB_ID.pids
exec "$@"
"""
PAIR = "partition: cpu, nodes: 2, cpus: 2"
LARGE_PAIR = "partition: cpu, nodes: 2, cpus: 8"  # for a task of each launcher at once


def start_tasks(pq, *options):
    """One two-node task for each launcher, and all of their processes."""
    (pq.cwd / "rank").write_text(RANK)
    (pq.cwd / "rank").chmod(0o755)
    jobs = [
        pq.submit("--nodes", 2, "--cpus", 1, "--max-restarts", 0, *options, *start, "./rank", app)
        for *start, app in (OPEN_MPI, MPICH, SRUN_PMI2)
    ]
    found = []
    for job in jobs:
        found += (psutil.Process(int(pid)) for pid in mpi.lines_from(pq, job, f"{job}.pids", 6))
    return jobs, found


def left(pq, processes):
    """Those of `processes` that live, and whatever else runs in the tasks' folder."""
    others = psutil.process_iter(["cwd", "environ"])
    of_tasks = [p for p in others if p.info["cwd"] == str(pq.cwd) and _is_of_a_task(p)]
    return [process for process in {*processes, *of_tasks} if _lives(process)]


def _is_of_a_task(process):
    return "PQ_JOB_ID" in (process.info["environ"] or ())


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.core
@pytest.mark.eight_cpus
def test_a_cancel_leaves_nothing_by_the_time_the_nodes_are_free(pq, lab):
    mpi.start(pq, LARGE_PAIR)
    jobs, processes = start_tasks(pq)
    for job in jobs:
        mpi.world(pq, job, 1, nodes=2)
    assert left(pq, []), "the search must see into the lab's mount namespaces"
    pq("cancel", *jobs)
    pq("run", "--nodes", 2, "true")
    assert left(pq, processes) == []
    until(lambda: len(lab("run", "squeue", "-hs", "-o", "%i").split()) == 2, what="no step left")


@pytest.mark.eight_cpus
@pytest.mark.slow
def test_a_time_out_leaves_nothing(pq):
    mpi.start(pq, LARGE_PAIR)
    jobs, processes = start_tasks(pq, "--time", "12s")
    pq("wait", *jobs, code=1)
    assert [pq.task(job)["reason"] for job in jobs] == ["timeout"] * 3
    assert left(pq, processes) == []


@pytest.mark.core
def test_success_leaves_nothing(pq):
    mpi.start(pq, PAIR)
    script = "setsid -f sleep 600 </dev/null >/dev/null 2>&1"
    for start in ("mpirun.openmpi", "srun"):  # MPICH itself waits for such a child
        pq("run", "--nodes", 2, "--cpus", 1, start, "sh", "-c", script)
        assert left(pq, []) == [], start


@pytest.mark.parametrize("node", [0, 1], ids=["first", "second"])
@pytest.mark.eight_cpus
def test_a_killed_worker_leaves_nothing_on_any_node(pq, node):
    mpi.start(pq, LARGE_PAIR, server="worker_timeout: 10s")
    jobs, processes = start_tasks(pq)
    host = pq.task(jobs[0])["nodes"][node]
    (worker,) = (each for each in pq.json("worker", "list") if each["host"] == host)
    os.kill(worker["pid"], signal.SIGKILL)
    pq("wait", *jobs, code=1)
    assert [pq.task(job)["reason"] for job in jobs] == ["worker_lost"] * 3
    until(lambda: not left(pq, processes), what="the end of all processes")


@pytest.mark.core
def test_remote_ranks_get_sigterm_and_their_grace(pq):
    mpi.start(pq, PAIR)
    script = "trap 'sleep $PQ_NODE_RANK; echo saved >>$PQ_JOB_ID.log; exit' TERM; "
    script += "echo ready >>$PQ_JOB_ID.log; sleep 600 & wait"
    starts = (("srun",), ("--each-node",))
    jobs = [pq.submit("--nodes", 2, "--cpus", 1, *start, "sh", "-c", script) for start in starts]
    for job in jobs:
        mpi.lines_from(pq, job, f"{job}.log", 2)
    pq("cancel", *jobs)
    pq("run", "--nodes", 2, "true")
    for job in jobs:
        assert (pq.cwd / f"{job}.log").read_text().split() == ["ready"] * 2 + ["saved"] * 2


def test_a_remote_rank_over_its_memory_stops_the_task(pq):
    mpi.start(pq, PAIR)
    script = "[ $PQ_NODE_RANK = 0 ] || x=$(head -c 300M /dev/zero | tr '\\0' x); sleep 600"
    for *start, _ in (MPICH, SRUN_PMI2):
        job = pq.submit("--nodes", 2, "--cpus", 1, "--mem", "100M", *start, "bash", "-c", script)
        pq("wait", job, code=1)
        task = pq.task(job)
        assert task["reason"] == "memory"
        assert task["peak_mem"] > 100 << 20


@pytest.mark.eight_cpus
@pytest.mark.slow
def test_a_launcher_that_cannot_reach_a_node_fails_with_its_name(pq, lab):
    mpi.start(pq, LARGE_PAIR, server="worker_timeout: 6s")
    pq("run", "--nodes", 2, "true")
    # Both still hear the server and Slurm's controller, but not each other.
    lab("on", "cn1", "ip", "route", "add", "blackhole", "10.77.0.3")
    starts = (OPEN_MPI, MPICH, SRUN_PMI2, ("--each-node", "true"))
    jobs = [pq.submit("--nodes", 2, "--cpus", 1, *start) for start in starts]
    pq("wait", *jobs, code=1)
    for job, start in zip(jobs, starts, strict=True):
        words = "failed on node" if start == SRUN_PMI2 else "cannot reach the one on"
        assert re.search(f"{words} cn[12]", pq("why", job).stdout)
    assert left(pq, []) == []


def test_srun_keeps_to_its_gpus_where_a_firewall_parts_the_workers(pq, lab):
    mpi.start(pq, "partition: gpu, nodes: 2, cpus: 2, gpus: 4")
    pq("run", "--nodes", 2, "true")
    (pid,) = (each["pid"] for each in pq.json("worker", "list") if each["host"] == "gn2")
    (port,) = re.findall(rf":(\d+) .*pid={pid},", lab("on", "gn2", "ss", "-Hltnp"))
    lab("on", "gn1", "ip", "rule", "add", "ipproto", "tcp", "dport", port, "prohibit")
    script = "echo $(hostname) $CUDA_VISIBLE_DEVICES"
    done = pq("run", "--nodes", 2, "--cpus", 1, "--gpus", 1, "srun", "sh", "-c", script)
    assert sorted(done.stdout.splitlines()) == ["gn1 0", "gn2 0"]


def test_a_launcher_is_refused_a_node_of_another_task(pq):
    mpi.start(pq, "partition: cpu, nodes: 4, cpus: 2")
    for nodes in (1, 2):
        for launcher, option in (("mpirun.openmpi", "--host"), ("mpiexec.mpich", "-hosts")):
            command = (launcher, "-n", 1, option, "gn2", "touch", "escaped")
            done = pq("run", "--nodes", nodes, *command, code=None)
            assert done.returncode
            assert "gn2" in done.stderr
    assert not (pq.cwd / "escaped").exists()


def test_a_wide_task_is_not_starved_by_a_stream_of_short_ones(pq):
    mpi.start(pq, "partition: cpu, nodes: 4, cpus: 2")
    stream = pq.submit("--array", "1-100000", "sh", "-c", "echo $PQ_TASK_ID >>log; sleep 0.4")
    mpi.lines_from(pq, stream, "log", 24)
    wide = pq.submit("--nodes", 4, "sh", "-c", "echo wide >>log")
    before = len((pq.cwd / "log").read_text().split())
    pq("wait", wide)
    # Only those may come between that were already on their way: two for each of the 8 CPUs.
    assert (pq.cwd / "log").read_text().split().index("wide") <= before + 16
    mpi.lines_from(pq, stream, "log", before + 32)
