"""Crashes, dead nodes and cut links, on the real cluster."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.support import until

QUEUES = """\
defaults: {backend: slurm, partition: cpu, cpus: 2, walltime: 10m}
queues:
  cpu: {nodes: 1}
  two: {nodes: 2}
  never: {partition: stuck}
server: {poll_interval: 1s, worker_timeout: %ds}
"""

# Its ranks meet once before the file `go` exists, and once after.
MEETING = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int rank, one = 1, ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) fclose(fopen("met", "w"));
    while (access("go", F_OK)) usleep(100000);
    MPI_Allreduce(&one, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks\n", ranks);
    return MPI_Finalize();
}
"""

# Says which attempt it is, waits for its own gate, and says so again.
STAGED = (
    "sh",
    "-c",
    "echo $$ >pid$PQ_ATTEMPT; echo begin $PQ_ATTEMPT; "
    "until [ -e go$PQ_ATTEMPT ]; do sleep 0.1; done; echo end $PQ_ATTEMPT; touch done$PQ_ATTEMPT",
)


def until_file(pq, name):
    until((pq.cwd / name).exists, what=name)


def worker_states(pq):
    return [worker["state"] for worker in pq.json("worker", "list", "--all")]


@pytest.mark.parametrize("successor", [pytest.param("login", marks=pytest.mark.core), "gn2"])
def test_an_mpi_task_never_notices_that_the_server_was_killed(pq, lab, successor):
    build = ["mpicc.openmpi", "-x", "c", "-", "-o", pq.cwd / "meeting"]
    subprocess.run(build, input=MEETING, text=True, check=True)
    pq.write_queues(QUEUES % 120)
    job = pq.submit("--nodes", 2, "--cpus", 1, "mpirun", "./meeting")
    pq.submit("--alloc", "never", "true")
    waiter = pq.spawn("wait", job, host="gn1")  # a second login node uses the live server
    until_file(pq, "met")
    before = until(lambda: len(ids := lab.squeue()) == 2 and ids, what="both allocations")

    os.kill(pq.json("server", "status", host="gn1")["pid"], signal.SIGKILL)
    takeover = () if successor == "login" else ("--takeover",)
    until(lambda: "Started" in pq("server", "start", *takeover, host=successor, code=None).stderr)
    assert pq.json("server", "status")["host"] == successor
    until(lambda: worker_states(pq) == ["running"] * 2, what="the workers' return")
    (pq.cwd / "go").touch()

    assert waiter.wait(60) == 0
    assert (pq.task(job)["attempt"], pq("logs", job).stdout) == (1, "2 ranks\n")
    assert sorted(lab.squeue("%i", "all")) == sorted(before)
    assert sorted(each["state"] for each in pq.allocations()) == ["pending", "running"]
    pq("server", "stop")
    lab.until_empty()


@pytest.mark.slow
def test_a_link_that_heals_within_worker_timeout_costs_nothing(pq, lab):
    pq.write_queues(QUEUES % 24)
    job = pq.submit("--alloc", "cpu", *STAGED)
    until_file(pq, "pid1")
    (host,) = pq.task(job)["nodes"]
    lab("cut", host)
    (pq.cwd / "go1").touch()
    until(lambda: worker_states(pq) == ["suspect"], what="suspicion")
    lab("heal", host)
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1


def test_an_attempt_beyond_a_long_cut_is_superseded_and_spoils_nothing(pq, lab):
    pq.start("queues: {}\nserver: {worker_timeout: 6s}")
    pq.worker("--cpus", 2, host="cn1")
    ending, lasting = (pq.cwd / name for name in ("ending", "lasting"))
    jobs = []
    for folder in (ending, lasting):
        folder.mkdir()
        jobs.append(pq.submit("--cwd", folder, *STAGED))
        until_file(pq, folder / "pid1")
    pq.worker("--cpus", 2, host="cn2")
    lab("cut", "cn1")
    until_file(pq, ending / "pid2")
    (ending / "go1").touch()
    until_file(pq, ending / "done1")

    lab("heal", "cn1")
    until(lambda: not os.path.exists(f"/proc/{int((lasting / 'pid1').read_text())}"))
    assert [pq.task(job)["state"] for job in jobs] == ["running"] * 2
    for folder in (ending, lasting):
        (folder / "go2").touch()
    pq("wait", "all")
    for job in jobs:
        assert (pq.task(job)["attempt"], pq.task(job)["nodes"]) == (2, ["cn2"])
        assert pq("logs", job).stdout == "begin 1\nbegin 2\nend 2\n"


@pytest.mark.core
def test_a_killed_node_ends_the_attempt_everywhere_and_the_task_reruns(pq, lab):
    pq.write_queues(QUEUES % 6)
    job = pq.submit("--nodes", 2, *STAGED)
    until_file(pq, "pid1")
    first, second = pq.task(job)["nodes"]
    (pq.cwd / "go2").touch()
    lab("kill-node", second)
    pq("wait", job)
    assert not os.path.exists(f"/proc/{int((pq.cwd / 'pid1').read_text())}"), first
    assert pq.task(job)["attempt"] == 2
    assert second not in pq.task(job)["nodes"]


@pytest.mark.core
def test_tasks_rerun_when_their_allocation_is_canceled_behind_pq_s_back(pq, lab):
    pq.write_queues(QUEUES % 120)
    job = pq.submit("--alloc", "cpu", "--array", "1-2", *STAGED)
    until(lambda: pq("logs", job).stdout.count("begin") == 2, what="both tasks")
    (pq.cwd / "go2").touch()
    lab("run", "scancel", pq.json("tasks", job)[0]["batch_id"])
    pq("wait", job)
    assert [task["attempt"] for task in pq.json("tasks", job)] == [2] * 2


def test_a_worker_joins_from_a_host_without_the_folder(pq):
    pq.start()
    access = pq.cwd / "access.json"
    access.write_text(pq("server", "access").stdout)
    assert len(json.loads(access.read_text())["addresses"]) > 1
    elsewhere = {"PQ_DIR": "/run/nowhere"}  # /run is each host's own
    pq.worker("--cpus", 1, "--access", access, host="cn3", env=elsewhere)
    job = pq.submit(*STAGED)
    until_file(pq, "pid1")
    pq("server", "restart")
    (pq.cwd / "go1").touch()
    pq("wait", job)
    assert (pq.task(job)["nodes"], pq.task(job)["attempt"]) == (["cn3"], 1)


def test_a_server_whose_folder_is_deleted_cancels_its_allocations(pq, lab):
    pq.start(QUEUES % 120)
    pq.submit("--alloc", "never", "true")
    pq.until_state(pq.submit("--alloc", "cpu", "sleep", 600), "running")
    until(lambda: len(lab.squeue()) == 2, what="both allocations")
    shutil.rmtree(pq.dir)
    pq.start(QUEUES % 120)
    job = pq.submit("--no-check", "--tag", "none", "true")
    lab.until_empty()
    assert pq.task(job)["state"] == "waiting"
