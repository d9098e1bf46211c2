"""Keeps the batch job or task that the server runs in out of the allocations that it buys."""

from collections.abc import Mapping

# These describe an enclosing job or task, or silently change what a batch command does.
_PREFIXES = (
    *("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SCANCEL_", "SINFO_"),
    *("PBS_", "PQ_", "PMI_", "PMIX_", "PET_", "OMPI_COMM_WORLD_"),
)
# These say which cluster to talk to, and who pays.
_SETTINGS = frozenset(
    {
        *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"),
        *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_WCKEY"),
        *("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_EXEC", "PBS_HOME", "PBS_SERVER"),
    }
)
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "PQ_JOB_ID")
# Set by a job for its own nodes. Outside a job they are the user's choice, and stay.
_SET_BY_JOBS = frozenset(
    {
        *("TMPDIR", "ENVIRONMENT", "NCPUS", "OMP_NUM_THREADS", "MASTER_ADDR", "MASTER_PORT"),
        *("HYDRA_BOOTSTRAP", "HYDRA_HOST_FILE", "HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXEC"),
        *("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP", "OMPI_MCA_plm"),
        *("OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_slurm_args", "PRTE_MCA_plm_slurm_args"),
    }
)
# Ids of this host's devices, which mean nothing on another.
GPU_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment as it would be in a plain login shell."""
    in_job = any(name in environment for name in _JOB_IDS)
    dropped = {*GPU_VARIABLES, *(_SET_BY_JOBS if in_job else ())}
    return {
        name: value
        for name, value in environment.items()
        if name in _SETTINGS or not (name in dropped or name.startswith(_PREFIXES))
    }
