"""What an attempt is told follows its own request, not the one that its job was submitted with."""

import pytest

from tests.cli.helpers import gated


@pytest.mark.parametrize(
    ("option", "before", "after"),
    [("--mem=100M", "100/", "300/"), ("--mem-per-cpu=50M", "/50", "/150")],
)
def test_a_script_s_memory_and_time(shared, option, before, after):
    (shared.cwd / "job.sh").write_text(f"""#!/bin/bash
#SBATCH -c 2 -t 10 {option}
echo $SLURM_MEM_PER_NODE/$SLURM_MEM_PER_CPU $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))
scontrol show job $SLURM_JOB_ID | grep -E 'TimeLimit|MinMemory'
exit 1
""")
    job = shared.submit("job.sh")
    shared("wait", job, code=1)
    shared("retry", job, "--mem", "300M", "--time", "1h")
    shared("wait", job, code=1)
    assert shared("logs", job).stdout.split() == [
        *(before, "600", "TimeLimit=00:10:00", "MinMemoryNode=100M"),
        *(after, "3600", "TimeLimit=01:00:00", "MinMemoryNode=300M"),
    ]


def test_scontrol_knows_of_a_new_time_limit(shared):
    ask = "until scontrol show job $SLURM_JOB_ID | grep TimeLimit=02:00; do sleep 0.1; done"
    (shared.cwd / "job.sh").write_text(f"#!/bin/bash\n#SBATCH -t 10\n{gated('go', ask)[-1]}\n")
    job = shared.submit("job.sh")
    shared.until_state(job, "running")
    shared("modify", job, "--time", "2h")
    (shared.cwd / "go").touch()
    shared("wait", job, "--timeout", "60s")


def test_the_alternative_is_not_inherited(shared):
    script = "echo $PQ_ALTERNATIVE; pq run printenv PQ_ALTERNATIVE"
    job = shared.submit("--gpus", 5, "--or", "gpus=0", "sh", "-c", script)
    shared("wait", job)
    assert shared("logs", job).stdout.split() == ["1", "0"]
