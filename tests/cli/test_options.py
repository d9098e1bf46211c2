"""The options of `submit` that shape a task's place and surroundings."""

import json
import os
import sys

import pytest

from tests.cli.helpers import gated, until_counts
from tests.support import until

PRINT_ENVIRONMENT = (sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")


def environment(pq, *options, env=None):
    return json.loads(pq("run", *options, *PRINT_ENVIRONMENT, env=env).stdout)


def test_what_a_task_sees(shared):
    mine = {"KEPT": "1", "CHANGED": "old", "SLURM_JOB_ID": "7"}
    seen = environment(shared, "--cpus", 3, "--env", "CHANGED=a=b c", env=mine)
    expected = {
        "KEPT": "1",
        "CHANGED": "a=b c",
        "SLURM_JOB_ID": None,
        "PQ_JOB_ID": str(shared.task("last")["job"]),
        "PQ_TASK_ID": "0",
        "PQ_ATTEMPT": "1",
        "PQ_WORKER_ID": "1",
        "PQ_NODES": os.uname().nodename,
        "PQ_NUM_NODES": "1",
        "PQ_NODE_RANK": "0",
        "PQ_CPUS": "3",
        "PQ_NUM_RANKS": "1",
        "PQ_HOSTFILE": None,
        "CUDA_VISIBLE_DEVICES": "",
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert "KEPT" not in environment(shared, "--clean-env", env=mine)


def test_ranks_share_the_cpus_and_get_host_files(shared, monkeypatch):
    monkeypatch.delitem(shared.env, "OMP_NUM_THREADS", raising=False)
    script = 'cat "$0" "$PQ_NODEFILE" "$PQ_SLOTFILE"; echo $OMP_NUM_THREADS'
    done = shared("run", "--cpus", 6, "--ranks-per-node", 2, "sh", "-c", script, "{hostfile}")
    host = os.uname().nodename
    assert done.stdout.splitlines() == [host, host, host, f"{host} slots=2", "3"]


def test_tmpdir_is_private_and_removed(shared):
    script = 'stat -c "%a %n" "$TMPDIR"; touch "$TMPDIR/litter"'
    done = shared("run", "--tmpdir", "--array", "1-2", "sh", "-c", script)
    modes, folders = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert (modes, len(set(folders))) == (("700", "700"), 2)
    until(lambda: not any(map(os.path.exists, folders)), what="their removal")


def test_cwd_is_used_but_never_made(shared):
    done = shared("run", "--cwd", "sub", "pwd", code=1)
    assert f"folder {shared.cwd / 'sub'} on {os.uname().nodename}" in done.stderr
    assert shared.task("last")["reason"] == "launch"
    (shared.cwd / "sub").mkdir()
    assert shared("run", "--cwd", "sub", "pwd").stdout == f"{shared.cwd / 'sub'}\n"


@pytest.mark.parametrize(
    ("option", "reason", "remedy"),
    [("--mem=20M", "memory", "with more memory"), ("--time=0.2s", "timeout", "--time 1s")],
)
def test_a_limit_stops_the_task(shared, option, reason, remedy):
    hog = "import time; held = b'x' * (60 << 20); time.sleep(100)"
    shared("wait", shared.submit(option, sys.executable, "-c", hog), code=1)
    assert shared.task("last")["reason"] == reason
    assert remedy in shared("why", "last").stdout


def test_shares_of_a_gpu(shared):
    job = shared.submit("--gpus", 0.5, "--array", "1-5", *gated("go"))
    until_counts(shared, job, running=4, waiting=1)
    assert shared.json("status")["workers"]["gpus_used"] == 2


def test_tags_resources_and_names_choose_the_worker(pq):
    pq.start()
    pq.worker("--cpus", 4, "--tag", "old", "--resource", "licence=2")
    pq.worker("--cpus", 4, "--alloc", "lab", "--backfill")
    for options, worker in (("--tag=old", "1"), ("--not-tag=old", "2"), ("--alloc=lab", "2")):
        assert pq("run", options, "printenv", "PQ_WORKER_ID").stdout.strip() == worker
    job = pq.submit("--resource", "licence=1", "--array", "1-3", *gated("go"))
    until_counts(pq, job, running=2, waiting=1)
    assert [worker["tasks"] for worker in pq.json("worker", "list")] == [2, 0]


def test_several_nodes_come_from_one_group(pq):
    pq.start()
    for group in "aba":
        pq.worker("--cpus", 1, "--group", group)
    done = pq("run", "--nodes", 2, "--each-node", "printenv", "PQ_WORKER_ID")
    assert sorted(done.stdout.split()) == ["1", "3"]
