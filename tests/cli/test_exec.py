"""`pq exec`, on pipes and on real terminals."""

import hashlib
import os
import resource
import shutil
import signal
from subprocess import DEVNULL, PIPE

import psutil
import pytest

from pilot import Client
from tests.cli.console import Console
from tests.cli.helpers import gated, until_counts
from tests.support import has_ended, until

SURROUNDINGS = (
    "pwd; umask; ulimit -Sn; grep Cpus_allowed_list /proc/self/status; env | grep -v '^_=' | sort"
)
# Each of these prints its process id, and would outlive a mere hang-up or SIGTERM.
ESCAPERS = """
    for way in setsid nohup; do
        $way sh -c 'trap "" TERM HUP; echo $$ >> escaped; exec sleep 600' >/dev/null 2>&1 &
    done
    until [ "$(cat escaped 2>/dev/null | wc -l)" = 2 ]; do sleep 0.02; done; cat escaped
"""


def running(pq, *options, then="true"):
    job = pq.submit(*options, "--", *gated("gate", then))
    pq.until_state(job, "running")
    return job


def sleeper(pq, job):
    """A client whose command has started, and that command's process id."""
    client = pq.spawn(
        "exec", job, "sh", "-c", "echo $$; exec sleep 600", stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    )
    return client, int(client.stdout.readline())


def test_it_has_the_surroundings_of_the_task(shared):
    def as_the_submitter():
        os.umask(0o027)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    (shared.cwd / "job.sh").write_text(
        f"#!/bin/sh\n#SBATCH --gres=gpu:1\n({SURROUNDINGS}) > part; mv part seen\nexec sleep 600\n"
    )
    job = shared.submit("--tmpdir", "--env", "A=b", "job.sh", preexec_fn=as_the_submitter)
    until((shared.cwd / "seen").exists)
    done = shared("exec", job, "--", "sh", "-c", SURROUNDINGS, cwd="/", env={"A": "other"})
    assert done.stdout == (shared.cwd / "seen").read_text()
    assert "0027\n500\n" in done.stdout
    assert "\nCUDA_VISIBLE_DEVICES=" in done.stdout


def test_pipes_carry_every_byte_and_the_code_is_not_the_tasks(shared):
    job, data = running(shared), os.urandom(3 << 20)
    script = "cat; printf 'a\\r\\n\\377' >&2; exit 7"
    done = shared("exec", job, "sh", "-c", script, input=data, text=False, code=7)
    assert (done.stdout == data, done.stderr) == (True, b"a\r\n\xff")
    assert shared("exec", job, input="echo $((6 * 7))", env={"SHELL": "/no/fish"}).stdout == "42\n"
    shared("exec", job, "sh", "-c", "kill -9 $$", code=137)
    assert "no such command" in shared("exec", job, "no-such-program", code=127).stderr
    shared("exec", job, "/no/such/program", code=127)
    shared("exec", job, "/etc/passwd", code=126)
    with open("/dev/full", "w") as full:
        options = {"stdout": full, "stderr": PIPE, "capture_output": False}
        assert "No space" in shared("exec", job, "echo", "x", code=1, **options).stderr
    shared("exec", job, "touch", "gate")
    shared("wait", job)


def test_a_slow_end_holds_the_other_back(shared):
    job, size = running(shared), 8 << 20
    (shared.cwd / "big").write_bytes(data := os.urandom(size))
    with open(shared.cwd / "big", "rb", buffering=0) as source:
        client = shared.spawn("exec", job, "cat", stdin=source, stdout=PIPE, text=False)
        until(lambda: source.tell() > 1 << 20)
        for _ in range(2):  # each goes the same way, so the first has had its time to run ahead
            shared("exec", job, "true", stdin=DEVNULL)
        assert source.tell() < 2 << 20
        assert hashlib.sha1(client.stdout.read()).digest() == hashlib.sha1(data).digest()
    assert client.wait() == 0
    script = f"pq exec {job} yes | head -1; echo ${{PIPESTATUS[0]}}"
    assert shared.run_program("bash", "-c", script).stdout == "y\n141\n"


def test_it_waits_for_the_output_of_what_the_command_left_running(shared):
    job = running(shared)

    def leaving(code):
        """Its first line comes once the command is gone."""
        script = f"(while kill -0 $$ 2>/dev/null; do sleep 0.02; done; echo gone; {code}) & exit 4"
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
        client = shared.spawn("exec", job, "sh", "-c", script, **options)
        assert client.stdout.readline() == "gone\n"
        return client

    client = leaving("sleep 0.5; echo late")
    assert (client.stdout.read(), client.wait()) == ("late\n", 4)
    interrupted, cut_short = leaving("sleep 600"), leaving("sleep 600")
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait() == 130
    (shared.cwd / "gate").touch()
    assert "cut short" in cut_short.stderr.read()
    assert cut_short.wait() == 1


