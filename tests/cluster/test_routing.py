"""Each task lands where it belongs, and pq buys only what can run it."""

import subprocess

import pytest

from tests.support import until

QUEUES = """\
defaults: {backend: slurm, partition: cpu, cpus: 2, walltime: 10m, idle_timeout: 2s}
queues:
  cpu: {nodes: 1, tags: plain}
  two: {nodes: 2}
  four: {nodes: 4}
  gpu: {partition: gpu, nodes: [1, 2], gpus: 4, tags: a100}
server: {poll_interval: 1s}
"""
LARGE_QUEUES = QUEUES.replace("cpus: 2", "cpus: 8")

HELLO = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int rank, size;
    char host[64];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    gethostname(host, sizeof host);
    printf("%d of %d on %s\n", rank, size, host);
    return MPI_Finalize();
}
"""

# Runs until a file named by its argument exists.
HELD = ("sh", "-c", 'until [ -e "$0" ]; do sleep 0.2; done')


def bought(lab):
    """The partition and node count of every job that Slurm has seen."""
    return sorted((name, int(nodes)) for name, nodes in lab.squeue("%P %D", "all"))


@pytest.mark.core
@pytest.mark.eight_cpus
def test_one_mpi_world_spans_the_gpu_nodes_and_slurm_s_queue_empties(pq, lab):
    compile_hello = ["mpicc.openmpi", "-x", "c", "-", "-o", pq.cwd / "hello"]
    subprocess.run(compile_hello, input=HELLO, text=True, check=True)
    pq.write_queues(LARGE_QUEUES)
    script = "mpirun --hostfile $PQ_HOSTFILE ./hello"
    for count, options in enumerate([("--alloc", "gpu"), ("--gpus", 4)], 1):
        job = pq.submit(*options, "--nodes", 2, "--", "sh", "-c", script)
        pq("wait", job)
        task = pq.task(job)
        assert (task["alloc"], sorted(task["nodes"])) == ("gpu", ["gn1", "gn2"])
        assert sorted(pq("logs", job).stdout.splitlines()) == [
            f"{rank} of 8 on {task['nodes'][rank // 4]}" for rank in range(8)
        ]
        lab.until_empty()
        assert bought(lab) == [("gpu", 2)] * count


@pytest.mark.core
def test_small_and_wide_tasks_each_keep_to_their_own_queue(pq, lab):
    pq.write_queues(QUEUES)
    jobs = {
        "four": pq.submit("--nodes", 4, "--array", "1-2", "true"),
        "two": pq.submit("--nodes", 2, "--array", "1-2", "true"),
        "cpu": pq.submit("--array", "1-12", "true"),
    }
    pq("wait", "all")
    sizes = {batch_id: int(nodes) for batch_id, nodes in lab.squeue("%i %D", "all")}
    for (queue, job), size in zip(jobs.items(), (4, 2, 1), strict=True):
        tasks = pq.json("tasks", job)
        landed = {(t["alloc"], len(set(t["nodes"])), sizes[t["batch_id"]]) for t in tasks}
        assert landed == {(queue, size, size)}
    lab.until_empty()


@pytest.mark.core
def test_a_pending_two_node_task_never_buys_a_single_node(pq, lab):
    pq.write_queues(
        "defaults: {backend: slurm, cpus: 2, walltime: 10m, hedge_after: 1s}\n"
        "queues:\n"
        "  cpu: {partition: cpu}\n"
        "  two: {partition: stuck, nodes: [1, 2]}\n"
        "  also: {partition: stuck, nodes: 2}\n"
        "server: {poll_interval: 1s}\n"
    )
    job = pq.submit("--nodes", 2, "true")
    # The second purchase shows that pq has given up on waiting for the first.
    until(lambda: len(lab.squeue()) > 1, what="the hedge")
    until(lambda: pq("why", job).stdout.count("PartitionDown") >= 2, what="Slurm's reasons")
    assert bought(lab) == [("stuck", 2)] * 2


@pytest.mark.eight_cpus
def test_ten_jobs_from_ten_processes_keep_their_own_requests(pq):
    pq.write_queues(LARGE_QUEUES)
    wishes = [("a100" if n % 2 else "plain", n % 4 + 1) for n in range(10)]
    submits = [
        pq.spawn("submit", "--tag", tag, "--cpus", n, "printenv", "PQ_CPUS", stdout=subprocess.PIPE)
        for tag, n in wishes
    ]
    jobs = [int(submit.communicate()[0]) for submit in submits]
    assert sorted(jobs) == list(range(1, 11))
    pq("wait", "all")
    for job, (tag, cpus) in zip(jobs, wishes, strict=True):
        task = pq.task(job)
        expected = ("gpu", "gn") if tag == "a100" else ("cpu", "cn")
        assert (task["alloc"], task["nodes"][0][:2]) == expected
        assert pq("logs", job).stdout == f"{cpus}\n"


def test_what_no_queue_can_run_is_refused_and_slurm_is_never_called(pq, lab):
    pq.write_queues(QUEUES)
    for options, reasons in [
        (("--nodes", 3, "--gpus", 1), ["node", "node", "GPU", "node"]),
        (("--time", "11m"), ["walltime"] * 4),
    ]:
        done = pq("submit", *options, "true", code=2)
        lines = [line.strip() for line in done.stderr.splitlines()]
        for queue, reason in zip(("cpu", "two", "four", "gpu"), reasons, strict=True):
            assert any(line.startswith(f"{queue}:") and reason in line for line in lines), lines
        assert done.stdout == ""
    unknown = pq("submit", "--alloc", "gpus", "true", code=2).stderr
    assert all(word in unknown for word in ("gpus", "cpu", "two", "four", "'gpu'")), unknown
    assert pq.json("jobs") == []
    assert "REQUEST_SUBMIT_BATCH_JOB" not in lab("run", "sdiag")


def test_two_workers_by_hand_share_the_work_and_one_takes_over(pq, lab):
    pq.start("queues: {}\nserver: {worker_timeout: 8s}")
    pq.worker("--cpus", 2, "--gpus", 2, host="gn1")
    both = pq.submit("--nodes", 2, "--cpus", 1, "true")
    pq("run", "true")
    assert pq.task(both)["state"] == "waiting"
    pq.worker("--cpus", 2, "--gpus", 2, host="gn2")
    pq("wait", both)
    assert sorted(pq.task(both)["nodes"]) == ["gn1", "gn2"]

    one_gpu = pq.submit("--gpus", 1, *HELD, "first")
    pq.until_state(one_gpu, "running")
    two_gpus = pq.submit("--gpus", 2, *HELD, "second")
    pq.until_state(two_gpus, "running")
    (survivor,), (victim,) = pq.task(one_gpu)["nodes"], pq.task(two_gpus)["nodes"]
    assert survivor != victim

    lab("kill-node", victim)
    (pq.cwd / "first").touch()
    (pq.cwd / "second").touch()
    pq("wait", "all")
    moved = pq.task(two_gpus)
    assert (moved["nodes"], moved["attempt"]) == ([survivor], 2)


def test_eight_nameless_workers_on_one_host_and_one_with_two_names(pq):
    pq.start()
    for gpu in range(8):
        pq.spawn("worker", "start", "--cpus", 1, "--gpu-ids", gpu, host="cn1")
    until(lambda: len(pq.json("worker", "list")) == 8, what="eight workers")
    # Each task waits for the other seven, so all run at once.
    script = "touch gpu$CUDA_VISIBLE_DEVICES; until [ $(ls gpu* | wc -l) = 8 ]; do sleep 0.2; done"
    pq("run", "--gpus", 1, "--array", "1-8", "sh", "-c", script)
    assert sorted(path.name for path in pq.cwd.glob("gpu*")) == [f"gpu{n}" for n in range(8)]

    pq.worker("--cpus", 1, "--alloc", "red", "--alloc", "blue", host="cn2")
    for name in ("red", "blue"):
        shown = pq("run", "--alloc", name, "sh", "-c", "echo $PQ_ALLOC $(uname -n)").stdout
        assert shown == f"{name} cn2\n"
