"""`pq logs` tells attempts apart. Relayed output is in `tests/output/test_relay.py`."""

import subprocess

import pytest

from tests.support import until

SCRIPT = 'echo "out $PQ_TASK_ID.$PQ_ATTEMPT"; echo "err $PQ_ATTEMPT" >&2; [ $PQ_ATTEMPT = 3 ]'


def third_time_lucky(pq, *options):
    job = pq.submit("--retries", 2, *options, "sh", "-c", SCRIPT)
    pq("wait", job)
    return job


def together(pq, *arguments):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "capture_output": False}
    return pq("logs", *arguments, **streams).stdout.splitlines()


def test_default_files(shared):
    job = third_time_lucky(shared)
    assert shared("logs", job).stdout == "out 0.1\nout 0.2\nout 0.3\n"
    assert together(shared, job) == [
        line for n in (1, 2, 3) for line in (f"--- Job {job}, attempt {n} ---", f"out 0.{n}")
    ]
    assert together(shared, job, "--attempt", 3) == ["out 0.3"]
    assert shared.json("logs", job, "--attempt", 2, "--stderr")["text"] == "err 2\n"
    assert "has had 3 attempts" in shared("logs", job, "--attempt", 4, code=2).stderr
    assert "count from 1" in shared("logs", job, "--attempt", 0, code=2).stderr
    assert sorted(each.name for each in shared.cwd.iterdir()) == [f"pq-{job}.err", f"pq-{job}.out"]


@pytest.mark.parametrize("options", [(), ("--stdout", "{task}"), ("--stdout", "{task}.{attempt}")])
def test_arrays(shared, options):
    job = third_time_lucky(shared, "--array", "1-2", *options)
    assert together(shared, job, "--attempt", 2) == ["out 1.2", "out 2.2"]
    assert together(shared, job)[5:8] == ["out 1.3", f"--- Task {job}.2, attempt 1 ---", "out 2.1"]


def test_an_old_error_is_marked_even_if_the_last_attempt_is_silent(shared):
    script = "[ $PQ_TASK_ID$PQ_ATTEMPT = 12 ] || { printf said; [ $PQ_TASK_ID = 2 ]; }"
    job = shared.submit("--retries", 1, "--array", "1-2", "sh", "-c", script)
    shared("wait", job)
    marks = f"--- Task {job}.1, attempt 1 ---", f"--- Other tasks of job {job} ---"
    assert together(shared, job) == [marks[0], "said", marks[1], "said"]


def test_a_file_that_tasks_share(shared):
    job = third_time_lucky(shared, "--array", "1-2", "--stdout", "all")
    assert "put {task} in the path" in shared("logs", job, "--attempt", 1, code=2).stderr
    assert "mixes their attempts" in shared("logs", job).stderr


def test_a_batch_script_s_open_mode(shared):
    jobs = {}
    for mode in ("append", "truncate"):
        (shared.cwd / mode).write_text("older\n")
        header = f"#!/bin/sh\n#SBATCH -o {mode} --open-mode={mode}\n"
        (shared.cwd / "job.sh").write_text(header + SCRIPT)
        jobs[mode] = shared.submit("--retries", 2, "job.sh")
    shared("wait", *jobs.values())
    assert together(shared, jobs["append"], "--attempt", 1) == ["out 0.1", "err 1"]
    assert together(shared, jobs["truncate"], "--attempt", 3) == ["out 0.3", "err 3"]
    assert (
        "=truncate has emptied" in shared("logs", jobs["truncate"], "--attempt", 2, code=2).stderr
    )


def test_a_task_that_empties_its_own_file(shared):
    job = shared.submit("--retries", 1, "sh", "-c", "echo no $PQ_ATTEMPT >/dev/stderr; exit 1")
    shared("wait", job, code=1)
    assert together(shared, job, "--stderr", "--attempt", 2) == ["no 2"]
    assert "is gone" in shared("logs", job, "--stderr", "--attempt", 1, code=2).stderr


def test_following_an_attempt_that_has_yet_to_start(shared):
    script = "echo $PQ_ATTEMPT; until [ -e $PQ_ATTEMPT ]; do sleep 0.05; done; exit 1"
    job = shared.submit("--retries", 2, "sh", "-c", script)
    follower = shared.spawn("logs", job, "-f", "--attempt", 2, stdout=subprocess.PIPE)
    (shared.cwd / "1").touch()
    assert follower.stdout.readline() == "2\n"
    (shared.cwd / "2").touch()
    assert (follower.stdout.read(), follower.wait()) == ("", 0)  # while the third still runs


def test_an_attempt_whose_end_nobody_reported(shared):
    script = "echo $PQ_ATTEMPT; until [ -e go ]; do sleep 0.05; done"
    job = shared.submit("sh", "-c", script)
    until(lambda: shared("logs", job).stdout == "1\n")
    shared("cancel", job)
    shared("retry", job)
    until(lambda: shared("logs", job).stdout == "1\n2\n")
    assert together(shared, job)[0] == f"--- Job {job}, attempts 1 to 2 ---"
    assert "when attempt 2 has ended" in shared("logs", job, "--attempt", 1, code=2).stderr
    (shared.cwd / "go").touch()
    shared("wait", job)
    assert together(shared, job, "--attempt", 1) == ["1"]


def test_a_file_that_another_job_has_written_over(shared):
    job = shared.submit(
        "--retries", 1, "--stdout", "log", "sh", "-c", "echo try $PQ_ATTEMPT; false"
    )
    shared("wait", job, code=1)
    shared("run", "--stdout", "log", "echo", "the longer words of another job")
    for attempt in 1, 2:
        assert "is gone" in shared("logs", job, "--attempt", attempt, code=2).stderr
    assert "attempt" not in shared("logs", job).stderr
