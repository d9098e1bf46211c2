"""examples/campaign on a real Slurm: growing limits, a pipeline per item, and one repair."""

import shutil

import pytest

from tests.support import REPOSITORY

QUEUES = """
server: {poll_interval: 1s}
defaults: {backend: slurm, partition: cpu, cpus: 2, walltime: 30m, max_allocations: 1}
queues:
  small: {mem: 300M}
  large: {mem: 1G}
"""
CASES, LARGE, BROKEN = range(1, 31), (10, 20, 30), 17


@pytest.mark.core
def test_a_campaign_recovers_and_is_repaired_with_one_command(pq):
    shutil.copytree(REPOSITORY / "examples" / "campaign", pq.cwd, dirs_exist_ok=True)
    before = {path.name for path in pq.cwd.iterdir()}
    cases = pq.cwd / "cases.csv"
    sound = cases.read_text()
    cases.write_text(sound.replace(f"\n{BROKEN},", f"\n{BROKEN},-"))
    pq.start(QUEUES)

    def tasks(job):
        return {task["task"]: task for task in pq.json("tasks", job)}

    def unfinished(job):
        return {n: task["state"] for n, task in tasks(job).items() if task["state"] != "finished"}

    def starts(name, word):
        logs = pq.cwd / "results" / "logs"
        return {n: (logs / f"{name}.{n}.log").read_text().count(word) for n in CASES}

    simulate, analyse, gather = pq("submit", "--file", "walks.yaml").stdout.split()
    pq("wait", "@walks", code=1, timeout=300)
    assert unfinished(simulate) == {BROKEN: "failed"}
    assert unfinished(analyse) == {BROKEN: "canceled"}
    assert unfinished(gather) == {0: "canceled"}
    simulated = tasks(simulate)
    assert {(simulated[n]["attempt"], simulated[n]["alloc"]) for n in LARGE} == {(2, "large")}
    assert {task["alloc"] for task in simulated.values()} == {"small", "large"}
    assert f"case {BROKEN} needs a side" in pq("why", simulate).stdout

    cases.write_text(sound)
    pq("retry", f"{simulate}.{BROKEN}", "--downstream")
    pq("wait", "@walks", timeout=300)
    assert starts("simulate", "simulating") == {n: 1 + (n in (*LARGE, BROKEN)) for n in CASES}
    assert starts("analyse", "analysing") == dict.fromkeys(CASES, 1)
    assert pq("logs", gather).stdout == "gathered 30 cases\n"
    rows = [line.split(",") for line in (pq.cwd / "results/summary.csv").read_text().split()[1:]]
    assert [int(row[0]) for row in rows] == list(CASES)
    # In three dimensions, 65.95% of a long walk's steps reach a new site.
    assert [float(rows[n - 1][3]) for n in LARGE] == pytest.approx([0.6595] * 3, abs=0.01)
    assert {path.name for path in pq.cwd.iterdir()} == before | {"results"}
