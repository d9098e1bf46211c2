"""`pq run --pty`, on real terminals."""

import signal

import pytest

from pilot.model.errors import Refused
from pilot.model.interactive import check_interactive
from pilot.model.options import make_spec, make_template, read_option
from tests.cli.console import Console
from tests.support import has_ended, until


def test_the_task_has_the_terminal(shared):
    console = Console(shared, "run", "--gpus", 1, "--clean-env", "--pty", "bash", "--norc")
    size, term, gpu, job = console.ask(
        "stty size; echo $TERM; echo $CUDA_VISIBLE_DEVICES; echo $PQ_JOB_ID"
    ).split("\n")
    assert (size, term, len(gpu)) == ("30 100", "xterm", 1)
    console.resize(40, 120)
    until(lambda: console.ask("stty size") == "40 120")
    pid = console.start_in_foreground("sleep 600")
    console.type("\x03")
    until(lambda: has_ended(pid))
    assert shared("exec", job, "printenv", "PQ_JOB_ID").stdout == f"{job}\n"
    escaped = int(console.ask("setsid sh -c 'sleep 600 >/dev/null & echo $!'"))
    console.type("seq 50000; exit 3\r")
    text = console.finish(3)
    assert "49999\r\n50000\r\n" in text
    assert "nothing to do" not in text
    assert has_ended(escaped)
    assert shared.task(job)["exit_code"] == 3
    assert "pq run --pty" in shared("retry", job, code=2).stderr


def test_other_ends_are_explained(shared):
    assert "no such command" in Console(shared, "run", "--pty", "no-such-program").finish(1)
    console = Console(shared, "run", "--pty", "--time", "1h", "sh")
    job = console.ask("echo $PQ_JOB_ID")
    shared("modify", job, "--time", "1s,1h")
    assert "runs it only once" in console.finish(1)
    assert shared.task(job)["state"] == "canceled"


def test_the_screen_is_reset_only_after_a_task_that_was_killed(shared):
    hide, show = r"printf '\033[?25l'", "\x1b[?25h"
    assert show in Console(shared, "run", "--pty", "sh", "-c", f"{hide}; kill -9 $$").finish(137)
    assert show not in Console(shared, "run", "--pty", "sh", "-c", f"{hide}; exit 137").finish(137)


def test_a_client_that_leaves_or_vanishes_leaves_nothing(shared):
    waiting = [Console(shared, "run", "--pty", "--no-check", "--tag", "no", "sh") for _ in range(2)]
    running = [Console(shared, "run", "--pty", "bash", "--norc") for _ in range(2)]
    jobs, pids = zip(*(each.ask("echo $PQ_JOB_ID $$").split() for each in running), strict=True)
    running[0].hang_up()
    running[1].process.kill()
    jobs += tuple(each.expect(r"(?s)Job (\d+) .*lacks the tag no")[1] for each in waiting)
    waiting[1].process.kill()
    waiting[0].type("\x03")
    assert "Canceled job" in waiting[0].finish(130)
    until(lambda: all(shared.task(job)["state"] in ("canceled", "failed") for job in jobs))
    until(lambda: all(has_ended(int(pid)) for pid in pids))
    assert "`pq run --pty` was gone" in shared("why", jobs[3]).stdout


def test_it_outlasts_a_restart_and_is_not_run_again(pq):
    pq.start()
    worker, _ = pq.worker("--cpus", 1), pq.worker("--cpus", 1)
    console = Console(pq, "run", "--pty", "--grace", "1h", "bash", "--norc")
    shell = console.ask("echo $$")
    pq("server", "restart")
    assert console.ask("echo $$") == shell
    worker.terminate()
    assert "worker_lost" in console.finish(128 + signal.SIGHUP)
    assert (pq.task(1)["state"], pq.task(1)["attempt"]) == ("failed", 1)


def test_it_needs_a_terminal_and_a_command_that_waits(pq):
    assert "needs a terminal" in pq("run", "--pty", "bash", input="", code=2).stderr
    assert "`pq run --pty`" in pq("submit", "--pty", "bash", code=2).stderr
    assert "--retries" in Console(pq, "run", "--pty", "--retries", 1, "bash").finish(2)
    assert "--stdin" in Console(pq, "run", "--pty", "--stdin", "-", "cat").finish(2)
    assert not pq.dir.exists()


@pytest.mark.parametrize(
    ("of_template", "of_job", "named"),
    [
        ({}, {"array": "1-2"}, "an array"),
        ({}, {"key": "k"}, "--key"),
        ({"stdin": "file"}, {}, "--stdin"),
        ({"stdout": "file"}, {}, "--stdout"),
        ({"nodes": 2, "each_node": True}, {}, "--each-node"),
        ({"max_restarts": 1}, {}, "--max-restarts"),
        ({"signal": "USR1@1m"}, {}, "--signal"),
        ({"mem": "1G,2G"}, {}, "--mem"),
    ],
)
def test_what_cannot_be_honoured_is_refused(of_template, of_job, named):
    implied = {"stdout": "none", "stderr": "none", "max_restarts": 0}
    template = make_template(implied | of_template, "/", b"")._replace(pty=True)
    spec = make_spec(0, ("bash",), "bash", {k: read_option(k, v) for k, v in of_job.items()})
    with pytest.raises(Refused, match=named):
        check_interactive(template, spec)
