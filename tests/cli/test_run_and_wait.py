import signal
import subprocess

import pytest

from pilot.cli.render.progress import Estimate
from tests.cli.helpers import Terminal, gated, until_counts, without_escapes

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def test_run_keeps_the_streams_apart_and_the_exit_code(shared):
    done = shared("run", "sh", "-c", "echo out; echo err >&2; exit 7", code=7)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")


def test_options_end_at_the_command(shared):
    assert (
        shared("run", "--cpus", 2, "printf", "%s ", "--cpus", "-h", "--").stdout == "--cpus -h -- "
    )


def test_run_names_an_end_that_the_task_cannot_explain(shared):
    assert "SIGSEGV" in shared("run", "sh", "-c", "kill -SEGV $$", code=139).stderr
    done = shared("run", "no-such-program", code=None)
    assert done.returncode
    assert "no-such-program" in done.stderr


def test_an_array_exits_with_0_or_1(shared):
    done = shared("run", "--array", "0-3", "sh", "-c", "exit $((PQ_TASK_ID * 2))", code=1)
    assert "1 finished, 3 failed" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_run_cancels(shared, number):
    run = shared.spawn("run", "sh", "-c", "echo begun; sleep 100", **PIPES)
    assert run.stdout.readline() == "begun\n"
    run.send_signal(number)
    assert "Canceled job" in run.stderr.read()
    assert run.wait() == 130
    shared("wait", "last", code=1)
    assert shared.task("last")["reason"] == "user"


def test_wait_times_out_and_says_what_cannot_run(shared):
    job = shared.submit("--gpus", 64, "--no-check", "true")
    done = shared("wait", job, "--timeout", "0.2s", code=124)
    assert done.stdout == ""
    assert f"pq why {job}" in done.stderr


def test_wait_and_run_outlast_the_server(pq):
    pq.start()
    pq.worker("--cpus", 2)
    script = "echo before; while [ ! -e go ]; do sleep 0.05; done; echo after"
    run = pq.spawn("run", "sh", "-c", script, **PIPES)
    assert run.stdout.readline() == "before\n"
    wait = Terminal(pq, "wait", 1)
    wait.expect("1 running")
    subprocess.run(["kill", "-KILL", str(pq.json("server", "status")["pid"])], check=True)
    assert "away" in run.stderr.readline()
    wait.expect("away")
    (pq.cwd / "go").touch()
    pq("server", "start")
    assert (run.stdout.read(), run.wait()) == ("after\n", 0)
    assert "The server is back" in wait.finish()


@pytest.mark.parametrize("verb", ["wait", "run"])
def test_a_terminal_gets_a_bar_with_an_estimate(shared, verb):
    job = ("--array", "1-1000", "--max-parallel", 1, *gated("go-$PQ_TASK_ID", "echo done"))
    terminal = Terminal(
        shared, *(("run", *job) if verb == "run" else ("wait", shared.submit(*job)))
    )
    terminal.expect("0/1,000 .* 1 running")
    (shared.cwd / "go-1").touch()
    terminal.expect(r"1/1,000 .* about \S+ left")
    until_counts(shared, "last", finished=1, running=1)
    shared("cancel", "last")
    shown = terminal.finish(code=1).split("\r\n")
    left_on_screen = [without_escapes(line.rpartition("\r")[2]) for line in shown]
    assert left_on_screen[:-2] == (["done"] if verb == "run" else [])
    assert "was canceled" in left_on_screen[-2]


def test_the_estimate_leaves_out_the_wait_in_the_batch_queue():
    estimate = Estimate()
    assert estimate.seconds_left(0, ended=0, running=0, total=100) is None
    assert estimate.seconds_left(3600, ended=0, running=10, total=100) is None
    assert estimate.seconds_left(3610, ended=10, running=10, total=100) == 90
    assert estimate.seconds_left(3615, ended=10, running=10, total=100) == 85
