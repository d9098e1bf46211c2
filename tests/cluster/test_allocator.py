"""pq buys what is needed, lets go of the rest, and says what is wrong: on the real Slurm."""

import json
import os
import re
import signal
from datetime import datetime, timezone

import pytest

from tests.cluster.lab import NARROW
from tests.support import until


def queue_file(defaults="", **queues):
    lines = [
        f"defaults: {{backend: slurm, partition: cpu, cpus: 2, walltime: 10m, {defaults}}}",
        "server: {poll_interval: 1s}",
        "queues:",
        *(f"  {name}: {{{keys}}}" for name, keys in queues.items()),
    ]
    return "\n".join(lines)


def seconds(stamp):
    return datetime.fromisoformat(stamp.removesuffix("Z")).replace(tzinfo=timezone.utc).timestamp()


def queue_named(pq, name):
    (queue,) = (queue for queue in pq.json("alloc", "list", "--all") if queue["name"] == name)
    return queue


def in_batch_job(pq, options, script):
    """Runs a shell script as a batch job of the user's own, and returns what it printed."""
    sbatch = ["sbatch", "--parsable", "--output=own.out", "--error=own.err", *options]
    wrapped = f"trap 'touch own.done' EXIT; set -e; {script}"
    pq.run_program(*sbatch, f"--wrap={wrapped}")
    until((pq.cwd / "own.done").exists, what="the batch job's end")
    print((pq.cwd / "own.err").read_text())
    return (pq.cwd / "own.out").read_text()


@pytest.mark.core
def test_a_ten_step_chain_buys_one_allocation(pq, lab):
    pq.write_queues(queue_file(cpu=""))
    job = pq.submit("--cpus", 2, "sh", "-c", "until [ -e go ]; do sleep 0.2; done")
    for _ in range(9):
        job = pq.submit("--cpus", 2, "--after", job, "true")
    (pq.cwd / "go").touch()
    pq("wait", "all")
    assert lab.squeue("%i", "all") == [[pq.task(job)["batch_id"]]]


@pytest.mark.core
def test_cancelling_all_work_empties_a_stuck_queue(pq, lab):
    pq.write_queues(queue_file(stuck="partition: stuck, idle_timeout: 1s"))
    pq.submit("--array", "1-100", "true")
    until(lambda: len(lab.squeue()) == 2, what="max_pending allocations")
    pq("cancel", "all")
    lab.until_empty()
    assert lab.squeue("%T", "all") == [["CANCELLED"]] * 2


def test_a_task_moves_on_to_its_next_queue_after_hedge_after(pq, lab):
    pq.write_queues(
        queue_file("hedge_after: 3s, idle_timeout: 1s", free="", stuck="partition: stuck")
    )
    job = pq.submit("--alloc", "stuck,free", "true")
    pq("wait", job)
    assert pq.task(job)["alloc"] == "free"
    lab.until_empty()
    submitted = dict(lab.squeue("%P %V", "all"))
    assert seconds(submitted["cpu"]) - seconds(submitted["stuck"]) >= 2


def test_a_failing_setup_pauses_after_three_allocations_and_resume_resumes(pq, lab):
    pq.write_queues(queue_file(cpu=f"setup: cat {pq.cwd}/licence"))
    job = pq.submit("true")
    until(lambda: queue_named(pq, "cpu")["state"] == "paused", what="the pause")
    assert len(lab.squeue("%i", "all")) == 3
    assert "licence: No such file or directory" in pq("why", job).stdout
    assert "setup failed on cn" in pq("alloc", "logs", "cpu").stdout

    (pq.cwd / "licence").touch()
    pq("alloc", "resume", "cpu")
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1


@pytest.mark.core
def test_a_rejected_request_pauses_with_slurm_s_words_and_the_next_queue_buys(pq):
    pq.write_queues(queue_file(wrong="constraint: nope", right=""))
    assert pq("run", "printenv", "PQ_ALLOC").stdout == "right\n"
    wrong = queue_named(pq, "wrong")
    assert (wrong["state"], len(wrong["allocations"])) == ("paused", 1)
    assert "Invalid feature specification" in wrong["reason"]


