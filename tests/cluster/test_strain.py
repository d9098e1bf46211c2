"""Hung mounts, full disks and limits hold work back, and fail none of it."""

import pytest

from tests.cluster.mounts import full, hung
from tests.support import until

BY_HAND = "queues: {}\nserver: {worker_timeout: 8s}"
QUEUE = "queues: {q: {backend: slurm, partition: cpu, walltime: 10m, %s}}\n"
SERVER = "server: {poll_interval: 1s, worker_timeout: 8s}"
pytestmark = pytest.mark.eight_cpus


def warnings(pq):
    return " ".join(pq.json("status")["warnings"])


def limited_worker(pq, processes, cpus):
    """In a user namespace of its own, the limit counts no other test's processes."""
    limits = ("unshare", "--map-current-user", "prlimit", f"--nproc={processes}")
    pq.spawn_program(*limits, "pq", "worker", "start", "--cpus", cpus, "--gpus", 0, host="cn1")
    until(lambda: pq.json("worker", "list"))


@pytest.mark.slow
def test_a_hung_mount_holds_up_only_the_tasks_that_need_it(pq, lab):
    pq.start(BY_HAND)
    folder = pq.cwd / "mount"
    folder.mkdir()
    (folder / "input").touch()
    (folder / "program").symlink_to("/bin/true")
    pq.worker("--cpus", 6, "--gpus", 0, host="cn1")
    with hung(lab, "cn1", folder):
        ways = [("--cwd", folder), ("--stdout", folder / "out"), ("--stdin", folder / "input")]
        jobs = [pq.submit("--time", "5s", "--max-restarts", 0, *way, "true") for way in ways]
        jobs.append(pq.submit(folder / "program"))
        canceled = pq.submit(folder / "program")
        for job in (*jobs, canceled):
            until(lambda job=job: f"Cannot reach {folder}" in pq("why", job).stdout)
        pq("cancel", canceled)
        assert pq("run", "--array", "1-20", "echo", "fine").stdout == "fine\n" * 20
        assert pq("run", "--time", "1s", "sleep", 100, code=None).returncode
        # They give their CPUs back, and go on waiting.
        assert pq("run", "--cpus", 6, "echo", "fine").stdout == "fine\n"
        assert str(folder) in warnings(pq) and str(folder) in pq("why", jobs[0]).stdout
    pq("wait", *jobs)
    assert {pq.task(job)["attempt"] for job in jobs} == {1}
    assert '"worker_gone"' not in pq("events").stdout


@pytest.mark.parametrize("output", [(), ("--stdout", "{task}.out")], ids=["packed", "plain"])
def test_a_full_disk_holds_an_array_back_until_there_is_room(disk, pq, output):
    pq.start(BY_HAND)
    pq.worker("--cpus", 4, "--gpus", 0)
    body = f"until [ -e {pq.cwd}/go ]; do sleep 0.1; done; /bin/echo {'x' * 5000}"
    job = pq.submit("--array", "1-60", "--cwd", disk, *output, "sh", "-c", body)
    until(lambda: len([*disk.rglob("*.index"), *disk.glob("*.out")]) == (5 if output else 1))
    with full(disk):
        (pq.cwd / "go").touch()
        until(lambda: "No space left" in pq("why", job).stdout and "No space left" in warnings(pq))
    pq("wait", job)
    assert pq("logs", job).stdout == f"{'x' * 5000}\n" * 60
    if not output:  # pq holds what it has captured, so nothing runs twice
        assert {task["attempt"] for task in pq.json("tasks", job)} == {1}


def test_tasks_wait_for_a_process_limit_and_the_worker_outlives_it(pq):
    pq.start(BY_HAND)
    limited_worker(pq, 40, 64)
    job = pq.submit("--array", "1-64", "sleep", 6)
    until(lambda: "ulimit -u" in pq("why", job).stdout)
    pq("server", "restart")
    pq("wait", job)
    assert {task["attempt"] for task in pq.json("tasks", job)} == {1}


def test_a_task_that_cannot_fork_for_the_sake_of_others_runs_again(pq):
    pq.start(BY_HAND)
    limited_worker(pq, 60, 2)
    greedy = """\
import os, threading, time
while not os.path.exists("enough"):
    try:
        if os.path.exists("waiting"):
            threading.Thread(target=time.sleep, args=(300,), daemon=True).start()
    except RuntimeError:
        open("full", "w").close()
        time.sleep(0.1)
"""
    pq.submit("python", "-c", greedy)
    job = pq.submit(
        "sh", "-c", ": >waiting; until [ -e full ]; do :; done; /bin/true; /bin/echo done"
    )
    until(lambda: "ulimit -u" in pq("why", job).stdout)
    (pq.cwd / "enough").touch()
    pq("wait", job)
    assert pq("logs", job).stdout == "done\n"


@pytest.mark.core
@pytest.mark.lab(conf="MaxStepCount=8", LAB_ACCT="1")
def test_an_allocation_that_has_used_its_steps_is_replaced(pq):
    pq.write_queues(QUEUE % "cpus: 4, max_allocations: 1" + SERVER)
    # The script hides the failure, and would end with 0.
    hiding = "srun touch $PQ_TASK_ID.done 2>/dev/null; true"
    pq("wait", pq.submit("--array", "1-10", "sh", "-c", hiding))
    assert len(list(pq.cwd.glob("*.done"))) == 10
    assert "steps" in pq.allocations()[0]["reason"]


def test_without_a_server_a_multi_node_allocation_leaves_when_idle(pq, lab):
    pq.write_queues(QUEUE % "cpus: 1, nodes: 2, idle_timeout: 2s" + SERVER)
    job = pq.submit(
        "--nodes", 2, "sh", "-c", "touch up; until [ -e go ]; do sleep 0.1; done; exit 7"
    )
    until((pq.cwd / "up").exists)
    pq.kill_server()
    (pq.cwd / "go").touch()
    lab.until_empty()
    pq("server", "start")
    pq("wait", job, code=None)
    assert [pq.task(job)[key] for key in ("exit_code", "attempt")] == [7, 1]


def test_an_allocation_that_is_cut_off_for_a_while_keeps_its_multi_node_task(pq, lab):
    pq.write_queues(QUEUE % "cpus: 1, nodes: 2, max_allocations: 1" + SERVER.replace("8s", "15s"))
    body = "echo $PQ_ATTEMPT >>log; until [ -e go ]; do sleep 0.1; done"
    job = pq.submit("--nodes", 2, "sh", "-c", body)
    until((pq.cwd / "log").exists)
    hosts = pq.task(job)["nodes"]
    for host in hosts:
        lab("cut", host)
    pq.until_state(job, "waiting")
    for host in hosts:
        lab("heal", host)
    pq.until_state(job, "running")
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert (pq.cwd / "log").read_text() == "1\n"
