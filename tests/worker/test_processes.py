"""A task is its whole tree of processes: limited, measured and ended together."""

import os
import signal
import socket

import psutil
import pytest

from tests.cli.helpers import gated
from tests.support import until

STRAYS = """
sleep 600 & echo $! >>pids
env -i setsid -f sh -c 'echo $$ >>pids; exec sleep 600'
sh -c 'sleep 600 & echo $! >>pids; kill -STOP $!'
until [ $(wc -l <pids) = 3 ]; do sleep 0.02; done
"""
HOLD = "import time; held = b'x' * ({} << 20); print(flush=True); time.sleep(600)"


def strays(pq, count=3):
    path = pq.cwd / "pids"
    until(lambda: path.exists() and len(path.read_text().split()) == count, what="the children")
    return [int(pid) for pid in path.read_text().split()]


def alive(pids):
    return [pid for pid in pids if psutil.pid_exists(pid)]


def test_success_ends_the_task_s_children_and_no_others(shared):
    bystander = shared.submit("sh", "-c", "setsid -f sh -c 'echo $$; exec sleep 600'; sleep 600")
    pid = int(until(lambda: shared("logs", bystander).stdout))
    shared("run", "sh", "-c", STRAYS)
    assert alive([*strays(shared), pid]) == [pid]


def test_a_time_limit_ends_them_all(shared):
    job = shared.submit("--time", "3s", "sh", "-c", f"trap 'exit 0' TERM; {STRAYS} wait")
    shared("wait", job, code=1)
    assert shared.task(job)["reason"] == "timeout"
    assert alive(strays(shared)) == []


def test_cancel_warns_then_kills_and_only_then_frees_the_cpus(shared):
    stubborn = "trap 'echo warned >>log' TERM; echo $$ >>pids; while :; do sleep 0.2; done"
    script = f'{STRAYS} setsid -f sh -c "$0"; wait'
    job = shared.submit("--cpus", 8, "sh", "-c", script, stubborn)
    pids = strays(shared, 4)
    shared("cancel", job)
    shared("run", "sh", "-c", 'for p; do ! kill -0 "$p" || exit; done', "sh", *pids)
    assert (shared.cwd / "log").read_text() == "warned\n"


@pytest.mark.parametrize("victim", ["worker", "parent", "group"])
def test_killing_either_process_of_the_worker_ends_its_tasks(pq, tmp_path, victim):
    pq.start("server: {worker_timeout: 6s}\nqueues: {}")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    parent = pq.worker("--cpus", 1, env={"TMPDIR": str(scratch)}, start_new_session=True)
    job = pq.submit("--max-restarts", 0, "--tmpdir", "sh", "-c", f"{STRAYS} wait")
    pids, worker = strays(pq), pq.json("worker", "list")[0]["pid"]
    os.kill({"worker": worker, "parent": parent.pid, "group": -parent.pid}[victim], signal.SIGKILL)
    until(lambda: not alive(pids), what="the children's end")
    until(lambda: not any(scratch.iterdir()), what="the removal of its files")
    pq("wait", job, code=1)
    assert pq.task(job)["reason"] == "worker_lost"


def test_memory_counts_the_whole_tree_and_stops_only_the_offender(shared):
    modest = shared.submit("--mem", "150M", "python", "-c", HOLD.format(60))
    until(lambda: shared("logs", modest).stdout)
    script = 'for _ in 1 2 3; do setsid -f python -c "$0"; done; sleep 600'
    greedy = shared.submit("--mem", "150M", "sh", "-c", script, HOLD.format(60))
    shared("wait", greedy, code=1)
    task = shared.task(greedy)
    assert task["reason"] == "memory"
    assert 150 << 20 < task["peak_mem"] < 250 << 20
    assert "--mem allows 150" in shared("why", greedy).stdout
    assert shared.task(modest)["state"] == "running"


def test_the_peak_of_a_task_without_a_limit_counts_its_whole_tree(shared):
    script = "import os, time; os.fork(); held = b'x' * (60 << 20); time.sleep(5)"
    shared("run", "python", "-c", script)
    assert shared.task("last")["peak_mem"] > 120 << 20


def test_a_child_that_is_forked_at_once_is_the_kernel_s_first_choice_too(shared):
    wait = "until grep -qx 1000 /proc/$$/oom_score_adj; do sleep 0.1; done"
    shared("run", "--array", "1-100", "--time", "30s", "sh", "-c", 'sh -c "$0" && :', wait)


def test_so_is_a_lasting_task_among_very_short_ones(shared):
    wait = "until grep -qx 1000 /proc/$$/oom_score_adj; do sleep 0.1; done"
    script = f"[ $((PQ_TASK_ID % 10)) != 0 ] || {wait}"
    shared("run", "--array", "1-100", "--max-parallel", 1, "--time", "30s", "sh", "-c", script)


def test_pages_that_forks_share_count_once(shared):
    script = "import os, time; held = b'x' * (80 << 20); os.fork(); os.fork(); time.sleep(1.5)"
    shared("run", "--mem", "150M", "python", "-c", script)
    assert 80 << 20 < shared.task("last")["peak_mem"] < 150 << 20


def test_cpu_time_includes_children_that_nobody_waits_for(shared):
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    shared("run", "sh", "-c", 'python -c "$0"; setsid -f python -c "$0" | cat', spin)
    assert 0.55 < shared.task("last")["cpu_time"] < 1.1


def test_each_attempt_has_a_private_tmpdir_that_is_removed(shared):
    script = 'stat -c "%n %a" $TMPDIR; ls $TMPDIR; mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a; false'
    job = shared.submit("--tmpdir", "--retries", 1, "sh", "-c", script)
    shared("wait", job, code=1)
    folders = dict(line.split() for line in shared("logs", job).stdout.splitlines())
    assert list(folders.values()) == ["700", "700"]
    assert not any(map(os.path.exists, folders))


def test_a_command_that_cannot_start_names_the_host_and_the_cause(shared):
    (shared.cwd / "garbage").write_bytes(b"\x7fELF\0\0\0")
    (shared.cwd / "garbage").chmod(0o755)
    (shared.cwd / "gone").mkdir()
    gate = shared.submit(*gated("go"))
    causes = {
        ("no-such-program",): "run no-such-program on {}: there is no such command",
        ("./garbage",): "run ./garbage on {}: Exec format error",
        ("--stdout", "garbage/out", "true"): "garbage/out on {}: Not a directory",
        ("--cwd", "gone", "true"): "gone on {}: there is no such folder",
    }
    jobs = [shared.submit("--after", gate, *command) for command in causes]
    (shared.cwd / "gone").rmdir()
    (shared.cwd / "go").touch()
    shared("wait", *jobs, code=1)
    for job, cause in zip(jobs, causes.values(), strict=True):
        task = shared.task(job)
        assert task["reason"] == "launch"
        assert cause.format(socket.gethostname()) in task["message"]


def test_a_task_inherits_no_descriptor_and_no_signal_setting(shared):
    assert shared("run", "sh", "-c", "cat; ls /proc/$$/fd").stdout.split() == ["0", "1", "2"]
    masks = shared("run", "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status").stdout.split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]  # the rest are glibc's own


def test_no_thread_takes_a_signal_that_is_for_the_worker_s_loop(shared):
    listing = shared("run", "sh", "-c", "grep -h SigBlk /proc/$PPID/task/*/status").stdout
    masks = [int(mask, 16) for mask in listing.split()[1::2]]
    assert len(masks) > 3
    for number in signal.SIGCHLD, signal.SIGCONT, signal.SIGTERM:
        assert all(mask >> (number - 1) & 1 for mask in masks), number.name
