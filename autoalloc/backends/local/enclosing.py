"""The batch job that the user made and started pq in: what it has, and how to reach its nodes."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from autoalloc.backends.base import BackendError, Order
from autoalloc.backends.environment import outside_any_job
from autoalloc.backends.host import Host
from autoalloc.backends.pbs import pbsdsh
from autoalloc.backends.slurm.sbatch import SRUN

_LAUNCH_SCRIPT = "launch.sh"


class JobEnded(BackendError):
    """A server that was started under salloc runs on the login node, and outlives the job."""

    def __init__(self) -> None:
        super().__init__(
            "The allocation in which the server was started has ended. "
            "Run `pq server restart` in a new one, or `pq init` to let pq buy its own."
        )


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("PBS_JOBID")


def as_granted(order: Order) -> Order:
    """The order for workers that each offer their own node's CPUs: nodes may differ."""
    return replace(order, queue=replace(order.queue, cpus=None))


def launch_environment() -> dict[str, str]:
    """Slurm's variables go: they may describe a step, and would shape the workers' one."""
    pbs = {name: value for name, value in os.environ.items() if name.startswith("PBS_")}
    return outside_any_job(os.environ) | pbs


async def launcher(host: Host, order: Order, command: Sequence[str]) -> Sequence[str]:
    """The command that runs a node script's `command` once on each node."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return await _srun(host, order, command, job)
    if not job_id():
        raise JobEnded
    folder = host.place(order).folder
    await pbsdsh.save_environment(host, folder)
    await host.write(order, _LAUNCH_SCRIPT, pbsdsh.launch_script(order, folder))
    return ["bash", f"{folder}/{_LAUNCH_SCRIPT}"]


async def _srun(host: Host, order: Order, command: Sequence[str], job: str) -> Sequence[str]:
    done = await host.run(["squeue", "-h", "-j", job, "-o", "%e"], env={"SLURM_TIME_FORMAT": "%s"})
    end = done.stdout.strip()
    if "Invalid job id" in done.stderr or not (done.code or end):
        raise JobEnded
    step = [f"--jobid={job}", f"--job-name={order.token}", "--mem=0"]
    step += [f"--nodes={order.nodes}", f"--ntasks={order.nodes}"]
    step.append(f"--nodelist={','.join(order.queue.hosts)}")
    if order.queue.gpus:
        step.append(f"--gres=gpu:{order.queue.gpus}")
    ends = ["--ends-at", end] if end.isdecimal() else []
    return [*SRUN, *step, *command, "--batch-id", job, *ends]


async def ask_to_end(host: Host, order: Order) -> bool:
    """Sends the workers SIGTERM, if the launcher would not: srun turns it into SIGKILL."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return False
    try:
        steps = await host.run(["squeue", "-h", "--steps", "-j", job, "-o", "%i %j"])
        ours = re.findall(rf"^(\S+) {order.token}$", steps.stdout, re.MULTILINE)
        return bool(ours) and not (await host.run(["scancel", "--signal=TERM", *ours])).code
    except BackendError:
        return False