def test_a_frozen_controller_causes_no_duplicate(pq, lab):
    pq.start(queue_file(cpu=""))
    settings = lab.dir / "etc/slurm.conf"
    usual = settings.read_text()
    settings.write_text(f"{usual}MessageTimeout=2\n")  # commands read it anew, and give up sooner
    controller = int(lab("run", "cat", "/run/slurmctld.pid"))
    os.kill(controller, signal.SIGSTOP)
    job = pq.submit("true")
    until(lambda: [a["state"] for a in pq.allocations()] == ["unknown"], what="sbatch's time-out")
    lab("run", "squeue", check=False)  # by its end, the server's listing has failed too
    assert "timed out" in pq("why", job).stdout
    settings.write_text(usual)
    os.kill(controller, signal.SIGCONT)
    pq("wait", job)
    assert len(lab.squeue("%i", "all")) == 1


@pytest.mark.slow
def test_a_checkpointing_task_finishes_across_two_allocations(pq):
    (pq.cwd / "steps.sh").write_text(
        "#!/bin/sh\n"
        "if [ -e checkpoint ]; then echo $PQ_BATCH_ID; exit 0; fi\n"
        "trap 'touch checkpoint; exit 75' USR1\n"
        "echo $PQ_BATCH_ID\n"
        "while true; do sleep 0.2; done\n"
    )
    # Signalled 20 s into an allocation, which then has too little left to take the task again.
    pq.write_queues(queue_file("idle_timeout: 1s", short="partition: short, walltime: 2m"))
    job = pq.submit("--min-time", "2s", "--signal", "USR1@100s", "--max-restarts", 0, "steps.sh")
    pq("wait", job)
    first, second = pq("logs", job).stdout.split()
    assert first != second
    assert pq.task(job)["attempt"] == 2


