"""The batch job that the user made and started pq in: what it has, and how to reach its nodes."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from autoalloc.backends.base import BackendError, Order
from autoalloc.backends.environment import outside_any_job
from autoalloc.backends.sbatch import SRUN
from autoalloc.backends.shell import Shell


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("PBS_JOBID")


def as_granted(order: Order) -> Order:
    """The order for workers that each offer their own node's CPUs: nodes may differ."""
    return replace(order, queue=replace(order.queue, cpus=None))


def launch_environment() -> dict[str, str]:
    """Slurm's variables go: they may describe a step, and would shape the workers' one."""
    pbs = {name: value for name, value in os.environ.items() if name.startswith("PBS_")}
    return outside_any_job(os.environ) | pbs


async def launcher(shell: Shell, order: Order, command: Sequence[str]) -> Sequence[str]:
    """The command that runs a node script's `command` once on each node."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        raise BackendError("The server is no longer inside the allocation that it started in.")
    step = [f"--jobid={job}", f"--job-name={order.token}", f"--nodes={order.nodes}"]
    step += [f"--ntasks={order.nodes}", "--mem=0"]
    if order.queue.gpus:
        step.append(f"--gres=gpu:{order.queue.gpus}")
    done = await shell.run(["squeue", "-h", "-j", job, "-o", "%e"], env={"SLURM_TIME_FORMAT": "%s"})
    ends = ["--ends-at", done.stdout.strip()] if done.stdout.strip().isdecimal() else []
    return [*SRUN, *step, *command, "--batch-id", job, *ends]


async def ask_to_end(shell: Shell, order: Order) -> bool:
    """Sends the workers SIGTERM, if the launcher would not: srun turns it into SIGKILL."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return False
    try:
        steps = await shell.run(["squeue", "-h", "--steps", "-j", job, "-o", "%i %j"])
        ours = re.findall(rf"^(\S+) {order.token}$", steps.stdout, re.MULTILINE)
        return bool(ours) and not (await shell.run(["scancel", "--signal=TERM", *ours])).code
    except BackendError:
        return False
