import json
import signal

from tests.engines.helpers import check_example, copy_example, finish, run, start, write
from tests.support import until

SNAKEMAKE = ("snakemake", "--executor", "pq", "--jobs", 100)

# At the top of a Snakefile, this records the calls that reach the server.
SPY = """
        import json, os
        if "PQ_JOB_ID" not in os.environ:
            from pilot.client.channel import Channel
            def spy(channel, method, *arguments, call=Channel.call_once, **options):
                with open("calls", "a") as calls:
                    print(json.dumps([method, arguments], default=repr), file=calls)
                return call(channel, method, *arguments, **options)
            Channel.call_once = spy
"""


def calls(pq):
    path = pq.cwd / "calls"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_the_example_on_slurm(cluster):
    copy_example(cluster, "snakemake")
    run(cluster, *SNAKEMAKE)
    check_example(cluster, (cluster.cwd / "summary.txt").read_text(), models=2)


def test_one_status_call_serves_all_jobs_and_ctrl_c_cancels_them(pq):
    pq.start()
    rules = """
        rule all:
            input: expand("{n}.txt", n=range(20))
        rule make:
            output: "{n}.txt"
            shell: "touch {output}"
    """
    write(pq, "Snakefile", SPY + rules)
    child = start(pq, *SNAKEMAKE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    status = ["jobs", [["1-20"], ["waiting", "running"], 0]]
    until(lambda: calls(pq).count(status) >= 3)
    seen = calls(pq)
    assert all(call == status for call in seen[seen.index(status) :])
    child.send_signal(signal.SIGINT)
    finish(child, code=1)
    assert [job["state"] for job in pq.json("jobs")] == ["canceled"] * 20


def test_each_failure_is_named_and_a_missing_server_is_waited_for(pq):
    pq.start("queues: {here: {backend: local, cpus: 4, mem: 8G, walltime: 1h}}")
    rules = """
        envvars: "TOKEN"
        workdir: "inner"
        rule all:
            input: "good", "broken", "greedy", "huge", "slow"
        rule good:
            output: "good"
            resources: mem_mb=20
            shell: "touch began; until [ -e ../gate ]; do sleep 0.1; done; echo $TOKEN > {output}"
        rule broken:
            output: "broken"
            shell: "echo no luck >&2; exit 3"
        rule greedy:
            output: "greedy"
            resources: mem_mb=20
            shell: "python -c 'import time; held = bytes(range(200)) * 2**20; time.sleep(999)'"
        rule huge:
            output: "huge"
            resources: gpu="0.5", pq_tags="absent"
            shell: "touch {output}"
        rule slow:
            output: "slow"
            resources: runtime=90
            shell: "touch {output}"
    """
    write(pq, "Snakefile", rules)
    pq.env["TOKEN"] = "a secret"
    log = pq.cwd / "log"
    with open(log, "w") as errors:
        child = start(pq, *SNAKEMAKE, "--keep-going", stderr=errors)
    until(lambda: log.read_text().count("See `pq why") == 2 and (pq.cwd / "inner/began").exists())
    pq("server", "stop", "--force")
    until(lambda: "Waiting for it" in log.read_text())
    (pq.cwd / "gate").touch()
    pq("server", "start")
    child.communicate(timeout=120)
    said = log.read_text()
    assert child.returncode == 1, said
    assert (pq.cwd / "inner/good").read_text() == "a secret\n"
    jobs = {job["name"]: job["id"] for job in pq.json("jobs")}
    assert f"pq job {jobs['broken']} failed (exit" in said
    assert f"pq job {jobs['greedy']} failed (memory" in said
    assert "no luck" in (pq.cwd / f"inner/.snakemake/pq_logs/{jobs['broken']}.log").read_text()
    assert all(words in said for words in ("(0.5 needed)", "absent", "1h30m")), said
    assert "a secret" not in pq("jobs", "--json").stdout


def test_however_a_run_block_ends_it_ends_its_job_alone(pq):
    pq.start("queues: {here: {backend: local, cpus: 4, mem: 8G}}")
    rules = """
        ENDS = {
            "exit0": "sys.exit(0)",
            "exit3": "sys.exit(3)",
            "interrupt": "raise KeyboardInterrupt",
            "base": "raise BaseException",
            "crash": "os.abort()",
        }
        rule all:
            input: expand("{end}.alone", end=ENDS), "grouped"
        rule alone:
            output: "{end}.alone"
            run:
                shell("touch {output}")
                exec(ENDS[wildcards.end])
        rule grouped:
            output: "grouped"
            group: "some"
            run:
                sys.exit("no luck")
    """
    write(pq, "Snakefile", rules)
    write(pq, "pilot.py", "raise RuntimeError('a file of the workflow')")
    run(pq, *SNAKEMAKE, "--keep-going", code=1)
    assert [path.name for path in pq.cwd.glob("*.alone")] == ["exit0.alone"]
    assert sorted(job["state"] for job in pq.json("jobs")) == ["failed"] * 5 + ["finished"]
    logs = "".join(path.read_text() for path in pq.cwd.glob(".snakemake/pq_logs/*"))
    assert "SystemExit(3)" in logs and "SystemExit('no luck')" in logs
