"""Every kind of trouble at once, from a seed: nothing is lost, and no healthy task fails.

`PQ_TEST_CHAOS="SEED SECONDS"` chooses another run.
"""

import contextlib
import os
import random
import signal
import time

import pytest

from tests.benchmarks.slow_files import slow_environment
from tests.cluster.mounts import full, hung
from tests.support import until

SEED, SECONDS = map(int, os.environ.get("PQ_TEST_CHAOS", "1 20").split())
NODES = ("cn1", "cn2", "cn3", "cn4")
QUEUES = """\
server: {{poll_interval: 2s, worker_timeout: 12s}}
defaults:
  backend: slurm
  partition: cpu
  cpus: 4
  exclusive: true
  walltime: 30m
  idle_timeout: 5s
  pq_command: {command}
queues: {{one: {{max_allocations: 2}}, two: {{nodes: 2, max_allocations: 1}}}}
"""
# Workers find the work folder slow, have few processes, and on cn2 a date that is an hour ahead.
WORKER = """\
#!/bin/bash
export {slow}
[[ $(uname -n) == cn2 ]] && skew=(env FAKETIME_DONT_FAKE_MONOTONIC=1 faketime -m -f +1h)
exec unshare --map-current-user prlimit --nproc=150 "${{skew[@]}}" pq "$@"
"""
BODY = """
[ -e "$1/bad-$(uname -n)" ] && [ "$3" = exposed ] && exit 1
echo "$PQ_JOB_ID $PQ_TASK_ID $PQ_ATTEMPT" >>"$1/starts"
$4 sleep "$2" && /bin/echo "done $PQ_TASK_ID $PQ_ATTEMPT"
"""
HOG = """\
import threading, time
for _ in range(200):
    try:
        threading.Thread(target=time.sleep, args=(6,)).start()
    except RuntimeError:
        break
"""


class Chaos:
    def __init__(self, pq, lab, disk):
        self.pq, self.lab, self.dice = pq, lab, random.Random(SEED)
        self.disk, self.mount = disk, pq.cwd / "mount"
        self.sizes = {}  # of the acknowledged jobs

    def submit(self, *options, tasks=None, seconds=None, exposed="", launcher=""):
        tasks = tasks or self.dice.randint(2, 8)
        seconds = seconds or self.dice.choice((0.05, 0.5, 3))
        words = ("sh", "-c", BODY, "body", self.pq.cwd, seconds, exposed, launcher)
        # An srun that starts as Slurm suspends its job asks again only after two minutes.
        options = ("--array", f"1-{tasks}", "--max-restarts", 50, "--time", "200s", *options)
        job = self.pq.submit(*options, *words)
        assert job not in self.sizes, "an id was given twice"
        self.sizes[job] = tasks
        return job

    def work(self):
        first = self.submit(launcher=self.dice.choice(("", "srun")))
        self.submit(*self.dice.choice([("--after", first), ("--nodes", 2, "--cpus", 1)]), tasks=2)

    def workers(self):
        return [each for each in self.pq.json("worker", "list") if each["state"] == "running"]

    def kill_the_server(self):
        self.pq.kill_server()
        time.sleep(self.dice.uniform(0, 2))
        self.pq("server", "start")

    def kill_a_worker(self):
        for worker in self.workers()[:1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker["pid"], signal.SIGKILL)

    def cut_a_node(self):
        node = self.dice.choice(NODES)
        self.lab("cut", node)
        self.kill_the_server()
        time.sleep(self.dice.choice((3, 14)))
        self.lab("heal", node)

    def suspend_an_allocation(self):
        for (batch_id,) in self.lab.squeue("%i", "R")[:1]:
            self.lab("run", "scontrol", "suspend", batch_id, check=False)
            time.sleep(5)
            self.lab("run", "scontrol", "resume", batch_id, check=False)

    def fill_the_disk(self):
        with full(self.disk):
            self.submit("--cwd", self.disk)
            self.submit("--stdout", self.disk / "{job}.{task}")
            time.sleep(4)

    def hang_a_mount(self):
        with contextlib.ExitStack() as mounts:
            for node in NODES:
                mounts.enter_context(hung(self.lab, node, self.mount))
            self.submit("--stdin", self.mount / "input", tasks=2)
            time.sleep(5)

    def use_up_processes(self):
        self.pq.submit("--max-restarts", 50, "--priority", 1, "python", "-c", HOG)

    def spoil_a_node(self):
        """A bad node can be told from a bad job only beside a sound one, so this waits for that."""
        job = self.submit("--alloc", "one", tasks=60, seconds=2, exposed="exposed")

        def two_hosts():
            running = self.pq.json("tasks", job, "--state", "running")
            hosts = sorted({task["nodes"][0] for task in running})
            return hosts if len(hosts) == 2 else None

        (self.pq.cwd / f"bad-{until(two_hosts)[0]}").touch()
        self.kill_the_server()


@pytest.mark.slow
@pytest.mark.eight_cpus
@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.lab(conf="MaxStepCount=15")
def test_chaos_loses_nothing_and_fails_no_healthy_task(disk, pq, lab):
    chaos = Chaos(pq, lab, disk)
    chaos.mount.mkdir()
    (chaos.mount / "input").touch()
    slow = " ".join(map("=".join, slow_environment(pq.cwd, 20, pq.cwd.parent).items()))
    (command := pq.cwd.parent / "strained-pq").write_text(WORKER.format(slow=slow))
    command.chmod(0o755)
    pq.start(QUEUES.format(command=command))

    faults = [
        *(chaos.kill_the_server, chaos.kill_a_worker, chaos.cut_a_node, chaos.fill_the_disk),
        *(chaos.suspend_an_allocation, chaos.hang_a_mount, chaos.use_up_processes),
    ]
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        for fault in chaos.dice.sample(faults, len(faults)):
            chaos.work()
            until(chaos.workers, 200)
            fault()
    pq("wait", "all", timeout=400)
    chaos.spoil_a_node()
    pq("wait", "all", timeout=400)

    starts = (pq.cwd / "starts").read_text().splitlines()
    assert len(starts) == len(set(starts)), "an attempt ran twice"
    for job, size in chaos.sizes.items():
        tasks, printed = pq.json("tasks", job), pq("logs", job).stdout
        assert [task["state"] for task in tasks] == ["finished"] * size
        assert all(f"done {task['task']} {task['attempt']}\n" in printed for task in tasks), job
    assert "Traceback" not in (pq.dir / "server.log").read_text()
    assert not [log for log in pq.dir.glob("allocations/*/log") if "Traceback" in log.read_text()]
    lab.until_empty()