@pytest.mark.core
@pytest.mark.eight_cpus
def test_init_after_a_refusal_writes_a_file_that_runs_a_gpu_task(pq):
    assert "pq init" in pq("submit", "--gpus", 4, "true", code=2).stderr
    pq("init")
    queues = pq.json("alloc", "check")["queues"]
    gpus = {name: queue["gpus"] for name, queue in queues.items()}
    assert gpus == {"cpu": 0, "gpu": 4, "short": 0}
    assert pq("run", "--gpus", 4, "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0,1,2,3\n"


@pytest.mark.lab(conf=f"{NARROW}\nPartitionName=hour Nodes=cn[1-4] MaxTime=60")
@pytest.mark.core
def test_alloc_test_passes_a_good_queue_and_names_the_fault_of_a_bad_one(pq, lab):
    pq.start(
        queue_file(
            good="partition: gpu, nodes: 2, gpus: 4",
            rejected="partition: nope",
            broken="setup: ls /no/such/module",
            endless="partition: narrow, nodes: [1, 2]",
            huge="nodes: 5, cpus: 1",
            long="partition: hour, walltime: 2h",
            far="partition: hour, walltime: 2h, submit_host: cn1",
        )
    )
    said = pq("alloc", "test", "good").stdout
    assert re.findall(r"^  ([\w ]+): ok: ", said, re.MULTILINE) == [
        *("walltime and sizes", "GPUs", "binding", "scratch", "srun", "MPI")
    ]
    assert "ran an MPI program across 2 nodes" in said
    for name, words in [
        ("rejected", "Invalid partition name"),
        ("broken", "/no/such/module"),
        ("endless", "(?s)With 2 nodes for 10m: .*Take 2 out of `nodes`"),
        ("huge", "With 5 nodes for 10m: "),
        ("long", "With 1 node for 2h: "),
        ("far", "With 1 node for 2h: "),
    ]:
        done = pq("alloc", "test", name, code=1)
        assert re.search(words, done.stdout + done.stderr)
    assert [allocation["id"] for allocation in pq.allocations()] == ["good.1", "broken.1"]
    lab.until_empty()


def test_alloc_test_finds_what_would_break_a_first_real_job(pq, lab):
    (programs := pq.cwd / "bin").mkdir()
    for name, code in {
        "mpirun": 'exec mpirun.mpich "$@"',
        "mpicc": 'exec mpicc.openmpi "$@"',
        "nvidia-smi": "echo 'GPU 0: A100 (UUID: GPU-0)'",
        "sh": 'exec taskset -c 0-1023 /bin/sh "$@"',  # as a tool that binds anew would
    }.items():
        (programs / name).write_text(f"#!/bin/sh\n{code}\n")
        (programs / name).chmod(0o755)
    setup = f"export PATH={programs}:$PATH SCRATCHDIR=/proc SLURM_MPI_TYPE=nonesuch"
    pq.write_queues(
        queue_file(
            broken=f"partition: gpu, nodes: [1, 2], gpus: 2, setup: '{setup}'",
            fewer="partition: gpu, gpus: 4, extra_args: ['--gres=gpu:1']",
        )
    )
    said = pq("alloc", "test", "broken", code=1).stdout
    for line in (
        "GPUs: failed: .* nvidia-smi does not show all of CUDA_VISIBLE_DEVICES=1",
        "binding: failed: .* two tasks of one CPU run on CPUs",
        "scratch: failed: .* SCRATCHDIR=/proc is no folder that you can write to",
        "srun: failed: .*\n.*nonesuch",
        "MPI: failed: .* did not find each other",
    ):
        assert re.search(line, said), said
    assert "offers 1 of the 4 GPUs" in pq("alloc", "test", "fewer", code=1).stdout
    lab.until_empty()
    assert pq.json("jobs") == []


def test_the_report_agrees_with_slurm_s_own_times(pq, lab):
    pq.write_queues(queue_file(gpu="partition: gpu, nodes: 2, gpus: 4, idle_timeout: 2s"))
    job = pq.submit("--nodes", 2, "--cpus", 1, "--gpus", 1, "sleep", 3)
    pq("wait", job)
    until(lambda: [a["state"] for a in pq.allocations()] == ["ended"], what="the release")
    ((start, end),) = lab.squeue("%S %e", "all")
    paid = (seconds(end) - seconds(start)) / 3600
    task = pq.task(job)
    ran = (seconds(task["ended"]) - seconds(task["started"])) / 3600
    (queue,) = pq.json("report")["queues"]
    for hours, total, used in (queue["node_hours"], 2, 1), (queue["gpu_hours"], 8, 2):
        assert hours["paid"] == pytest.approx(total * paid)
        assert hours["used"] == pytest.approx(used * ran, abs=used / 3600)
        assert hours["idle"] == pytest.approx(hours["paid"] - hours["used"])


@pytest.mark.core
def test_nothing_of_the_batch_job_that_holds_the_server_leaks_into_allocations(pq):
    setup = f"setup: env >{pq.cwd}/$HOSTNAME.env"
    pq.write_queues(queue_file(two=f"nodes: 2, mem: 1G, {setup}"))
    options = ["--partition=gpu", "--gres=gpu:1", "--ntasks=1", "--mem-per-cpu=777"]
    script = (
        "export SBATCH_GRES=gpu:1 SQUEUE_PARTITION=gpu; pq run --nodes 2 --cpus 2 srun uname -n"
    )
    assert sorted(in_batch_job(pq, options, script).split()) == ["cn1", "cn1", "cn2", "cn2"]
    seen = dict(line.partition("=")[::2] for line in (pq.cwd / "cn2.env").read_text().splitlines())
    assert not seen.keys() & {"SLURM_MEM_PER_CPU", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"}
    assert (seen["SLURM_JOB_PARTITION"], seen["SLURM_NTASKS"]) == ("cpu", "2")


def test_without_a_file_local_is_all_of_the_user_s_own_allocation(pq, lab):
    options = ["--partition=gpu", "--nodes=2", "--ntasks=3", "--gres=gpu:2", "--time=10"]
    script = (
        "pq run --nodes 2 --cpus 1 --gpus 2 --ranks-per-node 1 --each-node true >&2; "
        "pq submit --nodes 3 true || pq submit --time 11m true || pq worker list --json; "
        "pq server stop"
    )
    workers = json.loads(in_batch_job(pq, options, script))
    offers = sorted((w["host"], w["cpus"], w["gpus"], w["batch_id"]) for w in workers)
    assert offers == [("gn1", 2, 2, "1"), ("gn2", 1, 2, "1")]
    assert [w["mem"] for w in workers] == [2 << 30] * 2  # what the smaller node was granted
    assert lab.squeue("%i", "all") == [["1"]]


def test_a_server_that_outlives_salloc_says_so(pq):
    pq.run_program("salloc", "--nodes=1", "pq", "server", "start")
    job = pq.submit("true")
    until(lambda: "pq server restart" in pq("why", job).stdout, what="the explanation")
