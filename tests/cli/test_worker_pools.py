"""A real worker with pools."""

import os

import pytest

from pilot.hardware.cpus import cores

SHOW = "echo $PQ_ALLOC $CUDA_VISIBLE_DEVICES $(grep Cpus_allowed_list /proc/self/status | cut -f2)"


@pytest.mark.skipif(len(cores()) < 2, reason="needs two cores")
def test_tasks_see_only_their_pool_also_across_a_restart(pq):
    hers, his = (core.threads[0] for core in cores()[:2])
    (pq.cwd / "worker.yaml").write_text(
        f"cpu-ids: [{hers}, {his}]\ngpus: 2\npools:\n"
        f"  alice: {{gpu_ids: [0, 1], cpu_ids: {hers}}}\n"
        f"  bob: {{gpu_ids: 2-7, cpu_ids: {his}}}\n"
        "  shared: {}\n"
    )
    pq.start()
    refusal = pq("worker", "start", "--config", "worker.yaml", "--gpu-ids", "0-1", code=2).stderr
    assert "worker.yaml, line 5: gpu_ids of pool 'bob': the worker has no GPU 2" in refusal
    pq.worker("--config", "worker.yaml", "--gpu-ids", "0-7", env={"CUDA_VISIBLE_DEVICES": "0"})

    def seen(*options):
        return pq("run", *options, "sh", "-c", SHOW).stdout.split()

    assert seen("--alloc", "bob", "--nodes", 1) == ["bob", "2,3,4,5,6,7", str(his)]
    os.mkfifo(pq.cwd / "gate")
    held = pq.submit("--alloc", "alice", "--gpus", 1, "cat", "gate")
    pq.until_state(held, "running")
    pq("server", "restart")
    assert seen("--alloc", "shared", "--gpus", 4, "--cpus", 1) == ["shared", "1,2,3,4", str(his)]
    (worker,) = pq.json("worker", "list")
    assert worker["pools"]["alice"] == {
        **{"cpus": 1, "cpu_ids": [hers], "gpus": 2, "gpu_ids": ["0", "1"]},
        **{"tasks": 1, "cpus_used": 1, "gpus_used": 1},
    }
    table = " ".join(pq("worker", "list").stdout.replace(" - ", " ").split())
    assert f"pool alice 1 1/1 1/2 GPUs 0,1; CPU {hers}" in table
    (pq.cwd / "gate").write_text("")
    pq("wait", held)
    assert pq.task(held)["attempt"] == 1
