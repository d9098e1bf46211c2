import shutil
import signal
import textwrap

from tests.engines.helpers import finish, run, start, write
from tests.engines.test_snakemake import SNAKEMAKE
from tests.support import until

QUEUES = "queues: {here: {backend: local, cpus: 8, mem: 8G}}"
AGAIN = ("--rerun-incomplete", "--nolock")
# A job's start is noted in `starts`. It has written half of its output until `gate` opens.
GATED = (
    "echo {output} >> starts; echo half > {output}; "
    "until [ -e gate ]; do sleep 0.1; done; echo {params} >> {output}"
)


def snakefile(pq, rules):
    write(pq, "Snakefile", f"GATED = {GATED!r}\n" + textwrap.dedent(rules))


def lines(pq, name):
    path = pq.cwd / name
    return path.read_text().splitlines() if path.exists() else []


def begin(pq, jobs, *options):
    """Starts Snakemake, and returns when it has that many jobs in pq."""
    with open(pq.cwd / "log", "w") as log:
        child = start(pq, *SNAKEMAKE, *options, stderr=log)

    def has_them():
        assert child.poll() is None, lines(pq, "log")
        return sum(" is pq job " in line for line in lines(pq, "log")) >= jobs

    until(has_them)
    return child


def kill(child, how=signal.SIGKILL):
    child.send_signal(how)
    finish(child, code=-how)


def open_gate(pq, child):
    (pq.cwd / "gate").touch()
    finish(child, code=None)
    assert child.returncode == 0, lines(pq, "log")
    assert not list(pq.cwd.glob(".snakemake/pq_jobs/*"))


def test_live_jobs_are_taken_up_unless_changed_or_forced(pq):
    pq.start(QUEUES)
    rules = """
        rule all:
            input: "same", "changed", "forced", "fed", "retried", "second"
        rule same:
            output: "same"
            shell: GATED
        rule changed:
            output: "changed"
            params: "VERSION"
            shell: GATED
        rule forced:
            output: "forced"
            shell: GATED
        rule fed:
            input: "food"
            output: "fed"
            shell: GATED
        rule retried:
            output: "retried"
            resources: mem_mb=lambda wildcards, attempt: 100 * attempt
            shell: "[ {resources.mem_mb} = 200 ]; " + GATED
        rule first:
            output: "first"
            group: "pair"
            shell: "echo {output} >> starts; touch {output}"
        rule second:
            input: "first"
            output: "second"
            group: "pair"
            shell: GATED
    """
    snakefile(pq, rules.replace("VERSION", "old"))
    write(pq, "food", "old")
    child = begin(pq, 7, "--retries", 1)
    until(lambda: len(lines(pq, "starts")) == 7)
    kill(child, signal.SIGHUP)
    pq.kill_server()

    snakefile(pq, rules.replace("VERSION", "new"))
    write(pq, "food", "fresh")
    child = begin(pq, 6, *AGAIN, "--forcerun", "forced", "--", "all")
    until(lambda: len(lines(pq, "starts")) == 10)
    open_gate(pq, child)
    once, twice = ["same", "retried", "first", "second"], ["changed", "forced", "fed"]
    assert sorted(lines(pq, "starts")) == sorted(once + twice * 2)
    assert (lines(pq, "same"), lines(pq, "changed")) == (["half", ""], ["half", "new"])
    assert len(pq.json("jobs", "--state", "canceled")) == 3


def test_a_job_that_ends_meanwhile_counts_only_with_the_right_outputs(pq):
    pq.start(QUEUES)
    rules = """
        rule all:
            input: "kept", "removed", "changed"
        rule plain:
            output: "{name,kept|removed}"
            shell: GATED
        rule changed:
            output: "changed"
            params: "VERSION"
            shell: GATED
    """
    snakefile(pq, rules.replace("VERSION", "old"))
    kill(begin(pq, 3))
    (pq.cwd / "gate").touch()
    pq("wait", "all")
    (pq.cwd / "removed").unlink()
    snakefile(pq, rules.replace("VERSION", "new"))
    run(pq, *SNAKEMAKE, "--unlock")
    run(pq, *SNAKEMAKE)
    assert sorted(lines(pq, "starts")) == ["changed", "changed", "kept", "removed", "removed"]
    assert lines(pq, "changed") == ["half", "new"]


def test_a_job_that_ends_while_snakemake_starts_is_not_repeated(pq):
    pq.start(QUEUES)
    rules = """
        rule make:
            output: "{name}"
            shell: GATED
    """
    # This lets the jobs end after Snakemake has decided that they must run.
    pause = """
        from pilot.integrations._snakemake_journal import Journal
        def late(journal, load=Journal.load):
            shell("touch gate; pq wait all; rm b")
            return load(journal)
        Journal.load = late
    """
    snakefile(pq, rules)
    kill(begin(pq, 2, "--", "a", "b"))
    snakefile(pq, pause + rules)
    run(pq, *SNAKEMAKE, "a", "b", *AGAIN)
    assert sorted(lines(pq, "starts")) == ["a", "b", "b"]


def test_waiting_jobs_are_known_by_key_and_not_by_id(pq):
    pq.start()
    rules = """
        rule all:
            input: "a", "b"
        rule make:
            output: "{name}"
            shell: GATED
    """
    snakefile(pq, rules)
    kill(begin(pq, 2))
    pq("server", "stop")
    shutil.rmtree(pq.dir)
    pq.start()
    strangers = [pq.submit("--name", "make", "--hold", "true") for _ in range(2)]
    kill(begin(pq, 2, *AGAIN))
    for path in pq.cwd.glob(".snakemake/pq_jobs/*"):  # as after a kill within the submit
        path.write_text(path.read_text().splitlines()[0] + "\n")
    child = begin(pq, 2, *AGAIN)
    pq.worker("--cpus", 2, "--mem", "4G")
    open_gate(pq, child)
    assert sorted(lines(pq, "starts")) == ["a", "b"]
    states = {job["id"]: job["state"] for job in pq.json("jobs")}
    assert states == dict.fromkeys(strangers, "waiting") | {3: "finished", 4: "finished"}
