"""A slow file system delays a task's start, and nothing else."""

from tests.benchmarks.slow_files import slow_environment

IMPATIENT = "queues: {}\nserver: {worker_timeout: 6s}"


def test_the_time_limit_counts_from_the_start_of_the_process(pq, tmp_path):
    pq.start(IMPATIENT)
    pq.worker("--cpus", 1, env=slow_environment(pq.cwd, 1500, tmp_path))
    job = pq.submit("--time", "5s", "sleep", 1)
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1


def test_launches_go_side_by_side_and_the_worker_is_heard_meanwhile(pq, tmp_path):
    pq.start(IMPATIENT)
    pq.worker("--cpus", 48, env=slow_environment(pq.cwd, 300, tmp_path))
    # One after another, the starts would take a minute and a half, and the first would time out.
    meeting = "touch here/$PQ_TASK_ID; until set -- here/*; [ $# = 48 ]; do sleep 1; done; echo met"
    (pq.cwd / "here").mkdir()
    files = ("--stdout", "o/{task}.out", "--stderr", "o/{task}.err")
    job = pq.submit("--array", "1-48", "--time", "40s", *files, "sh", "-c", meeting)
    pq("wait", job)
    assert {task["attempt"] for task in pq.json("tasks", job)} == {1}
    assert pq("logs", job).stdout == "met\n" * 48
    assert '"worker_gone"' not in pq("events").stdout


def test_tasks_that_start_together_each_get_their_own_folder_and_umask(pq, tmp_path):
    pq.start()
    pq.worker("--cpus", 16, env=slow_environment(pq.cwd, 20, tmp_path))
    for task in range(40):
        (pq.cwd / str(task)).mkdir()
    options = ("--array", "0-39", "--cwd", "{task}", "--stdout", "out{job}")
    masks = {
        pq.submit(*options, "--max-parallel", 8, "sh", "-c", "umask; pwd -P", umask=mask): mask
        for mask in (0o077, 0o002)
    }
    pq("wait", "all")
    for job, mask in masks.items():
        for folder in (pq.cwd / str(task) for task in range(40)):
            assert (folder / f"out{job}").read_text() == f"{mask:04o}\n{folder}\n"
            assert (folder / f"out{job}").stat().st_mode & 0o777 == 0o666 & ~mask


def test_tasks_that_start_together_each_get_their_own_limits(pq, tmp_path):
    pq.start()
    pq.worker("--cpus", 12, env=slow_environment(pq.cwd, 20, tmp_path))
    program = """\
import resource
from pilot import Client
with Client() as pq:
    for number in range(24):
        resource.setrlimit(resource.RLIMIT_CORE, (number % 3 * 4096, -1))
        resource.setrlimit(resource.RLIMIT_NOFILE, (300 + number, 1000))
        pq.submit(["bash", "-c", "echo $(ulimit -Sc) $(ulimit -Sn)"], after=[1])
"""
    pq.submit("sh", "-c", "until [ -e go ]; do sleep 0.1; done")
    pq.run_program("python", "-c", program)
    (pq.cwd / "go").touch()
    pq("wait", "all")
    printed = [(pq.cwd / f"pq-{number + 2}.out").read_text().split() for number in range(24)]
    assert [int(files) for _, files in printed] == list(range(300, 324))
    assert [int(core) for core, _ in printed[1::3] + printed[2::3]] == [4] * 8 + [8] * 8


def test_output_from_another_node_keeps_its_place_and_follows_a_rename(pq, tmp_path):
    pq.start()
    for _ in range(2):
        pq.worker("--cpus", 1, env=slow_environment(pq.cwd, 20, tmp_path))
    there = "$HYDRA_LAUNCHER_EXEC 127.77.0.1 echo"
    script = f"echo 1; {there} 2; echo 3; mv out moved; {there} 4; echo 5"
    pq("wait", pq.submit("--nodes", 2, "--stdout", "out", "sh", "-c", script))
    assert (pq.cwd / "moved").read_text().split() == list("12345")


def test_calls_that_are_canceled_or_die_amid_slow_output_free_their_slots(pq, tmp_path):
    pq.start()
    pq.worker("--cpus", 8, env=slow_environment(pq.cwd, 30, tmp_path))
    program = """\
import subprocess
from concurrent.futures import wait
from pilot import Client
with Client() as pq:
    with pq.executor(stdout="calls/{task}") as pool:
        futures = [pool.submit(print, number) for number in range(400)]
        futures[30].result()
        subprocess.run(["pq", "cancel", "all"], check=True)
        wait(futures)
    with pq.executor(env={"PYTHONHOME": "/missing"}) as pool:
        assert pool.submit(print).exception()
"""
    pq.run_program("python", "-c", program)
    assert "Fatal Python error" in pq("logs", "last", "--stderr").stdout
    pq("run", "--cpus", 8, "true")
