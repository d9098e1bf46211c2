"""Each script of `qsub.txt` gives the same under qsub and under pq, or pq says otherwise.

`make test-pbs` runs it.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess

import pytest

from tests.cluster.lab import SCRIPT, UID, installation
from tests.parity.table import check, read_table, results
from tests.support import BIN, until

QUEUES = """
server: {poll_interval: 4s}
queues:
  all: {backend: pbs, nodes: 3, cpus: 4, walltime: 1h, idle_timeout: 1h, max_allocations: 1,
        partition: workq, backfill: true}
"""
# What sites do: a hook that sets variables, and one at each launch, as their cgroups hook is.
HOOKS = {
    "queuejob": """
for name, value in (("SCRATCHDIR", "/run/tmp/scratch"), ("KRB5CCNAME", "job"), ("SITE_KEY", "k")):
    pbs.event().job.Variable_List[name] = value
""",
    "execjob_launch": "",
}


class Site:
    def __init__(self, stack, folder, name):
        self.dir = f"/tmp/pq-{name}-{os.getpid()}"
        shown = "\n".join(map(str, [*installation(), folder]))
        self._env = os.environ | {"LAB_DIR": self.dir, "LAB_SHOW": shown}
        self._env["PATH"] = f"{BIN}:{os.environ['PATH']}"
        stack.callback(self.lab, "down")
        self.lab("up").check_returncode()
        for event, code in HOOKS.items():
            path = f"{self.dir}/{event}.py"
            with open(path, "w") as file:
                file.write(f"import pbs\n{code}\npbs.event().accept()\n")
            lines = f"create hook {event} event={event}\n"
            lines += f"import hook {event} application/x-python default {path}\n"
            self.lab("root", "login", "qmgr", input=lines).check_returncode()

    def lab(self, *words, **options):
        command = [SCRIPT.with_name("pbs-lab"), *words]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, **options)

    def run(self, line):
        return self.lab("as", "login", f"bash -c {shlex.quote(line)}", input="", timeout=150)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qsub")
    os.chown(folder, UID, UID)
    with contextlib.ExitStack() as stack:
        real, ours = Site(stack, folder, "qsub"), Site(stack, folder, "pbs")
        done = ours.run(f"mkdir -m 700 ~/.pq; echo '{QUEUES}' >~/.pq/queues.yaml; pq alloc load")
        assert not done.returncode, done.stderr
        yield folder, real, ours


def submit(site, folder, case, side):
    folder.mkdir(parents=True)
    case.write(folder, "#PBS -o out -e err -v SHARED")
    text = (folder / "job.sh").read_text().replace('. "$SHARED/', 'cd "$SHARED"; . "$SHARED/')
    (folder / "job.sh").write_text(text)
    for path in (folder, *folder.iterdir()):
        os.chown(path, UID, UID)
    line = case.submit_line(("qsub", "pq submit")[side], side)
    return site.run(f"cd {folder}; umask 077; {line}")


def codes_from_pbs(site, job):
    def ended():
        jobs = json.loads(site.run(f"qstat -xft -F json '{job}'").stdout)["Jobs"]
        tasks = [each for name, each in jobs.items() if "[]" not in name]
        return jobs[job]["job_state"] == "F" and tasks

    # PBS reports a signal as 256 more than its number, and a walltime as -29.
    ends = {256 + 15: "canceled", -29: "timeout"}
    codes = (task["Exit_status"] for task in until(ended, 150, f"PBS's job {job}"))
    return sorted((ends.get(code, code) for code in codes), key=str)


@pytest.mark.parametrize("case", read_table("qsub.txt"), ids=lambda case: case.name)
def test_script(sites, case):
    root, real, ours = sites
    folders = root / case.name / "qsub", root / case.name / "pq"
    submitted = submit(ours, folders[1], case, 1)
    if "refused" in case.notes:
        assert submitted.returncode == 2
        assert case.notes["refused"] in submitted.stderr
        return
    accepted = submit(real, folders[0], case, 0)
    assert accepted.returncode == submitted.returncode == 0, (accepted.stderr, submitted.stderr)
    job = submitted.stdout.strip()
    tasks = json.loads(ours.run(f"pq wait {job}; pq tasks {job} --json").stdout)
    codes = codes_from_pbs(real, accepted.stdout.strip())
    for folder, site in zip(folders, (real, ours), strict=True):
        for path in folder.glob("out*"):
            text = path.read_text().replace(site.dir, "LAB")
            path.write_text(re.sub(r"\b[cg]n(\d)", _as_any_node, text))
    check(case, folders, [results(folder, job) for folder in folders], codes, tasks)


def _as_any_node(found):
    """The partition mixes both kinds of node."""
    return f"cn{int(found[1]) + 2 * found[0].startswith('g')}"
