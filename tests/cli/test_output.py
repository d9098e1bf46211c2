import subprocess

import psutil

from tests.cli.helpers import HOSTILE, gated


def test_one_task_writes_two_files(shared):
    job = shared.submit("sh", "-c", "echo out; echo err >&2")
    shared("wait", job)
    assert (shared.cwd / f"pq-{job}.out").read_text() == shared("logs", job).stdout == "out\n"
    assert (shared.cwd / f"pq-{job}.err").read_text() == "err\n"
    assert shared.json("logs", job, "--stderr")["text"] == "err\n"


def test_an_array_leaves_few_files_and_keeps_every_byte(shared):
    job = shared.submit("--array", "1-300", "printf", r"%s\0\377\r", "{task}")
    shared("wait", job)
    assert len([path for path in shared.cwd.rglob("*") if path.is_file()]) <= 4
    assert shared("logs", f"{job}.217", text=False).stdout == b"217\0\xff\r"
    whole = b"".join(b"%d\0\xff\r" % task for task in range(1, 301))
    assert shared("logs", job, text=False).stdout == whole
    assert "no task 301" in shared("logs", f"{job}.301", code=2).stderr


def test_follow_is_live_and_ends_with_the_task(shared):
    script = "echo early; while [ ! -e go ]; do sleep 0.05; done; printf late"
    job = shared.submit("--array", "1-2", "sh", "-c", script)
    follower = shared.spawn("logs", f"{job}.2", "--follow", stdout=subprocess.PIPE)
    assert follower.stdout.readline() == "early\n"
    (shared.cwd / "go").touch()
    assert follower.stdout.read() == "late"
    assert follower.wait() == 0


def test_much_output_does_not_grow_the_worker(shared):
    worker = psutil.Process(shared.json("worker", "list")[0]["pid"])

    def peak():
        with open(f"/proc/{worker.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    size, before = 300 << 20, peak()
    job = shared.submit("--array", "1", "head", "-c", size, "/dev/zero")
    shared("wait", job)
    assert peak() - before < size / 10
    command = f"pq logs {job}.1 | wc -c; rm -r pq-{job}"
    counted = subprocess.check_output(command, shell=True, env=shared.env, cwd=shared.cwd)
    assert int(counted) == size


def test_paths_take_placeholders_and_stay_text(shared):
    job = shared.submit(
        *("--array", "4-5", "--name", "x y", "--stderr", "none"),
        *("--stdout", "$(touch pwned)/{name}.{task}.{attempt}", "echo", "{task}"),
    )
    shared("wait", job)
    assert (shared.cwd / "$(touch pwned)" / "x y.5.1").read_text() == "5\n"
    assert shared("logs", job).stdout == "4\n5\n"
    assert "not kept" in shared("logs", job, "--stderr").stderr
    assert [path.name for path in shared.cwd.iterdir()] == ["$(touch pwned)"]


def test_head_is_quiet(shared):
    job = shared.submit(
        "--array", "1-20000", "--name", HOSTILE, "--tag", "none", "--no-check", "true"
    )
    waiting = shared.submit("--after", job, *gated("go"))
    script = f"""
        pq run seq 200000 | head -1
        pq logs last | head -1
        pq tasks {job} | head -1
        pq tasks {job} --json | head -1
        pq why {waiting} | true
    """
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        env=shared.env,
        cwd=shared.cwd,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["1", "1", "TASK", "["]
