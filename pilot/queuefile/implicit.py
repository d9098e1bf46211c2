"""The one queue that there is without a file: this machine, or the allocation that pq runs in."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

from autoalloc.queue import Queue
from pilot.hardware import cpus, gpus, memory
from pilot.model.config import Config

_COMMANDS = ("sbatch", "qsub", "bsub", "flux", "oarsub", "pjsub")
_FILES = (
    *("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"),
    *("/etc/pbs.conf", "/etc/lsf.conf"),
)
_VARIABLES = ("SLURM_", "PBS_", "LSF_", "LSB_", "SGE_")
_LOCAL = Queue("local", "local", max_allocations=1)


def implicit_config() -> Config:
    if queue := _slurm_allocation() or _pbs_allocation():
        return Config({queue.name: queue}, origin="allocation")
    return Config({_LOCAL.name: _machine()}, origin="login" if _has_batch_system() else "machine")


def _machine() -> Queue:
    devices = gpus.detect(os.environ).ids
    return replace(_LOCAL, cpus=len(cpus.cores()), gpus=len(devices), mem=memory.total())


def _has_batch_system() -> bool:
    return (
        any(map(shutil.which, _COMMANDS))
        or any(map(os.path.exists, _FILES))
        or any(name.startswith(_VARIABLES) for name in os.environ)
    )


def _scontrol(*arguments: str) -> str:
    """Its output and errors; empty if it is missing or silent."""
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, timeout=15)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout or done.stderr).decode(errors="replace")


def _slurm_allocation() -> Queue | None:
    job, nodelist = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not job or not nodelist:
        return None
    details = _scontrol("--details", "show", "job", job)
    if re.search(r"Invalid job id|JobState=(?!RUNNING|CONFIGURING|SUSPENDED)", details):
        return None  # the variables outlived their job, as they do in tmux
    hosts = tuple(_scontrol("show", "hostnames", nodelist).splitlines())
    if not hosts or any(" " in host for host in hosts):
        # Without Slurm's commands, as in a container, only this node is in reach.
        return _machine() if os.environ.get("SLURMD_NODENAME") else None
    granted = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return replace(
        _LOCAL,
        hosts=hosts,
        nodes=(len(hosts),),
        cpus=max(map(int, granted), default=None),
        gpus=_granted_gpus(details),
        mem=_granted_memory(details),
    )


def _granted_gpus(details: str) -> int:
    """As many as every node has: one step cannot ask each node for a different number."""
    on_this_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
    counts = [
        sum(map(int, re.findall(r"\bgpu(?::[^:,]+)?:(\d+)\(IDX", line)))
        for line in re.findall(r"^ +Nodes=\S+ CPU_IDs=.*", details, re.MULTILINE)
    ]
    return min(counts, default=int(on_this_node) if on_this_node.isdecimal() else 0)


def _granted_memory(details: str) -> int | None:
    """As much as every node has. The workers' step takes it all, and so is told no amount."""
    megabytes = re.findall(r"^ +Nodes=\S+ CPU_IDs=\S+ Mem=(\d+)", details, re.MULTILINE)
    return min(map(int, megabytes), default=0) << 20 or None


def _pbs_allocation() -> Queue | None:
    if not os.environ.get("PBS_JOBID"):
        return None
    try:
        with open(os.environ.get("PBS_NODEFILE", ""), errors="replace") as file:
            hosts = tuple(dict.fromkeys(file.read().split()))
    except OSError:
        return None
    # NCPUS is 1 on an exclusive node of any size, so the workers have to tell.
    queue = replace(_LOCAL, hosts=hosts, nodes=(len(hosts),), gpus=_machine().gpus)
    return queue if hosts else None
