"""Keeps the variables of an enclosing batch job or pq task out of what is started from inside it.

Each batch system names its own in `BatchSystem.variables`. Those of pq, MPI and torchrun are here.
"""

from collections.abc import Mapping

from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.scratch import SCRATCH_VARIABLES
from autoalloc.stand_ins import drop_stand_ins

# These hold ids of this host's devices, which mean nothing on another.
GPU_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)

_SYSTEMS = [system.variables for system in BATCH_SYSTEMS.values()]

_JOB_IDS = ("PQ_JOB_ID", *(system.job_id for system in _SYSTEMS))
_JOB_PREFIXES = (
    *("PQ_", "PMI_", "PMIX_", "PET_", "OMPI_COMM_WORLD_"),
    *(prefix for system in _SYSTEMS for prefix in system.job_prefixes),
)
_COMMAND_PREFIXES = tuple(prefix for system in _SYSTEMS for prefix in system.command_prefixes)
_LAUNCHER_PREFIXES = tuple(prefix for system in _SYSTEMS for prefix in system.launcher_prefixes)
_KEPT_FOR_COMMANDS = {name for system in _SYSTEMS for name in system.kept_for_commands}
_KEPT_FOR_TASKS = {"PQ_DIR", "PQ_HOST", *(n for system in _SYSTEMS for n in system.kept_for_tasks)}

# A job sets the next two groups for its own nodes. Outside a job they are the user's, and stay.
_JOB_OTHERS = {
    *("TMPDIR", "MASTER_ADDR", "MASTER_PORT"),
    *(name for system in _SYSTEMS for name in system.job_others),
}
_PARALLEL_SETTINGS = {
    *("OMP_NUM_THREADS", "HYDRA_BOOTSTRAP", "HYDRA_HOST_FILE", "HYDRA_LAUNCHER"),
    *("HYDRA_LAUNCHER_EXEC", "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP", "OMPI_MCA_plm"),
    *("OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_slurm_args", "PRTE_MCA_plm_slurm_args"),
}


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment as it would be in a plain login shell, for batch commands and workers."""
    dropped = set(GPU_VARIABLES)
    if _is_in_job(environment):
        dropped |= _JOB_OTHERS | _PARALLEL_SETTINGS | _set_by_pq(environment)
    prefixes = _JOB_PREFIXES + _COMMAND_PREFIXES
    kept = {
        name: value
        for name, value in environment.items()
        if name in _KEPT_FOR_COMMANDS or not (name in dropped or name.startswith(prefixes))
    }
    drop_stand_ins(kept)
    return kept


def for_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment of the command that starts workers on the enclosing job's nodes."""
    needed = {
        name: value
        for name, value in environment.items()
        if name.startswith(_LAUNCHER_PREFIXES) or name in SCRATCH_VARIABLES
    }
    return outside_any_job(environment) | needed


def for_submitted_task(environment: Mapping[str, str]) -> dict[str, str]:
    """A submitter's environment without what describes the job that the submitter runs in."""
    if not _is_in_job(environment):
        return dict(environment)
    dropped = _JOB_OTHERS | _set_by_pq(environment)
    kept = {
        name: value
        for name, value in environment.items()
        if name in _KEPT_FOR_TASKS or not (name in dropped or name.startswith(_JOB_PREFIXES))
    }
    for system in BATCH_SYSTEMS.values():
        is_default = environment.get("OMP_NUM_THREADS") == system.default_threads(environment)
        if is_default and system.variables.job_id in environment:
            kept.pop("OMP_NUM_THREADS", None)
    return kept


def _set_by_pq(environment: Mapping[str, str]) -> set[str]:
    """Within a pq task: the variables that hold only there, which its worker lists."""
    return set(environment.get("PQ_SET", "").split(","))


def _is_in_job(environment: Mapping[str, str]) -> bool:
    return any(name in environment for name in _JOB_IDS)
