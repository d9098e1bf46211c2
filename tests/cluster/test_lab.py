"""The lab is as strict as the other tests take it to be."""

import os

import pytest

from tests.cluster.lab import SLURM

REPORT = """
id -un; nproc; echo $SITE_NODE_KEY $SLURM_TMPDIR $LOCAL_SCRATCH $TMPDIR; touch $TMPDIR/mine mine
for n in 0 1; do cat /run/gpu$n 2>&1; done
(x=$(head -c 200M /dev/zero | tr '\\0' x)) 2>/dev/null || echo stopped
"""


@pytest.mark.core
@pytest.mark.lab(conf="MaxArraySize=77", hook="echo MaxStepCount=88 >>slurm.conf")
def test_a_job_is_an_ordinary_user_s_and_is_confined(lab):
    assert lab.as_user("sinfo", "--version").split()[1].startswith(SLURM)
    settings = lab.as_user("scontrol", "show", "config").replace(" ", "").splitlines()
    assert {"MaxArraySize=77", "MaxStepCount=88"} <= set(settings)
    srun = ("srun", "-p", "gpu", "-w", "gn2", "-c1", "--gres=gpu:1", "--mem=50M")
    printed = lab.as_user(*srun, "bash", "-c", REPORT, env={"LC_ALL": "C"}, check=False)
    assert printed.splitlines() == [
        "user",
        "1",
        "key-of-gn2" + " /run/tmp/job.1" * 3,
        "cat: /run/gpu0: No such device or address",  # allowed, but no driver is behind it
        "cat: /run/gpu1: Operation not permitted",
        "stopped",
    ]
    assert os.path.exists(lab.folder / "mine")
