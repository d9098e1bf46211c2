"""The variables that keep mpirun, mpiexec, srun and torchrun within a task."""

import functools
import itertools
import os
import shutil
from collections.abc import Mapping, Sequence

from pilot.worker.environment.hostfiles import Part

PROGRAMS = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/bin"


def for_mpi(parts: Sequence[Part], hostfile: str, agent: str, has_tmpdir: bool) -> dict[str, str]:
    found = {
        # Open MPI up to 4. Its binding is off, as it would bind outside the CPUs that it inherits.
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
        # MPICH. The agent passes the environment on. Hydra would give all nodes this one's GPU ids.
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
        # Open MPI 5 maps by core by default, which would put all ranks on the first node.
        found["PRTE_MCA_rmaps_default_mapping_policy"] = "slot:oversubscribe"
    if len({part.gpus for part in parts}) > 1 or (has_tmpdir and len(parts) > 1):
        found["I_MPI_GTOOL"] = f"{PROGRAMS}/own-node:all"  # Intel MPI has no HYDRA_ENV=none
    return found


def for_torchrun(parts: Sequence[Part], rank: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": parts[0].host,
        "PET_MASTER_ADDR": parts[0].host,
        "PET_NNODES": str(len(parts)),
        "PET_NODE_RANK": str(rank),
        "PET_NPROC_PER_NODE": str(parts[rank].ranks),
    }


def for_srun(worker: Mapping[str, str], path: str) -> dict[str, str]:
    """The variables that put `bin/srun` in front of the real srun.

    Their names start with SLURM_, as Slurm passes those on even under --export=NONE.
    """
    found = {}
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


@functools.lru_cache(1024)
def _spans(ids: tuple[int, ...]) -> str:
    """CPU ids as ranges, such as `0-63,128-191`, since all nodes' must fit in one variable."""
    runs = itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" for span in spans)
