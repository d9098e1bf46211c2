"""The command lines of `stand_ins.txt` print the same with Slurm's commands and with pq's."""

import re
import subprocess

import pytest

from tests.cluster.lab import ACCOUNTING, Lab
from tests.parity.table import FOLDER, read_table
from tests.support import Pq

# Ids that no other number looks like, a scheduler that does not dawdle, and pq's walltime.
SLURM = """\
FirstJobId=50000000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
"""
HOOK = "sed -i '/^PartitionName=/s/MaxTime=[^ ]*//; /^PartitionName=/s/$/ MaxTime=60/' slurm.conf"
QUEUES = """
server: {poll_interval: 1s}
defaults: {backend: slurm, cpus: 8, walltime: 1h, idle_timeout: 1h, max_allocations: 1}
queues:
  cpu: {partition: cpu}
  gpu: {partition: gpu, nodes: 2, gpus: 4}
"""
ID = re.compile(r"(?<!\d)(?:5000\d{4}|2\d{9})(?!\d)")
VARYING = {
    r"\d{4}-\d\d-\d\dT\d\d:\d\d(:\d\d)?|\w{3} \w{3} +\d+ [\d:]{8} \d{4}": "DATE",
    r"(?<=RunTime=)[\d:]+| *(?<![\d:])(0:\d\d|1:[0-5]\d|[89]:\d\d|10:00(?=\n))(?![\d:])": " TIME",
    r"\bcn\d\b": "cnX",
    r"(?<=cluster )\w+|(?<=CLUSTER: )\w+|(?<=ID;)\w+": "NAME",
    r" *(\S*ID\b\S*|\S*ID_\S*|^-{12,}) *": r" \1 ",  # pq's ids are longer
}


def plain(text, folder):
    text = ID.sub("ID", text.replace(str(folder), "FOLDER"))
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return re.sub("(?m)^ -{12,}", "-", text).splitlines()


@pytest.mark.parametrize("case", read_table("stand_ins.txt"), ids=lambda case: case.name)
def test_command_lines(tmp_path, case):
    script = f"{(FOLDER / 'stand_ins.sh').read_text()}\n{case.text}\necho the end"
    site = {"eight_cpus": True, "conf": SLURM, "hook": HOOK}
    with Lab(tmp_path, **site, **ACCOUNTING) as real, Lab(tmp_path, **site) as lab:
        sides = Pq(tmp_path / "a", real), Pq(tmp_path / "b", lab)
        sides[1].write_queues(QUEUES)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        running = [
            side.spawn_program(*prefix, "bash", "-c", script, **pipes)
            for side, prefix in zip(sides, ((), ("pq", "as-slurm")), strict=True)
        ]
        results = [each.communicate(timeout=250) for each in running]
        bought = lab.squeue("%j", "all")
    for output, errors in results:
        assert output.endswith("the end\n"), output + errors
    expected, found = (plain(results[n][0], sides[n].cwd) for n in range(2))
    assert found == expected
    assert 0 < len(bought) <= 2 and all(name.startswith("pq-") for (name,) in bought)
