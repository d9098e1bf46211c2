"""pq under a site's rules: QOSs, accounts, access lists and a submit filter."""

import pytest

from pilot.queuefile.parse import parse_config
from tests.cluster.lab import ACCOUNTING
from tests.support import until

RULES = """cat >>accounts.sh <<'END'
sacctmgr -i add qos wall MaxWall=120 MaxTRESPerJob=node=3
sacctmgr -i add qos one MaxTRESPerUser=node=1
sacctmgr -i add qos long MaxWall=3-0 Flags=PartitionTimeLimit
sacctmgr -i add account paid
sacctmgr -i modify user user set qos+=one,long
sacctmgr -i add user user account=paid partition=paid MaxWall=30
END
sed -i 's/^PartitionName=cpu /&QOS=wall /' slurm.conf
cat >>slurm.conf <<'END'
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PrivateData=accounts,jobs,usage,users
PartitionName=DEFAULT Nodes=cn[1-4] MaxTime=60
PartitionName=long AllowQos=long
PartitionName=paid AllowAccounts=paid
PartitionName=staff AllowGroups=root
PartitionName=denied DenyAccounts=proj
PartitionName=urgent PriorityTier=5
END"""

FILTER = """cat >job_submit.lua <<'END'
function slurm_job_submit(job)
  slurm.log_user("Two-factor authentication changes on Monday.")
  if job.tres_per_node then
    slurm.log_user("--gres is not supported here")
    return slurm.ERROR
  elseif job.comment == "unpaid" then
    slurm.log_user("Give an account.")
    return slurm.ESLURM_INVALID_ACCOUNT
  elseif job.comment == "many" then
    slurm.log_user("You already have the maximum of 3 jobs in this queue.")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
END
echo JobSubmitPlugins=lua >>slurm.conf"""

HEAD = """
server: {poll_interval: 1s}
defaults: {backend: slurm, walltime: 1h, max_allocations: 1}
"""


@pytest.mark.core
@pytest.mark.lab(hook=RULES, **ACCOUNTING)
def test_the_first_file_can_run_and_work_gets_past_a_cap_and_maintenance(pq):
    pq("init")
    text = (pq.dir / "queues.yaml").read_text()
    queues = parse_config(text, "first").queues
    assert {name: (q.walltime / 60, q.nodes, q.account, q.qos) for name, q in queues.items()} == {
        "cpu": (120, (1, 2), None, None),
        "gpu": (24 * 60, (1, 2), None, None),
        "short": (2, (1, 2, 4), None, None),
        "long": (3 * 24 * 60, (1, 2, 4), None, "long"),
        "paid": (30, (1, 2, 4), "paid", None),
    }
    for why in ("only for the groups root", "closed to the account proj", "preempt those in cpu"):
        assert why in text

    (pq.cwd / "sacctmgr").write_text("#!/bin/sh\necho Access denied >&2; exit 1")
    (pq.cwd / "sacctmgr").chmod(0o755)
    pq.run_program("sh", "-c", "PATH=$PWD:$PATH pq --dir blind init")
    blind = parse_config((pq.cwd / "blind" / "queues.yaml").read_text(), "blind").queues
    assert (blind["cpu"], blind["paid"]) == (queues["cpu"], queues["paid"])

    pq.write_queues(text + "\nserver: {poll_interval: 1s}")
    for job in [pq.submit("--alloc", name, "true") for name in ("cpu", "long", "paid")]:
        pq("wait", job)

    for name in ("cpu", "long", "paid"):
        pq("alloc", "cancel", name)
    pq.write_queues(
        HEAD
        + """queues:
  big: {qos: one, nodes: 2, cpus: 1}
  other: {cpus: 1}
  gap: {partition: gpu, cpus: 1, walltime: 4h, min_walltime: 5m}
"""
    )
    pq("alloc", "load")
    assert pq("run", "--alloc", "big,other", "printenv", "SLURM_JOB_QOS").stdout == "normal\n"

    window = (
        "starttime=now+30minutes",
        "duration=60",
        "flags=maint",
        "nodes=gn[1-2]",
        "users=root",
    )
    pq.lab("run", "scontrol", "create", "reservation", *window)
    assert pq("run", "--alloc", "gap", "--time", "1m", "hostname").stdout.startswith("gn")


@pytest.mark.core
@pytest.mark.lab(hook=FILTER, **ACCOUNTING)
def test_a_filter_s_refusals_are_told_apart_and_gpus_come_without_gres(pq):
    pq.start(
        HEAD
        + """queues:
  gres: {partition: gpu, gpus: 4, exclusive: true}
  unpaid: {extra_args: [--comment=unpaid]}
  many: {extra_args: [--comment=many]}
  whole: {partition: gpu, gpus: 4, exclusive: true, omit: [gres, mem], mem: 1G}
  shared: {partition: gpu, gpus: 4, cpus: 1, omit: gres}
"""
    )
    for name in ("gres", "unpaid", "many", "shared"):
        pq.submit("--alloc", name, "true")

    opens = "echo $CUDA_VISIBLE_DEVICES $(LC_ALL=C cat /run/gpu3 2>&1 | cut -d: -f3)"
    steps = ("", "srun -n1", "srun -n1 --gres=gpu:4 --mem-per-cpu=100M")
    script = "; ".join(f'{step} sh -c "$0"' for step in steps)
    done = pq("run", "--alloc", "whole", "--cpus", 1, "--gpus", 4, "sh", "-c", script, opens)
    assert done.stdout.splitlines() == ["0,1,2,3 No such device or address"] * 3  # not forbidden

    def paused():
        queues = pq.json("alloc", "list")
        return {queue["name"]: queue["reason"] for queue in queues if queue["state"] == "paused"}

    until(lambda: "Slurm gave the job 0" in paused().get("shared", ""))
    notes = paused()
    assert "add `omit: [gres]`" in notes["gres"]
    assert "Give an account" in notes["unpaid"]
    assert "many" not in notes
    shown = pq("alloc", "list").stdout
    assert "maximum of 3 jobs" in shown
    assert "Two-factor" not in shown
