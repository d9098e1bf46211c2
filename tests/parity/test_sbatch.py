"""Each script of `sbatch.txt` gives the same under sbatch and under pq, or pq says otherwise."""

import contextlib
import re

import pytest

from tests.cluster.lab import Lab
from tests.parity.table import FOLDER, check, devices_in, read_table, results
from tests.support import Pq, until

CASES = read_table("sbatch.txt")
WHOLE = "PartitionName=whole Nodes=cn4 OverSubscribe=EXCLUSIVE"
QUEUES = """
server: {poll_interval: 2s}
defaults: {backend: slurm, cpus: %d, walltime: 1h, idle_timeout: 1h, max_allocations: 1}
queues:
  cpu: {partition: cpu, constraint: mc, nodes: %d, backfill: true, extra_args: [%s]}
  gpu: {partition: gpu, nodes: 2, gpus: 4, backfill: true}
  whole: {partition: whole, pinned_only: true}
"""
# These keep part of each allocation busy, so that a script's share is not simply all of it.
BYSTANDERS = {
    False: ["--alloc cpu --cpus 2", "--alloc cpu --cpus 1", "--alloc gpu --gpus 1"],
    True: ["--alloc cpu --cpus 3", "--alloc gpu --gpus 1"],
}


class Twins:
    """Two equal clusters: one for sbatch, and one whose nodes pq holds."""

    def __init__(self, stack, folder, eight):
        self.folder, self.eight = folder, eight
        self.slurm, lab = (
            stack.enter_context(Lab(folder, eight_cpus=eight, conf=WHOLE)) for _ in range(2)
        )
        self.pq = Pq(folder / "server", lab)
        self.pq.start(QUEUES % ((8, 3, "--exclude=cn4") if eight else (2, 4, "")))
        self.taken = set()
        probe = (FOLDER / "probe.sh").read_text()
        for options in BYSTANDERS[eight]:
            job = self.pq.submit(*options.split(), "bash", "-c", f"{probe}\nwhere; sleep 9999")
            path = self.pq.cwd / f"pq-{job}.out"
            until(lambda path=path: path.exists() and path.read_text(), what="a bystander")
            self.taken |= {d for d in devices_in(path.read_text()) if d[0] == "gpus" or not eight}
        until(lambda: len(self.pq.json("worker", "list")) == (5 if eight else 6), what="workers")

    def submit(self, case, side):
        folder = self.folder / case.name / ("sbatch", "pq")[side]
        folder.mkdir(parents=True)
        is_array = "-a " in case.text
        case.write(folder, "#SBATCH -o out -e err" + " --open-mode=append" * is_array)
        line = case.submit_line(("sbatch --parsable", "pq submit")[side], side)
        driver = self.pq if side else Pq(folder.parent / "unused", self.slurm)
        self.slurm.hand_over(folder)
        return folder, driver.run_program("bash", "-c", line, cwd=folder, code=None)

    def codes_from_slurm(self, job):
        def ended():
            text = self.slurm("run", "scontrol", "show", "job", job)
            rows = re.findall(r"JobState=(\w+).*? ExitCode=(\d+):(\d+)", text, re.DOTALL)
            return all(row[0] not in ("PENDING", "RUNNING", "COMPLETING") for row in rows) and rows

        def code(state, exit_code, signal):
            ends = {"CANCELLED": "canceled", "TIMEOUT": "timeout", "OUT_OF_MEMORY": "memory"}
            return ends.get(state) or (128 + int(signal) if int(signal) else int(exit_code))

        return sorted((code(*row) for row in until(ended, 150, f"Slurm's job {job}")), key=str)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Boots each kind of cluster when a script first needs it."""
    booted = {}
    with contextlib.ExitStack() as stack:

        def get(eight):
            if eight not in booted:
                booted[eight] = Twins(stack, tmp_path_factory.mktemp("parity"), eight)
            return booted[eight]

        yield get


def grouped(case):
    """One process runs all of the rarer kind, so that only one boots clusters for them."""
    marks = [pytest.mark.xdist_group("eight")] if "eight" in case.notes else []
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [grouped(case) for case in CASES])
def test_script(twins, case):
    site = twins("eight" in case.notes)
    ours, submitted = site.submit(case, 1)
    if "refused" in case.notes:
        assert submitted.returncode == 2
        assert case.notes["refused"] in submitted.stderr
        return
    theirs, accepted = site.submit(case, 0)
    assert accepted.returncode == submitted.returncode == 0, (accepted.stderr, submitted.stderr)
    real, job = accepted.stdout.strip(), submitted.stdout.strip()
    try:
        site.pq("wait", job, code=None, timeout=150)  # first, as it waits without polling
        codes = site.codes_from_slurm(real)
    except BaseException:
        site.pq("cancel", job, code=None)
        raise
    finally:
        site.slurm("run", "scancel", real)
    left = results(theirs, real, not site.eight), results(ours, job, not site.eight)
    check(case, (theirs, ours), left, codes, site.pq.json("tasks", job))
    seen = "".join(path.read_text() for path in ours.glob("out*"))
    assert not devices_in(seen) & site.taken, "it used a bystander's CPU or GPU"
