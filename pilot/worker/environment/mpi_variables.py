"""The variables that keep mpirun, mpiexec and torchrun within a task."""

from collections.abc import Sequence

from pilot.worker.environment.hostfiles import HostFiles, Part
from pilot.worker.wrappers.binding import Rank, cpus_of
from pilot.worker.wrappers.calling import PROGRAMS
from pilot.worker.wrappers.ranks import NO_POLICY
from pilot.worker.wrappers.shares import Share

# Open MPI 4 and 5 start each rank through the program that these name: `bin/mpi-rank`.
RANK_STARTERS = (
    "OMPI_MCA_orte_fork_agent",
    "PRTE_MCA_odls_base_exec_agent",
)
# Its path is the agent's and this, so that another node turns both into its own at once.
RANK_SUFFIX = "-rank"
BINDING_VARIABLES = (*RANK_STARTERS, "HYDRA_BINDING", "PALS_CPU_BIND", "PRTE_MCA_prte_hetero_nodes")


def for_mpi(
    parts: Sequence[Part], files: HostFiles, agent: str, has_own_folders: bool
) -> dict[str, str]:
    # What a host counts for that a host file names only once, as users' own files do.
    hostfile, slots = files.hostfile, str(min(part.ranks for part in parts))
    found = {
        # Open MPI up to 4. Its binding is off, since `bin/mpi-rank` binds each rank.
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_plm_rsh_agent": agent,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "OMPI_MCA_orte_set_default_slots": slots,
        "OMPI_MCA_ras": "^slurm,tm,pbs",
        "OMPI_MCA_hwloc_base_binding_policy": NO_POLICY,
        # Open MPI 5.
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": agent,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "PRTE_MCA_prte_set_default_slots": slots,
        "PRTE_MCA_ras": "^slurm,tm,pbs",
        "PRTE_MCA_hwloc_default_binding_policy": NO_POLICY,
        # MPICH. The agent passes the environment on. Hydra would give all nodes this one's GPU ids.
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": agent,
        "HYDRA_HOST_FILE": files.for_hydra,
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
    if len({part.gpus for part in parts}) > 1 or (has_own_folders and len(parts) > 1):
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


def for_pals(parts: Sequence[Part], nodefile: str) -> dict[str, str]:
    """Cray's mpiexec, which starts one rank unless it is told otherwise."""
    return {
        "PALS_NRANKS": str(sum(part.ranks for part in parts)),
        "PALS_PPN": str(parts[0].ranks),
        "PALS_DEPTH": str(min(part.cpus_per_rank for part in parts)),
        "PALS_HOSTFILE": nodefile,
    }


def for_binding(shares: Sequence[Share], agent: str) -> dict[str, str]:
    """The variables that give each rank CPUs of its own, within the task's."""
    found = {}
    shares_a_host = len({share.host for share in shares}) < len(shares)
    is_current = all(share.ranks for share in shares)  # a worker of 0.1.0 has no such program
    if is_current and (shares_a_host or any(len(share.cores) > 1 for share in shares)):
        found = dict.fromkeys(RANK_STARTERS, f"{agent}{RANK_SUFFIX}")
    if not all(share.cores and not share.moves for share in shares):
        return found
    if len({share.cpus for share in shares}) > 1:  # or Open MPI 5 binds as on the first node
        found["PRTE_MCA_prte_hetero_nodes"] = "1"
    # MPICH and PALS take one binding for all nodes.
    first, is_uniform = shares[0], len({(share.cores, share.ranks) for share in shares}) == 1
    if is_uniform:
        ranks = (Rank(local, first.ranks) for local in range(first.ranks))
        masks = [list(map(str, sorted(cpus_of(first, range(first.size), rank)))) for rank in ranks]
        found["PALS_CPU_BIND"] = f"list:{':'.join(map(','.join, masks))}"
        hydra = f"user:{','.join(map('+'.join, masks))}"
    else:  # these count within the CPUs that `topology.py` lets it see
        each = min(max(share.size // share.ranks, 1) for share in shares)
        hydra = f"{'core' if first.threads == 1 else 'hwthread'}:{each}"
    return found | ({"HYDRA_BINDING": hydra} if first.ranks > 1 else {})
