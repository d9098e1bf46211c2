"""The variables that keep MPI launchers and batch scripts within a task."""

import functools
import itertools
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence

from pilot.protocol.messages import Run
from pilot.worker.environment.hostfiles import Part

PROGRAMS = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/bin"

# Those that are as true of a task as of the allocation.
_OF_THE_SLURM_JOB = (
    *("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CLUSTER_NAME", "SLURM_CONF", "SLURM_CONF_SERVER"),
    *("SLURM_JOB_PARTITION", "SLURM_JOB_ACCOUNT", "SLURM_JOB_QOS", "SLURM_JOB_USER"),
    *("SLURM_JOB_UID", "SLURM_JOB_GID", "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"),
    *("SLURM_WORKING_CLUSTER", "SLURM_SUBMIT_HOST", "SLURMD_NODENAME"),
)
_OF_THE_PBS_JOB = (
    *("PBS_JOBID", "PBS_QUEUE", "PBS_ENVIRONMENT", "PBS_JOBDIR", "PBS_ACCOUNT", "PBS_CONF_FILE"),
    *("PBS_O_HOME", "PBS_O_HOST", "PBS_O_LOGNAME", "PBS_O_QUEUE"),
)


def for_mpi(parts: Sequence[Part], hostfile: str, agent: str, has_tmpdir: bool) -> dict[str, str]:
    found = {
        # Open MPI up to 4. It would otherwise bind outside the CPUs that it inherits.
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_plm_rsh_agent": agent,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_set_default_slots": "1",
        "OMPI_MCA_ras": "^slurm,tm,pbs",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        # Open MPI 5.
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": agent,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_set_default_slots": "1",
        "PRTE_MCA_ras": "^slurm,tm,pbs",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        # MPICH. The agent carries the environment; Hydra would put this node's GPUs on top.
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": agent,
        "HYDRA_HOST_FILE": hostfile,
        "HYDRA_ENV": "none",
        # Intel MPI.
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": agent,
        "I_MPI_HYDRA_HOST_FILE": hostfile,
        "I_MPI_HYDRA_BRANCH_COUNT": "0",
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
        "I_MPI_PERHOST": str(parts[0].ranks),
    }
    if any(part.cpus > part.ranks for part in parts):  # for `--cpus 4 mpirun -n 4`
        found["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
        # By core, its default, it would put all ranks on the first node.
        found["PRTE_MCA_rmaps_default_mapping_policy"] = "slot:oversubscribe"
    if len({part.gpus for part in parts}) > 1 or (has_tmpdir and len(parts) > 1):
        found["I_MPI_GTOOL"] = f"{PROGRAMS}/own-node:all"  # it has no HYDRA_ENV=none
    return found


def for_torchrun(parts: Sequence[Part], rank: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": parts[0].host,
        "PET_MASTER_ADDR": parts[0].host,
        "PET_NNODES": str(len(parts)),
        "PET_NODE_RANK": str(rank),
        "PET_NPROC_PER_NODE": str(parts[rank].ranks),
    }


def for_slurm(parts: Sequence[Part], rank: int, mem: int, cwd: str) -> dict[str, str]:
    """What sbatch would set for a job of just this size."""
    own, tasks = parts[rank], str(sum(part.ranks for part in parts))
    found = {
        "SLURM_NNODES": str(len(parts)),
        "SLURM_JOB_NUM_NODES": str(len(parts)),
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_TASKS_PER_NODE": _repeated(part.ranks for part in parts),
        "SLURM_JOB_CPUS_PER_NODE": _repeated(part.cpus for part in parts),
        "SLURM_CPUS_PER_TASK": str(min(part.cpus_per_rank for part in parts)),
        "SLURM_CPUS_ON_NODE": str(own.cpus),
        "SLURM_NODEID": str(rank),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": "0",
        "SLURM_SUBMIT_DIR": cwd,
    } | for_slurm_nodes([part.host for part in parts])
    if len({part.ranks for part in parts}) == 1:
        found["SLURM_NTASKS_PER_NODE"] = str(own.ranks)
    if own.gpus:
        found["SLURM_GPUS_ON_NODE"] = str(len(own.gpus))
        found["SLURM_JOB_GPUS"] = ",".join(own.gpus)
    if mem:
        found["SLURM_MEM_PER_NODE"] = str(-(-mem >> 20))
    return found


def for_slurm_nodes(names: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), ",".join(names))


def for_srun(worker: Mapping[str, str], path: str) -> dict[str, str]:
    """What `bin/srun` needs. Slurm passes variables on even under --export=NONE if named so."""
    found = _picked(worker, _OF_THE_SLURM_JOB)
    if real := shutil.which("srun", path=path) or shutil.which("srun", path=worker.get("PATH")):
        found["PATH"] = f"{PROGRAMS}:{path}"
        found["SLURM_PQ_ALLOCATION"] = worker.get("SLURM_JOB_NODELIST", "")
        if not real.startswith(PROGRAMS):
            found["SLURM_PQ_SRUN"] = real
    return found


def srun_share(
    name: str, gpu_variable: str, gpus: Sequence[str], cpus: tuple[int, ...], sign: str
) -> str:
    """One node's line in `SLURM_PQ_SHARES`, which `bin/task-prolog` reads."""
    return f"{name}|{gpu_variable}={','.join(gpus)}|{_spans(cpus)}|{sign}"


def for_pbs(parts: Sequence[Part], rank: int, hostfile: str, cwd: str) -> dict[str, str]:
    return {
        "PBS_NODEFILE": hostfile,
        "PBS_NODENUM": str(rank),
        "PBS_O_WORKDIR": cwd,
        "NCPUS": str(parts[rank].cpus),
        "PBS_NUM_NODES": str(len(parts)),
        "PBS_NUM_PPN": str(parts[rank].ranks),
        "PBS_NP": str(sum(part.ranks for part in parts)),
    }


def of_pbs_job(worker: Mapping[str, str]) -> dict[str, str]:
    return _picked(worker, _OF_THE_PBS_JOB)


def for_array(dialect: str, run: Run) -> dict[str, str]:
    if run.array is None:
        return {}
    if dialect == "pbs":
        return dict.fromkeys(("PBS_ARRAY_INDEX", "PBS_ARRAYID"), str(run.task)) | {
            "PBS_ARRAY_ID": f"{run.job}[]"
        }
    names = ("JOB_ID", "TASK_ID", "TASK_MIN", "TASK_MAX", "TASK_COUNT")
    values = (run.job, run.task, *run.array)
    return {f"SLURM_ARRAY_{name}": str(value) for name, value in zip(names, values, strict=True)}


def _picked(environment: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: environment[name] for name in names if name in environment}


@functools.lru_cache(1024)
def _spans(ids: tuple[int, ...]) -> str:
    """Such as `0-63,128-191`. One variable holds all nodes', and Linux bounds its length."""
    runs = itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" for span in spans)


def _repeated(counts: Iterable[int]) -> str:
    """Such as `8(x2),4`."""
    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
