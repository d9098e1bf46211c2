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
