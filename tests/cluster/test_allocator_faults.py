"""A cluster that refuses, preempts, hangs or has a bad node: on the real Slurm."""

import itertools
import shutil

import pytest

from tests.backends.probe import HOSTILE
from tests.cluster.test_allocator import queue_file, queue_named
from tests.support import Pq, until

HELD = ("sh", "-c", "until [ -e go ]; do sleep 0.2; done")


def wrap(pq, command, line):
    """Runs a shell line before each of the server's calls of a real command."""
    wrapper = pq.cwd / "bin" / command
    wrapper.parent.mkdir(exist_ok=True)
    real = shutil.which(command)
    wrapper.write_text(f'#!/bin/sh\n[ "$SLURM_JOB_ID" ] || {{ {line}; }}\nexec {real} "$@"\n')
    wrapper.chmod(0o755)
    pq.env["PATH"] = f"{wrapper.parent}:{pq.env['PATH']}"


def test_a_partition_that_takes_no_jobs_for_now_is_waited_for(pq, lab):
    lab("run", "scontrol", "update", "partition=cpu", "state=drain")
    pq.write_queues(queue_file(cpu=""))
    job = pq.submit("true")
    until(lambda: len(pq.allocations()) >= 2, what="a second try")
    assert queue_named(pq, "cpu")["state"] == "active"
    assert "Required partition not available" in pq("why", job).stdout
    lab("run", "scontrol", "update", "partition=cpu", "state=up")
    pq("wait", job)


@pytest.mark.lab(
    conf="PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
    "PartitionName=urgent Nodes=cn[1-4] PriorityTier=9"
)
@pytest.mark.slow
def test_preemption_and_a_dead_node_buy_again_and_cost_no_retry(pq, lab):
    pq.write_queues(queue_file(cpu=""))
    job = pq.submit(*HELD)

    def host_of(attempt):
        until(lambda: pq.task(job)["attempt"] == attempt, what=f"attempt {attempt}")
        pq.until_state(job, "running")
        return pq.task(job)["nodes"][0]

    lab("run", "srun", "--partition=urgent", "--exclusive", f"--nodelist={host_of(1)}", "true")
    victim = host_of(2)
    lab("kill-node", victim)
    lab("run", "scontrol", "update", f"node={victim}", "state=down", "reason=dead")
    assert host_of(3) != victim
    (pq.cwd / "go").touch()
    pq("wait", job)
    until(lambda: [a["state"] for a in pq.allocations()] == ["ended", "ended", "running"])
    preempted, dead, _ = pq.allocations()
    assert "PREEMPTED" in preempted["reason"]
    assert "NODE_FAIL" in dead["reason"]


def test_a_hanging_sbatch_stalls_nothing_else(pq, lab):
    wrap(pq, "sbatch", f"touch {pq.cwd}/hangs; until [ -e {pq.cwd}/go ]; do sleep 0.2; done")
    pq.write_queues(queue_file(cpu="", here="backend: local, cpus: 1"))
    job = pq.submit("true")
    until((pq.cwd / "hangs").exists, what="sbatch")
    assert pq("run", "--alloc", "here", "echo", "alive").stdout == "alive\n"
    assert [a["state"] for a in queue_named(pq, "cpu")["allocations"]] == ["submitting"]
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert len(lab.squeue("%i", "all")) == 1


def test_many_allocations_share_one_listing_per_interval(pq, lab):
    calls = pq.cwd / "calls"
    calls.touch()
    wrap(pq, "squeue", f"date +%s.%N >>{calls}")
    pq.write_queues(queue_file("max_pending: 4", one="partition: stuck", other="partition: stuck"))
    for name in "one", "other":
        pq.submit("--alloc", name, "--array", "1-100", "true")
    until(lambda: len(lab.squeue()) == 8, what="eight allocations")
    before = len(calls.read_text().split())
    until(lambda: len(calls.read_text().split()) >= before + 3, what="three more listings")
    moments = map(float, calls.read_text().split())
    assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(moments))


def test_the_files_of_failed_allocations_are_bounded(pq):
    pq.start(queue_file(wrong="partition: nope"))
    pq.submit("true")
    for _ in range(12):
        until(lambda: queue_named(pq, "wrong")["state"] == "paused", what="the pause")
        pq("alloc", "resume", "wrong")
    until(lambda: queue_named(pq, "wrong")["state"] == "paused", what="the pause")
    assert len(pq.allocations()) == 13
    until(lambda: len(list((pq.dir / "allocations").iterdir())) == 10, what="ten folders")


@pytest.mark.slow
def test_a_node_that_fails_what_succeeds_elsewhere_is_left_out(pq, lab):
    # Later on it drops --exclude, as PBS has no such option.
    drop = f'case $word in --exclude=*) [ -e {pq.cwd}/deaf ] && continue; esac; set -- "$@" "$word"'
    wrap(pq, "sbatch", f"for word; do shift; {drop}; done")
    limits = "max_allocations: 2, idle_timeout: 1s"
    pq.write_queues(queue_file(limits, cpu="cpus: 1, exclusive: true"))
    # cn2 waits for cn1's failures, or it could finish the whole job before there are enough.
    script = """
        touch $(uname -n) failures; until [ -e cn1 -a -e cn2 ]; do sleep 0.1; done
        if [ $(uname -n) = cn1 ]; then echo >>failures; exit 1; fi
        until [ $(wc -l <failures) -ge 10 ]; do sleep 0.1; done
    """
    job = pq.submit("--array", "1-40", "--retries", 40, "sh", "-c", script)
    pq("wait", job)
    assert '"worker_set_aside"' in pq("events").stdout
    lab.until_empty()
    assert pq("run", "uname", "-n").stdout != "cn1\n"
    assert ["cn1"] in lab.squeue("%x", "all")

    lab.until_empty()
    (pq.cwd / "deaf").touch()
    # Released after a second, the allocation on cn1 could make way for the next one there.
    pq.write_queues(queue_file("max_allocations: 2", cpu="cpus: 1, exclusive: true"))
    pq("alloc", "load")
    assert pq("run", "uname", "-n").stdout == "cn2\n"
    assert [worker["host"] for worker in pq.json("worker", "list", "--all")][-2] == "cn1"


def test_odd_folders_names_and_tags_stay_text(lab, tmp_path):
    pq = Pq(tmp_path / HOSTILE, lab)
    text = HOSTILE.replace("'", "''")
    pq.write_queues(queue_file(cpu=f"nodes: 2, account: '{text}'"))
    assert pq("run", "--nodes", 2, "--cpus", 1, "--each-node", "pwd").stdout == f"{pq.cwd}\n" * 2
    assert not [*tmp_path.rglob("RAN"), *lab.home.glob("RAN")]