def test_signals_reach_the_command_and_a_dead_client_hangs_up(shared):
    job = running(shared)
    script = "trap 'exit 5' INT; echo ready; while :; do sleep 0.05; done"
    client = shared.spawn("exec", job, "sh", "-c", script, stdin=DEVNULL, stdout=PIPE)
    client.stdout.readline()
    client.send_signal(signal.SIGINT)
    assert client.wait() == 5
    client, pid = sleeper(shared, job)
    client.kill()
    until(lambda: has_ended(pid), what="the hang-up")
    assert shared.task(job)["state"] == "running"


def test_all_that_it_started_ends_with_the_task(shared):
    job = running(shared)
    escaped = list(map(int, shared("exec", job, "sh", "-c", ESCAPERS).stdout.split()))
    client, pid = sleeper(shared, job)
    assert not any(map(has_ended, escaped))
    (shared.cwd / "gate").touch()
    shared("wait", job)
    assert [has_ended(each) for each in (*escaped, pid)] == [True] * 3
    assert "cut short" in client.stderr.read()
    assert client.wait() == 1
    assert f"`pq logs {job}`" in shared("exec", job, "true", code=2).stderr


def test_its_memory_is_limited_apart_from_the_tasks(shared):
    job = running(shared, "--mem", "50M")
    hog = "import time; x = b'x' * (100 << 20); time.sleep(600)"
    assert "--mem allows 50M" in shared("exec", job, "python", "-c", hog, code=1).stderr
    (shared.cwd / "gate").touch()
    shared("wait", job)
    assert shared.task(job)["peak_mem"] < 50 << 20


def test_it_ends_with_a_call_whose_process_stays_warm(shared, monkeypatch):
    def call(gate):
        import time

        while not os.path.exists(gate):
            time.sleep(0.02)
        return os.getpid()

    monkeypatch.chdir(shared.cwd)
    with Client(shared.dir) as client, client.executor() as pool:
        warm = pool.submit(call, ".").result()
        future = pool.submit(call, "gate")
        job = shared.json("jobs", "last")[0]["id"]
        until_counts(shared, job, running=1)
        task, *escaped = shared(
            "exec", job, "sh", "-c", f"echo $PQ_TASK_ID; {ESCAPERS}"
        ).stdout.split()
        (shared.cwd / "gate").touch()
        assert (task, future.result()) == ("1", warm)
        assert [has_ended(int(each)) for each in escaped] == [True] * 2
        assert pool.submit(call, ".").result() == warm


def test_a_shell_on_a_terminal(shared):
    job = running(shared, "--clean-env")
    console = Console(shared, "exec", job, env={"TERM": "vt220"})
    assert console.ask("stty size; echo $TERM $PQ_JOB_ID") == f"30 100\nvt220 {job}"
    console.resize(40, 120)
    until(lambda: console.ask("stty size") == "40 120")
    pid = console.start_in_foreground("sleep 600")
    console.type("\x1a")
    console.expect("Stopped")
    console.type("fg\r")
    until(lambda: psutil.Process(pid).status() != psutil.STATUS_STOPPED)
    console.type("\x03")
    until(lambda: has_ended(pid))
    console.type("exit 9\r")
    console.finish(9)

    console = Console(shared, "exec", job)
    pids = int(console.ask("echo $$")), console.start_in_foreground("sleep 600")
    console.hang_up()
    until(lambda: all(map(has_ended, pids)), what="the hang-up")

    console = Console(shared, "exec", job)
    console.ask("touch gate")
    assert "cut short" in console.finish(1)
    shared("wait", job)


@pytest.mark.skipif(not shutil.which("gdb"), reason="gdb is not installed")
@pytest.mark.skipif(os.path.exists("/proc/sys/kernel/yama") and os.geteuid() != 0, reason="Yama")
def test_a_debugger_attaches_and_does_not_hold_the_task(shared):
    job = shared.submit("sh", "-c", "echo $$ > part; mv part pid; exec sleep 600")
    until((shared.cwd / "pid").exists)
    pid = int((shared.cwd / "pid").read_text())
    console = Console(shared, "exec", job, "gdb", "-q", "-nx", "-p", pid)
    console.expect(r"\(gdb\)")
    assert psutil.Process(pid).status() == psutil.STATUS_TRACING_STOP
    shared("cancel", job)
    console.finish(1)
    until(lambda: has_ended(pid))


def test_it_outlasts_a_restart_but_not_its_workers(pq):
    pq.start()
    workers = [pq.worker("--cpus", 1, "--group", "g") for _ in range(2)]
    job = running(pq, "--nodes", 2, "--tmpdir", "--max-restarts", 0)
    script = 'echo $PQ_NODE_RANK; ls -d "$TMPDIR" >/dev/null && seq 300000'
    client = pq.spawn("exec", job, "--node", 1, "sh", "-c", script, stdin=DEVNULL, stdout=PIPE)
    assert client.stdout.readline() == "1\n"
    pq("server", "restart")
    assert client.stdout.read().split() == [str(n) for n in range(1, 300001)]
    assert client.wait() == 0
    client, pid = sleeper(pq, job)
    for worker in workers:
        worker.kill()
    assert client.wait() == 1
    assert client.stderr.read()
    until(lambda: has_ended(pid))
