"""Slurm as a `BatchSystem`."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from autoalloc.backends.slurm import period
from autoalloc.backends.slurm.omit import GPUS_OF_STEPS, OMISSIBLE, OMITTED
from autoalloc.backends.system import (
    BatchSystem,
    EnclosingJob,
    Grant,
    Installation,
    JobShape,
    Period,
    Query,
    Reserved,
    Variables,
    positive_number,
)
from autoalloc.backends.traits import PartitionTraits

if TYPE_CHECKING:
    from autoalloc.backends.base import Backend, Order
    from autoalloc.backends.host import Host
    from autoalloc.backends.partition import Ask, Partition
    from autoalloc.queue import Queue

_SITE_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_MPI_TYPE")

_VARIABLES = Variables(
    job_id="SLURM_JOB_ID",
    job_name="SLURM_JOB_NAME",
    array_index=("SLURM_ARRAY_TASK_ID",),
    job_prefixes=("SLURM_", "SLURMD_"),
    job_others=("ENVIRONMENT",),
    command_prefixes=("SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SCANCEL_", "SINFO_"),
    # These say which cluster to talk to, and who pays.
    kept_for_commands=(
        *(*_SITE_SETTINGS, "SLURM_CLUSTERS", "SLURM_JWT"),
        *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_WCKEY"),
    ),
    kept_for_tasks=(*_SITE_SETTINGS, "SLURM_TIME_FORMAT"),
    # The server's own variables may describe a step, and would then shape the workers' step.
    launcher_prefixes=(),
    inherited=(
        *("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CLUSTER_NAME", "SLURM_CONF", "SLURM_CONF_SERVER"),
        *("SLURM_JOB_PARTITION", "SLURM_JOB_ACCOUNT", "SLURM_JOB_QOS", "SLURM_JOB_USER"),
        *("SLURM_JOB_UID", "SLURM_JOB_GID", "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"),
        *("SLURM_WORKING_CLUSTER", "SLURM_SUBMIT_HOST", "SLURMD_NODENAME"),
        *("SLURM_JOB_RESERVATION", "SLURM_PRIO_PROCESS", "SLURM_JOB_GROUP"),
        *("SLURM_TOPOLOGY_ADDR", "SLURM_TOPOLOGY_ADDR_PATTERN", "SLURM_NETWORK"),
        *(OMITTED, GPUS_OF_STEPS),
    ),
    per_node=(
        *("SLURMD_NODENAME", "SLURM_NODEID", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"),
        *("SLURM_JOB_GPUS", "SLURM_TOPOLOGY_ADDR", "SLURM_PROCID", "SLURM_GTIDS"),
    ),
    own=(
        r"SLURMD_.*|SRUN_.*|SBATCH_.*|(HYDRA|I_MPI_HYDRA)_(BOOTSTRAP|LAUNCHER).*|.*_plm_slurm_args"
        r"|SLURM_(ARRAY|CPU|DIST|GPU|HET|JOB_(CPUS|GPUS|NODE|NUM|NAME|DEPENDENCY|LICENSES|SEGMENT"
        r"|EXCLUSIVE|OVERSUBSCRIBE)"
        r"|MEM|N(NODES|ODE|PROCS|TASKS)|PMI|PQ|SHARDS|SRUN|STEP|TASK|THREADS|TRES|CONTAINER).*"
        r"|SLURM_(EXACT|EXCLUSIVE|EXPORT_ENV|GRES|GTIDS|HINT|HOSTFILE|LAUNCH_NODE_IPADDR|LOCALID"
        r"|NO_KILL|OOM_?KILL_?STEP|OPEN_MODE|OVERCOMMIT|OVERLAP|PROCID|PROFILE|RESTART_COUNT|RLIMIT_.*"
        r"|SCRIPT_CONTEXT|STD.*MODE|SUBMIT_DIR|UMASK|WHOLE|JOB_?ID|JOB_SLUID|MPI_TYPE=none|KILL_BAD_EXIT=0)"
    ),
    node_name="SLURMD_NODENAME",
    node_place="SLURM_NODEID",
)

_ARRAY_VARIABLES = tuple(
    f"SLURM_ARRAY_{name}" for name in ("JOB_ID", "TASK_MIN", "TASK_MAX", "TASK_COUNT", "TASK_STEP")
)

_RESERVED_OPTIONS: dict[str, Reserved] = {
    **dict.fromkeys(["-N", "--nodes"], "nodes"),
    **dict.fromkeys(["-t", "--time"], "walltime"),
    **dict.fromkeys(["-J", "--job-name"], "name"),
    **dict.fromkeys(["-a", "--array", "-W", "--wait", "--wrap", "--test-only"], "one job"),
}


class Slurm(BatchSystem):
    name = "slurm"
    variables = _VARIABLES
    installation = Installation(
        submit_command="sbatch",
        survey_command="scontrol",
        files=("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"),
        variable_prefix="SLURM_",
    )
    has_srun = True
    names_gpus = True
    counts_exclusive_cpus = True

    def backend(self, host: Host) -> Backend:
        from autoalloc.backends.slurm.backend import SlurmBackend

        return SlurmBackend(host)

    def partitions(self, ask: Ask) -> list[Partition]:
        from autoalloc.backends.slurm import survey

        return survey.partitions(ask)

    def partition_traits(self, ask: Ask) -> dict[str, PartitionTraits]:
        from autoalloc.backends.slurm import survey

        return survey.traits(ask)

    def users_jobs(self, ask: Ask) -> set[str] | None:
        from autoalloc.backends.base import BackendError

        try:
            return set(
                ask("squeue", "--me", "--all", "-h", "-r", "-t", "all", "-o", "%A %F").split()
            )
        except BackendError as error:
            # Slurm's programs are installed here, but no cluster is set up for them.
            return set() if "establish a configuration source" in str(error) else None

    def reserved_by(self, word: str, previous: str) -> Reserved | None:
        # sbatch accepts any start of a long option, and short ones run together, as in -HN2.
        options = []
        if long := re.match(r"--[\w-]+", word):
            options = [name for name in _RESERVED_OPTIONS if name.startswith(long[0])]
        elif short := re.match(r"-([HOQsvW]*\w)", word):
            options = [f"-{letter}" for letter in short[1]]
        return next(filter(None, map(_RESERVED_OPTIONS.get, options)), None)

    def queue_fault(self, queue: Queue, quoted: Callable[[str], str]) -> tuple[str, str] | None:
        # Any other value is safe, as it reaches sbatch as an argument of its own.
        if unknown := [name for name in queue.omit if name not in OMISSIBLE]:
            known = ", ".join(sorted(OMISSIBLE))
            return "omit", f"{quoted(unknown[0])} cannot be omitted. On Slurm, these can: {known}."
        return None

    def enclosing_job(self, environment: Mapping[str, str]) -> EnclosingJob | None:
        from autoalloc.backends.slurm import enclosing

        return enclosing.read_job(environment)

    async def launch_command(
        self, host: Host, order: Order, job: str, command: Sequence[str]
    ) -> Sequence[str]:
        from autoalloc.backends.slurm import enclosing

        return await enclosing.srun_command(host, order, job, command)

    async def signal_workers(self, host: Host, order: Order, job: str) -> bool:
        from autoalloc.backends.slurm import enclosing

        return await enclosing.signal_step(host, order, job)

    def grant(self, environment: Mapping[str, str]) -> Grant | None:
        def number(name: str) -> int:
            return positive_number(environment, name) or 0

        cpus = number("SLURM_CPUS_ON_NODE")
        if not cpus:
            return None  # as in the shell that salloc starts on the login node
        # With one thread to a core, Slurm lists the idle threads too, but gives them no memory.
        counted = (
            cpus if self.counts_threads(environment) else number("SLURM_CPUS_PER_TASK") or cpus
        )
        megabytes = (
            number("SLURM_MEM_PER_NODE")
            or number("SLURM_MEM_PER_CPU") * counted
            or number("SLURM_MEM_PER_GPU") * number("SLURM_GPUS_ON_NODE")
        )
        return Grant(cpus, megabytes << 20 or None)

    def counts_threads(self, environment: Mapping[str, str]) -> bool:
        return environment.get("SLURM_THREADS_PER_CORE") != "1"

    def seconds_left(self, job: str, environment: Mapping[str, str], query: Query) -> float | None:
        plain = {n: value for n, value in environment.items() if not n.startswith("SQUEUE_")}
        listing = query(period.period_command(job), plain | period.TIME_FORMAT)
        listing += "\n" + query(period.clock_command(job), plain)
        left = period.read_seconds_left(listing, time.time())
        if left is None and (end := positive_number(environment, "SLURM_JOB_END_TIME")):
            start = positive_number(environment, "SLURM_JOB_START_TIME")
            return period.seconds_until(end, start, time.time())
        return left

    def job_variables(self, shape: JobShape) -> dict[str, str]:
        nodes, own = shape.nodes, shape.nodes[shape.node_rank]
        tasks = str(sum(node.ranks for node in nodes))
        found = {
            "SLURM_NNODES": str(len(nodes)),
            "SLURM_JOB_NUM_NODES": str(len(nodes)),
            "SLURM_NTASKS": tasks,
            "SLURM_NPROCS": tasks,
            "SLURM_TASKS_PER_NODE": repeated(node.ranks for node in nodes),
            "SLURM_JOB_CPUS_PER_NODE": repeated(node.cpus for node in nodes),
            "SLURM_CPUS_PER_TASK": str(min(node.cpus_per_rank for node in nodes)),
            "SLURM_CPUS_ON_NODE": str(own.cpus),
            "SLURM_NODEID": str(shape.node_rank),
            "SLURM_PROCID": str(shape.node_rank),
            "SLURM_LOCALID": "0",
            "SLURM_GTIDS": str(shape.node_rank),
            "SLURMD_NODENAME": own.host,
            "SLURM_JOB_PARTITION": shape.queue,
            "SLURM_SUBMIT_DIR": shape.folder,
        } | node_list_variables([node.host for node in nodes])
        if len({node.ranks for node in nodes}) == 1:
            found["SLURM_NTASKS_PER_NODE"] = str(own.ranks)
        if own.gpus:
            found["SLURM_GPUS_ON_NODE"] = str(len(own.gpus))
            found["SLURM_JOB_GPUS"] = ",".join(own.gpus)
        if shape.mem:
            found["SLURM_MEM_PER_NODE"] = str(-(-shape.mem >> 20))  # megabytes, rounded up
        return found

    def array_variables(self, job: int, array: Sequence[int]) -> dict[str, str]:
        return dict(zip(_ARRAY_VARIABLES, map(str, (job, *array)), strict=True))

    def task_id(self, number: int, array: tuple[int, int] | None) -> str:
        return str(number)

    def script_variables(self, task_id: str, attempt: int, period: Period) -> dict[str, str]:
        found = dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), task_id)
        found["SLURM_JOB_START_TIME"] = str(int(period.start))
        found |= {} if period.end is None else {"SLURM_JOB_END_TIME": str(int(period.end))}
        return found | ({"SLURM_RESTART_COUNT": str(attempt - 1)} if attempt > 1 else {})

    def id_prefixes(
        self, job: str, environment: Mapping[str, str], query: Query
    ) -> set[int] | None:
        if not job.isdecimal() or not int(job) >> 26:  # a federation's ids all have such a prefix
            return {0}
        clusters = re.findall(r"\bID:(\d+)", query(["scontrol", "show", "federation"], environment))
        return {0, int(job) >> 26, *map(int, clusters)} if clusters else None

    def default_threads(self, environment: Mapping[str, str]) -> str | None:
        return None


def node_list_variables(names: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), ",".join(names))


def repeated(counts: Iterable[int]) -> str:
    """Counts per node in Slurm's short form, such as `8(x2),4`."""
    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
