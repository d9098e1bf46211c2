"""What the Slurm or PBS job around this process has on this node."""

import re
import subprocess
import time
from collections.abc import Mapping
from typing import NamedTuple

SLURM, PBS = "slurm", "pbs"
_PATIENCE = 20


class BatchJob(NamedTuple):
    system: str | None = None
    batch_id: str | None = None
    cpus: int | None = None  # the batch system's, which may be threads
    mem: int | None = None


def read_batch_job(environment: Mapping[str, str]) -> BatchJob:
    def number(name: str) -> int | None:
        value = environment.get(name, "")
        return int(value) or None if value.isdecimal() else None

    if job := environment.get("SLURM_JOB_ID"):
        cpus = number("SLURM_CPUS_ON_NODE")
        if cpus is None:
            return BatchJob()  # salloc's shell, which is on none of the job's nodes
        megabytes = (
            number("SLURM_MEM_PER_NODE")
            or (number("SLURM_MEM_PER_CPU") or 0) * cpus
            or (number("SLURM_MEM_PER_GPU") or 0) * (number("SLURM_GPUS_ON_NODE") or 0)
        )
        return BatchJob(SLURM, job, cpus, megabytes << 20 or None)
    if job := environment.get("PBS_JOBID"):
        return BatchJob(PBS, job, number("NCPUS") or number("PBS_NUM_PPN"))
    return BatchJob()


def ask_end(batch_job: BatchJob, environment: Mapping[str, str]) -> float | None:
    """When the job's walltime is over, in seconds since the epoch, if that can be learned."""
    if batch_job.batch_id is None:
        return None
    if batch_job.system == PBS:
        return parse_pbs_end(_ask(["qstat", "-f", batch_job.batch_id], environment))
    plain = {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")}
    end = environment.get("SLURM_JOB_END_TIME") or _ask(
        ["squeue", "-h", "-j", batch_job.batch_id, "-o", "%e"], plain | {"SLURM_TIME_FORMAT": "%s"}
    )
    return float(end) if end.isdecimal() else None


def parse_pbs_end(listing: str) -> float | None:
    started = re.search(r"^\s+(?:stime|start_time) = (.+)$", listing, re.MULTILINE)
    walltime = re.search(r"^\s+Resource_List.walltime = (\d+):(\d+):(\d+)$", listing, re.MULTILINE)
    if not started or not walltime:
        return None
    try:
        start = time.mktime(time.strptime(started[1].strip()))
    except ValueError:
        return None
    hours, minutes, seconds = map(int, walltime.groups())
    return start + hours * 3600 + minutes * 60 + seconds


def _ask(command: list[str], environment: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True,
            timeout=_PATIENCE,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()
