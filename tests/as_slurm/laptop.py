"""pq on a machine that has no Slurm."""

import os
import re
from pathlib import Path

from tests.support import BIN, until

QUEUES = "queues: {here: {backend: local, nodes: 2, cpus: 4, gpus: 2, idle_timeout: 1h}}"
_OF_SLURM = re.compile(r"s(acct|acctmgr|alloc|batch|cancel|control|info|queue|run|share|stat)")


def without_slurm(pq, folder):
    """Gives `pq` a PATH with all of this machine's programs but Slurm's, and two local nodes."""
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not _OF_SLURM.fullmatch(program.name):
            os.symlink(program, folder / program.name)
    pq.env["PATH"] = f"{BIN}:{folder}"
    pq.write_queues(QUEUES)
    return pq


def shell(pq, text, **options):
    """Runs shell code as a tool would, and stops at its first error."""
    options.setdefault("input", "")
    return pq("as-slurm", "bash", "-ec", text, **options)


def sbatch(pq, *words):
    return pq("as-slurm", "sbatch", "--parsable", *words).stdout.strip()


def until_output(pq, job, text):
    path = pq.cwd / f"slurm-{job}.out"
    until(lambda: path.exists() and text in path.read_text(), what=f"{text} in {path}")


def batch(pq, code, *options, exit_code=0):
    """What a batch script prints."""
    (pq.cwd / "job.sh").write_text(f"#!/bin/bash\n{code}\n")
    done = pq("as-slurm", "sbatch", "-W", "-o", "out", *options, "job.sh", code=None)
    output = (pq.cwd / "out").read_text() if done.stdout else done.stderr
    assert done.returncode == exit_code, output
    return output
