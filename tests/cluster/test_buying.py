"""Nothing waits beside what pq has paid for: on the real Slurm, with accounting."""

import pytest

from tests.cluster.test_allocator import queue_file
from tests.support import until

pytestmark = pytest.mark.lab(LAB_ACCT="1")


def test_idle_nodes_are_lent_within_their_queue_and_given_up_for_a_wider_task(pq):
    queues = {"two": "nodes: [1, 2]", "four": "nodes: 4", "gpu": "partition: gpu, gpus: 1"}
    pq.write_queues(queue_file("idle_timeout: 9m", **queues))
    pq("run", "--gpus", 1, "true")
    pq("run", "--alloc", "two", "--nodes", 2, "true")
    pq("run", "--alloc", "two", "true")
    assert [each["id"] for each in pq.allocations()] == ["two.1", "gpu.1"]
    pq("run", "--nodes", 4, "true")
    two, _, gpu = pq.allocations()
    assert "kept four.1 from starting" in two["reason"]
    assert gpu["state"] == "running"


def test_the_next_step_s_allocation_starts_while_the_step_before_runs(pq):
    pq.write_queues(queue_file("buy_ahead: 5m", cpu="", gpu="partition: gpu, gpus: 1"))
    first = pq.submit("--time", "100s", "sh", "-c", "until [ -e go ]; do sleep 0.2; done")
    second = pq.submit("--after", first, "--gpus", 1, "true")
    until(lambda: [each["workers"] for each in pq.allocations()] == [1, 1], what="both")
    assert pq.task(second)["state"] == "waiting"
    (pq.cwd / "go").touch()
    pq("wait", second)
    assert len(pq.allocations()) == 2


def test_why_names_the_address_that_workers_cannot_reach(pq):
    pq.write_queues(queue_file(cpu="").replace("server: {", "server: {host: 127.0.0.1, "))
    job = pq.submit("true")
    until(lambda: "127.0.0.1" in pq("why", job).stdout, what="the address")
    assert "`host`" in pq("why", job).stdout
