"""Every command that `pq why` offers works when it is pasted, and does what it promises."""

import re
import shlex

from tests.cli.helpers import counts, gated, until_counts
from tests.support import until

HUNGRY = "import time; held = b'x' * (70 << 20); time.sleep(60 * ($PQ_ATTEMPT == 1))"
_LOOKING = ("why", "logs", "tasks", "jobs", "show", "status", "worker list", "alloc list")


def offered(pq, target):
    """The commands that change something. Those that only look are run at once.

    "Canceled by `pq cancel`" and its like name a cause, and offer nothing.
    """
    text, changing = pq("why", target).stdout, []
    for command in dict.fromkeys(re.findall(r"(?<!by )`pq ([^`]*)`", text)):
        if command.startswith(_LOOKING):
            assert pq(*shlex.split(command)).stdout, command
        else:
            changing.append(command)
    return changing


def paste(pq, *commands):
    for command in commands:
        pq.run_program("sh", "-c", f"pq {command}")


def repair(pq, target, *expected):
    assert offered(pq, target) == list(expected)
    paste(pq, *expected)


def test_each_group_gets_its_own_remedy(shared):
    script = f"""case $PQ_TASK_ID in
        1) exec python -c "{HUNGRY}";;
        2|3) [ -e input ] || {{ echo "ERROR: no input"; exit 1; }};;
    esac"""
    job = shared.submit("--array", "1-4", "--mem", "60M", "sh", "-c", script)
    shared("wait", job, code=1)
    (shared.cwd / "input").touch()
    repair(shared, job, f"retry {job}.2 {job}.3", f"retry {job}.1 --mem 120M")
    shared("wait", job)
    assert [task["attempt"] for task in shared.json("tasks", job)] == [2, 2, 2, 1]


def test_a_timeout_and_what_it_canceled(shared):
    job = shared.submit("--time", "1s", *gated("go"))
    child = shared.submit("--after", job, "true")
    shared("wait", child, code=1)
    (shared.cwd / "go").touch()
    repair(shared, job, f"retry {job} --time 2s --downstream")
    shared("wait", job, child)


def test_the_end_of_a_canceled_chain(shared):
    first = shared.submit("--array", "1-2", "test", "-e", "{task}")
    second = shared.submit("--array", "1-2", "--after-each", first, "true")
    last = shared.submit("--after", second, "true")
    for target, missing in ((last, "1"), (f"{second}.2", "2")):
        shared("wait", first, second, last, code=1)
        (shared.cwd / missing).touch()
        paste(shared, *offered(shared, target))
    shared("wait", first, second, last)


def test_a_task_that_was_canceled_on_purpose_stays_so(shared):
    job = shared.submit("--array", "1-2", *gated("go$PQ_TASK_ID", "[ -e ok ]"))
    shared("cancel", f"{job}.2")
    (shared.cwd / "go1").touch()
    shared("wait", job, code=1)
    (shared.cwd / "ok").touch()
    repair(shared, f"{job}.1", f"retry {job}.1")
    until_counts(shared, job, finished=1, canceled=1)


def test_max_fails(shared):
    limits = "--max-fails", 1, "--max-parallel", 1
    job = shared.submit("--array", "1-3", *limits, "test", "-e", "ok")
    shared("wait", job, code=1)
    (shared.cwd / "ok").touch()
    repair(shared, job, f"retry {job}")
    shared("wait", job)


def test_held_work_and_what_waits_for_it(shared):
    job = shared.submit("--hold", "true")
    child = shared.submit("--after", job, "true")
    assert set(offered(shared, child)) <= {f"release {job}"}
    repair(shared, job, f"release {job}")
    shared("wait", child)


def test_work_that_is_to_begin_later(shared):
    job = shared.submit("--begin", "1h", "true")
    commands = offered(shared, job)
    paste(shared, *commands)
    assert shared("wait", job, "--timeout", "30s" if commands else "0s", code=None).returncode == (
        0 if commands else 124
    )


def test_shell_code_as_a_command(shared):
    job = shared.submit("--no-check", "echo it ran")
    shared("wait", job, code=1)
    (command,) = re.findall(r"`(sh [^`]*)`", shared("why", job).stdout)
    assert shared("run", *shlex.split(command)).stdout == "it ran\n"


def test_queues(pq):
    pq.start("queues: {a: {backend: local, cpus: 1}, b: {backend: local, cpus: 1}}")
    pq("alloc", "pause", "a")
    moved, resumed = (pq.submit("--alloc", "a", "true") for _ in range(2))
    until(lambda: len(offered(pq, moved)) == 2)
    resume, move = offered(pq, moved)
    paste(pq, move)
    pq("wait", moved)
    assert counts(pq, resumed)["waiting"] == 1
    paste(pq, resume)
    pq("wait", resumed)


def test_no_worker(pq):
    pq.start()
    job = pq.submit("true")
    (command,) = offered(pq, job)
    pq.spawn(*shlex.split(command))
    pq("wait", job, "--timeout", "60s")
