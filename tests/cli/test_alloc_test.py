"""`pq alloc test`: its checks on sound and broken stand-ins for a node, and what it buys."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from pilot.cli.commands import alloc_test_probes
from pilot.cli.commands.alloc_test_checks import CHECKS, Ran
from pilot.client.channel import Channel
from pilot.protocol.folder import Folder
from tests.support import until

SMI = "echo 'GPU 0: A (UUID: GPU-aa)'; echo 'GPU 1: A (UUID: GPU-bb)'"
MIG = "echo 'GPU 0: A (UUID: GPU-aa)'; printf '  MIG 1g Device 0: (UUID: MIG-%s)\\n' a b"
CUDA, ROCR, ZE = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


class Node:
    """A `Prober` that runs each script here, with only the programs that the test has put there."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": str(folder), "PQ_WORKER_ID": "1"}
        self.own_variables = [{}, {}]  # of tasks side by side
        for name in ("sh", "printenv", "mktemp", "rm", "chmod"):
            (folder / name).symlink_to(shutil.which(name))
        self.install(uname='echo "${ON:-cn1}"')

    def install(self, **programs):
        for name, code in programs.items():
            (self.folder / name).write_text(f"#!/bin/sh\n{code}\n")
            (self.folder / name).chmod(0o755)

    def run(self, script, *arguments, env=(), **_):
        done = subprocess.run(
            ["sh", "-c", script, "sh", *arguments],
            env=self.env | dict(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return Ran(done.stdout, f"exited with {done.returncode}" if done.returncode else None)

    def side_by_side(self, script, options):
        return [self.run(script, env=own) for own in self.own_variables[: len(options)]]

    def check(self, name, count=1, offers=(), **queue):
        node = {"cpus": 2, "gpus": queue.get("gpus", 0), "mem": 1, "pins": True} | dict(offers)
        nodes = [node | {"worker": n, "host": f"cn{n}"} for n in range(1, count + 1)]
        tested = {"backend": "slurm", "gpus": 0, "scratch": (), "nodes": nodes} | queue
        return ": ".join(CHECKS[name](self, tested))


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize(
    ("variable", "ids", "tools", "verdict"),
    [
        (CUDA, "0 1", {}, "ok: 2 on each node, and two tasks got different ones; no driver's tool"),
        (CUDA, "0 1", {"nvidia-smi": SMI}, "different ones; confirmed by nvidia-smi"),
        (CUDA, "GPU-a GPU-bb", {"nvidia-smi": SMI}, "confirmed by nvidia-smi"),
        (CUDA, "MIG-a MIG-b", {"nvidia-smi": MIG}, "confirmed by nvidia-smi"),
        (CUDA, "0 2", {"nvidia-smi": SMI}, f"nvidia-smi does not show all of {CUDA}=2"),
        (CUDA, "0 1", {"nvidia-smi": "echo no driver; exit 9"}, "`setup`.\nno driver"),
        (CUDA, "0 0", {}, f"failed: on cn1, a task that asked for 1 has {CUDA}=0, beside one with"),
        (CUDA, "0,1 2", {}, "failed: on cn1, a task that asked for 1 has"),
        (ROCR, "0 1", {"rocminfo": "echo '  Device Type:   GPU'"}, "confirmed by rocminfo"),
        (ROCR, "0 1", {"rocminfo": "echo '  Device Type:   CPU'"}, "rocminfo does not show"),
        (ZE, "0 1", {"sycl-ls": "echo '[level_zero:gpu][level_zero:0]'"}, "confirmed by sycl-ls"),
        (ZE, "0 1", {"sycl-ls": "echo '[opencl:cpu][opencl:0]'"}, "sycl-ls does not show"),
    ],
)  # fmt: skip
def test_gpus_must_be_distinct_and_known_to_the_driver(node, variable, ids, tools, verdict):
    node.own_variables = [{variable: each} for each in ids.split()]
    node.install(**tools)
    assert verdict in node.check("GPUs", gpus=2)


def test_each_declared_gpu_must_be_offered_on_every_node(node):
    node.own_variables = [{CUDA: "0"}]
    assert node.check("GPUs").startswith("not tried")
    assert node.check("GPUs", gpus=1).startswith("ok: 1 on each node;")
    assert "failed: cn1 offers 1 of the 4 GPUs" in node.check("GPUs", gpus=4, offers={"gpus": 1})
    assert "did not report from every node" in node.check("GPUs", count=2, gpus=1)


def test_tasks_that_share_a_core_fail_only_where_pq_binds(node):
    assert node.check("binding").startswith("failed: on cn1, two tasks of one CPU run on CPUs")
    assert node.check("binding", offers={"pins": False}).startswith("not tried")
    assert node.check("binding", offers={"cpus": 1}).startswith("not tried")


def test_scratch_variables_must_name_writable_folders(node):
    folder = node.folder / "job 7"
    assert node.check("scratch").startswith("not tried: none of TMPDIR, ")
    assert node.check("scratch", scratch=["FAST"]).startswith("failed: FAST is not set on cn1")
    node.env["SCRATCHDIR"] = str(folder)
    assert f"failed: on cn1, SCRATCHDIR={folder} is no folder" in node.check("scratch")
    folder.mkdir()
    assert node.check("scratch") == "ok: tasks can write to SCRATCHDIR"
    assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("launcher", "verdict"),
    [
        ('"$@"; ON=cn2 "$@"', "ok: "),
        ('"$@"', "started 1 rank in place of 2"),
        ('"$@"; "$@"', "started its ranks on cn1, cn1"),
        ("echo no route to cn2; exit 3", "exited with 3"),
    ],
)
def test_a_launcher_must_start_a_rank_on_each_node(node, launcher, verdict):
    node.install(srun=launcher, mpiexec=launcher)
    for name in "srun", "MPI":
        found = node.check(name, count=2)
        assert verdict in found
        assert found.startswith("failed") == (verdict != "ok: ")


def test_what_is_missing_of_mpi_is_said_and_is_no_failure(node):
    assert node.check("MPI") == "not tried: the allocation has one node"
    assert node.check("MPI", count=2).startswith("not tried: tasks find no mpirun")
    node.install(mpirun='"$@"; ON=cn2 "$@"')
    assert node.check("MPI", count=2).endswith("no MPI call was made, as there is no mpicc")
    node.install(mpicc="echo no compiler; exit 1")
    found = node.check("MPI", count=2)
    assert found.startswith("ok: ")
    assert found.endswith("mpicc makes no program that runs\nno compiler")


def test_it_starts_a_server_and_buys_one_node_if_the_budget_allows_no_more(pq):
    pq.write_queues("""
        defaults: {backend: local, cpus: 2, nodes: [1, 2, 3], walltime: 1h}
        queues:
          rich: {gpus: 3}
          poor: {budget: 0.2, setup: export SCRATCHDIR=/no/such/folder}
          broke: {budget: 0.1}
    """)
    said = pq("alloc", "test", "rich").stdout
    assert said.startswith("Queue rich works: rich.1 ran a task on 2 nodes.\n")
    assert "GPUs: ok: 3 on each node, and two tasks got different ones" in said
    done = pq("alloc", "test", "poor", code=1)
    assert "MPI: not tried: 2 nodes cannot be bought, as its budget" in done.stdout
    assert "SCRATCHDIR=/no/such/folder is no folder" in done.stdout
    assert "Queue poor failed the test" in done.stderr
    assert "its budget of 0.1" in pq("alloc", "test", "broke", code=2).stderr
    assert "'rich'" in pq("alloc", "test", "ritch", code=2).stderr
    until(lambda: all(allocation["ended"] for allocation in pq.allocations()))
    assert [(a["id"], a["nodes"]) for a in pq.allocations()] == [("rich.1", 2), ("poor.1", 1)]
    assert pq.json("jobs") == []
    assert not list(pq.dir.glob("probe-*"))


_LOSING_THE_ANSWER = """
import subprocess, sys
from pilot.cli.tree import pq
from pilot.client.channel import Channel, Lost

def call_once(self, method, *arguments, real=Channel.call_once, **options):
    answer = real(self, method, *arguments, **options)
    if method == "test_queue":
        Channel.call_once = real
        subprocess.run(["pq", "server", "restart"], check=True)
        raise Lost("The connection broke.")
    return answer

Channel.call_once = call_once
pq(["alloc", "test", "q"])
"""


def test_a_lost_answer_buys_no_second_allocation(pq):
    pq.start("queues: {q: {backend: local, cpus: 1}}")
    assert "q.1 ran" in pq.run_program(sys.executable, "-c", _LOSING_THE_ANSWER).stdout
    assert "q.2 ran" in pq.run_program(sys.executable, "-c", _LOSING_THE_ANSWER).stdout
    first, _ = pq.allocations()
    assert first["reason"].startswith("its test is over")


def test_a_probe_that_hangs_is_a_fault_and_is_ended(pq, monkeypatch):
    pq.start("queues: {q: {backend: local, cpus: 1}}")
    monkeypatch.setattr(alloc_test_probes, "_PATIENCE", 1.0)
    with Channel(Folder(str(pq.dir))) as channel:
        probes = alloc_test_probes.Probes(channel, channel.api.test_queue("q"), lambda: None)
        assert probes.run("sleep 600").fault == "was not done after 1s"
        probes.remove()
    assert pq.json("jobs") == []


def test_an_allocation_that_can_never_start_fails_the_test_and_is_canceled(pq, tmp_path):
    for name, code in {
        "sbatch": 'for word; do case $word in --job-name=*) echo "${word#*=}" >job; esac; done\n'
        "echo 7",
        "squeue": '[ -e job ] && echo "$(cat job)|7|PENDING|N/A|N/A||p|normal|1|1|a|QOSMinGRES"',
        "scancel": "mv job canceled",
        "scontrol": "",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ncd {tmp_path}\n{code}\nexit 0\n")
        (tmp_path / name).chmod(0o755)
    pq.env["PATH"] = f"{tmp_path}:{pq.env['PATH']}"
    pq.write_queues("""
        server: {poll_interval: 1s}
        queues: {q: {backend: slurm, cpus: 1, walltime: 1h}}
    """)
    said = pq("alloc", "test", "q", code=1).stderr
    assert re.search(r"q.1 \(batch id 7\) is pending: .*QOSMinGRES.* Waiting will not cure", said)
    until((tmp_path / "canceled").exists)
    assert pq.json("jobs") == []


def test_a_site_that_cannot_be_asked_is_not_called_sound(pq, tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n")
    sbatch.chmod(0o755)
    pq.env["PATH"] = f"{tmp_path}:{pq.env['PATH']}"
    pq.write_queues("queues: {q: {backend: slurm, cpus: 1, walltime: 1h}}")
    said = pq("alloc", "test", "q", code=1).stdout
    assert "walltime and sizes: not tried: the site could not be asked: " in said
    assert "Unable to contact" in said
