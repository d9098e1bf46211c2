"""Variables that pq sets for a task, and that the task may then set to values of its own."""

from collections.abc import Mapping

from autoalloc.stand_ins import drop_stand_ins

BASH_ENV_FILE = "bash-env"  # among the worker's programs
USER_S_BASH_ENV = "PQ_BASH_ENV"
# What pq told frameworks of a share of a GPU, as NAME=VALUE words. A value may be one item of the
# user's own comma-separated list.
GPU_DEFAULTS = "PQ_GPU_DEFAULTS"
AS_SLURM = "PQ_AS_SLURM"  # makes a task's wrappers act as the stand-ins of `pq as-slurm`


def without_pq_s(environment: Mapping[str, str]) -> dict[str, str]:
    """For a job that a task submits: those that still have pq's value are as they were before."""
    found = dict(environment)
    found.pop(AS_SLURM, None)
    drop_stand_ins(found)
    if "PQ_JOB_ID" in found and found.get("OMP_NUM_THREADS") == _cpus_per_rank(found):
        found.pop("OMP_NUM_THREADS", None)
    if found.get("BASH_ENV", "").endswith(f"/worker/bin/{BASH_ENV_FILE}"):
        del found["BASH_ENV"]
        if own := found.get(USER_S_BASH_ENV):
            found["BASH_ENV"] = own
    for word in found.pop(GPU_DEFAULTS, "").split():
        name, _, value = word.partition("=")
        if value in (items := found.get(name, "").split(",")):
            found.pop(name, None)
            if others := [item for item in items if item != value]:
                found[name] = ",".join(others)
    return found


def _cpus_per_rank(environment: Mapping[str, str]) -> str | None:
    try:
        cpus = int(environment["PQ_CPUS"]) * int(environment["PQ_NUM_NODES"])
        return str(max(cpus // int(environment["PQ_NUM_RANKS"]), 1))
    except (KeyError, ValueError, ZeroDivisionError):
        return None
