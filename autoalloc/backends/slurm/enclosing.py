"""The Slurm job that the user started the server in: what it has, and how to reach its nodes."""

import re
import subprocess
import time
from collections.abc import Mapping, Sequence

from autoalloc.backends.base import BackendError, EnclosingJobEnded, Order
from autoalloc.backends.host import Host
from autoalloc.backends.slurm.period import (
    TIME_FORMAT,
    clock_command,
    period_command,
    read_seconds_left,
)
from autoalloc.backends.slurm.sbatch import SRUN
from autoalloc.backends.system import EnclosingJob, positive_number


def read_job(environment: Mapping[str, str]) -> EnclosingJob | None:
    job, nodelist = environment.get("SLURM_JOB_ID"), environment.get("SLURM_JOB_NODELIST")
    if not job or not nodelist:
        return None
    details = _scontrol("--details", "show", "job", job)
    if re.search(r"Invalid job id|JobState=(?!RUNNING|CONFIGURING|SUSPENDED)", details):
        return None  # the variables outlived their job, as they do in tmux
    hosts = tuple(_scontrol("show", "hostnames", nodelist).splitlines())
    if not hosts or any(" " in host for host in hosts):
        # Without Slurm's commands, as in a container, only this node can be reached.
        return EnclosingJob(hosts=()) if environment.get("SLURMD_NODENAME") else None
    cpus = re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return EnclosingJob(
        hosts,
        cpus=max(map(int, cpus), default=None),
        gpus=_fewest_gpus(details, environment),
        mem=_least_memory(details),
    )


def _scontrol(*arguments: str) -> str:
    """What scontrol printed, or else its errors. Empty if it is missing or does not answer."""
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, timeout=15)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout or done.stderr).decode(errors="replace")


def _fewest_gpus(details: str, environment: Mapping[str, str]) -> int:
    """The GPUs of the node with fewest, since a step must ask each node for the same number."""
    counts = [
        sum(map(int, re.findall(r"\bgpu(?::[^:,]+)?:(\d+)\(IDX", line)))
        for line in re.findall(r"^ +Nodes=\S+ CPU_IDs=.*", details, re.MULTILINE)
    ]
    return min(counts, default=positive_number(environment, "SLURM_GPUS_ON_NODE") or 0)


def _least_memory(details: str) -> int | None:
    """The memory of the node with least. Workers cannot read it, as their step has --mem=0."""
    megabytes = re.findall(r"^ +Nodes=\S+ CPU_IDs=\S+ Mem=(\d+)", details, re.MULTILINE)
    return min(map(int, megabytes), default=0) << 20 or None


async def srun_command(host: Host, order: Order, job: str, command: Sequence[str]) -> list[str]:
    """A step of `job`, named after the order, that runs `command` once on each node."""
    done = await host.run(period_command(job), env=TIME_FORMAT)
    if "Invalid job id" in done.stderr or not (
        done.code or re.search("^period=", done.stdout, re.M)
    ):
        raise EnclosingJobEnded
    step = [f"--jobid={job}", f"--job-name={order.token}", "--mem=0"]
    step += [f"--nodes={order.nodes}", f"--ntasks={order.nodes}"]
    step.append(f"--nodelist={','.join(order.queue.hosts)}")
    if order.queue.gpus:
        step.append(f"--gres=gpu:{order.queue.gpus}")
    clock = await host.run(clock_command(job))
    left = read_seconds_left(done.stdout + clock.stdout, time.time())
    ends = [] if left is None else ["--seconds-left", f"{left:.0f}@{time.time():.0f}"]
    return [*SRUN, *step, *command, "--batch-id", job, *ends]


async def signal_step(host: Host, order: Order, job: str) -> bool:
    """Sends SIGTERM to the order's step with scancel. srun would turn it into SIGKILL."""
    try:
        steps = await host.run(["squeue", "-h", "--steps", "-j", job, "-o", "%i %j"])
        ours = re.findall(rf"^(\S+) {order.token}$", steps.stdout, re.MULTILINE)
        return bool(ours) and not (await host.run(["scancel", "--signal=TERM", *ours])).code
    except BackendError:
        return False
