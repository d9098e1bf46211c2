"""The real Slurm cluster that `slurm-lab` builds in network namespaces."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import until

SCRIPT = Path(__file__).parent / "slurm-lab"
NODES = ("cn1", "cn2", "cn3", "cn4", "gn1", "gn2")


def why_unavailable():
    if os.geteuid():
        return "it needs root"
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    needed = ("slurmctld", "slurmd", "munged", "sshd", "ip", "mpicc.openmpi", "mpicc.mpich")
    if missing := [name for name in needed if not shutil.which(name, path=path)]:
        return f"{', '.join(missing)} not found"
    if subprocess.run(["unshare", "-nmu", "true"], capture_output=True).returncode:
        return "namespaces are not allowed here"
    return None


class Lab:
    def __init__(self, name):
        self.dir = Path("/tmp") / name
        self.env = {
            "LAB_DIR": str(self.dir),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }

    def __call__(self, *args, check=True, **options):
        """Runs `slurm-lab ARGS`, and returns its output."""
        done = subprocess.run(
            [SCRIPT, *map(str, args)],
            **{"env": os.environ | self.env, "capture_output": True, "text": True} | options,
        )
        assert not (check and done.returncode), (args, done.stdout, done.stderr)
        return done.stdout

    def prefix(self, host):
        return [str(SCRIPT), "on", host]

    def squeue(self, fields="%i", states="PD,R,CG"):
        """A row of these fields per batch job."""
        listing = self("run", "squeue", "-h", "-t", states, "-o", fields)
        return [line.split() for line in listing.splitlines()]

    def until_empty(self):
        until(lambda: not self.squeue(), what="an empty Slurm queue")
