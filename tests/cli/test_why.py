"""Dependencies and limits are with their own tests; a pending allocation needs the cluster."""

import os
import subprocess

import pytest

from tests.cli.helpers import gated, until_counts
from tests.support import until


def until_why(pq, job, words):
    until(lambda: words in pq("why", job).stdout.lower(), what=f"`pq why` to say {words}")


def test_busy_workers_and_a_reservation(shared):
    running = shared.submit("--cpus", 4, *gated("go"))
    shared.until_state(running, "running")
    wide = shared.submit("--cpus", 8, "true")
    narrow = shared.submit("true")
    until_why(shared, wide, f"busy with job {running}")
    until_why(shared, narrow, "reserv")
    assert shared.json("why", narrow)["state"] == "waiting"


def test_a_pause_a_cap_and_a_budget(pq):
    pq.start("""
        queues:
          paused: {backend: local, cpus: 1}
          capped: {backend: local, cpus: 1, max_allocations: 1}
          spent: {backend: local, cpus: 1, walltime: 1h, budget: 0.5}
    """)
    pq("alloc", "pause", "paused")
    job = pq.submit("--alloc", "paused", "true")
    until_why(pq, job, "pq alloc resume paused")
    pq("alloc", "resume", "paused")
    pq("wait", job)

    job = pq.submit("--alloc", "capped", "--array", "1-2", *gated("go"))
    until_counts(pq, job, running=1)
    until_why(pq, job, "raise its max_allocations")

    until_why(pq, pq.submit("--alloc", "spent", "--time", "45m", "--no-check", "true"), "budget")


def test_workers_that_can_never_take_it_are_not_called_busy(pq):
    pq.start()
    pair, long = pq.submit("--nodes", 2, "true"), pq.submit("--time", "2h", "true")
    assert "pq worker start" in pq("status").stdout
    pq.worker("--cpus", 1, "--walltime", "1h")
    for job, cause in ((pair, "1 fitting worker (2 needed)"), (long, "too little walltime")):
        answer = pq.json("why", job)
        assert "cannot take it" in answer["summary"]
        assert cause in answer["details"][0]


def test_a_refusal_and_a_job_that_became_unrunnable_give_a_reason_per_queue(pq):
    pq.start("queues: {a: {backend: local, cpus: 4}, b: {backend: local, cpus: 1, tags: fast}}")
    refusal = pq("submit", "--cpus", 2, "--tag", "fast", "true", code=2).stderr
    assert refusal.splitlines()[1:3] == [
        "  a: lacks the tag fast",
        "  b: has 1 CPU per node (2 needed)",
    ]
    pq("alloc", "pause", "a")
    job = pq.submit("--cpus", 4, "true")
    pq.write_queues("queues: {a: {backend: local, cpus: 2}}")
    pq("alloc", "load")
    assert "a  has 2 CPUs per node (4 needed)" in pq("why", job).stdout
    assert "a: has 2 CPUs" in pq("wait", job, "--timeout", "0.1s", code=124).stderr
    assert f"can run job {job}" in pq("status").stdout


def test_a_failure(shared):
    script = r"seq 1000 >&2; printf '\033[2Jout of cheese\n' >&2; exit 42"
    job = shared.submit("--array", "7", "sh", "-c", script)
    shared("wait", job, code=1)
    for target in (job, f"{job}.7"):
        text = shared("why", target).stdout
        for fact in ("42", os.uname().nodename, r"\x1b[2Jout of cheese"):
            assert fact in text
        assert len(text.splitlines()) < 50


def test_a_signal(shared):
    job = shared.submit("sh", "-c", "kill -ABRT $$")
    shared("wait", job, code=1)
    assert "SIGABRT" in shared("why", job).stdout


@pytest.mark.parametrize(
    ("options", "stream"),
    [((), "stdout"), (("--array", 3), "stdout"), (("--stdout", "o", "--stderr", "o"), "output")],
)
def test_the_cause_on_stdout_is_of_the_last_attempt(shared, options, stream):
    script = """
        [ $PQ_ATTEMPT = 2 ] && echo "cannot read the mesh" || echo "ERROR: of an earlier attempt"
        seq -f 'timer %g of those that are printed at the end, however the run went' 60; exit 1
    """
    job = shared.submit("--retries", 1, *options, "sh", "-c", script)
    shared("wait", job, code=1)
    answer = shared.json("why", job)
    assert answer["summary"].endswith(f"Its {stream} says:\n  cannot read the mesh")
    assert "earlier" not in str(answer)


def test_failures_are_grouped_by_cause(shared):
    (shared.cwd / "metals").write_text("iron\ngold\nzinc\ntin\nlead\n")
    script = """case $PQ_ENTRY in
        gold) ;;
        tin) kill -SEGV $$;;
        *) echo "ERROR: lost $$ atoms of $PQ_ENTRY"; echo bye >&2; exit 1;;
    esac"""
    job = shared.submit("--each-line", "metals", "sh", "-c", script)
    shared("wait", job, code=1)
    _, many, line, one = shared.json("why", job)["summary"].splitlines()
    assert many.startswith("3 tasks failed")
    assert many.endswith(f"code 1: {job}.0 (iron), {job}.2 (zinc), {job}.4 (lead).")
    assert line.endswith("atoms of iron")
    assert one.endswith(f"SIGSEGV (exit code 139): {job}.3 (tin).")


def test_run_says_why_it_waits_into_a_pipe(shared):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    run = shared.spawn("run", "--tag", "rare", "echo", "done", **pipes)
    assert "needs a worker" in run.stderr.readline()
    worker = shared.worker("--cpus", 1, "--tag", "rare")
    assert (run.stdout.read(), run.wait()) == ("done\n", 0)
    worker.terminate()
    worker.wait()
