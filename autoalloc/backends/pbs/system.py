"""PBS as a `BatchSystem`."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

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

_SITE_SETTINGS = ("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_EXEC", "PBS_HOME", "PBS_SERVER")

_VARIABLES = Variables(
    job_id="PBS_JOBID",
    job_name="PBS_JOBNAME",
    array_index=("PBS_ARRAY_INDEX", "PBS_ARRAYID"),
    job_prefixes=("PBS_",),
    job_others=("ENVIRONMENT", "NCPUS"),
    command_prefixes=(),
    kept_for_commands=_SITE_SETTINGS,
    kept_for_tasks=_SITE_SETTINGS,
    launcher_prefixes=("PBS_",),  # pbsdsh finds its job through them
    inherited=(
        *("PBS_JOBID", "PBS_QUEUE", "PBS_ENVIRONMENT", "PBS_JOBDIR", "PBS_ACCOUNT"),
        *("PBS_CONF_FILE", "PBS_O_HOME", "PBS_O_HOST", "PBS_O_LOGNAME", "PBS_O_QUEUE"),
    ),
    per_node=("PBS_NODEFILE", "PBS_NODENUM"),
    own=r"NCPUS|PBS_(O_.*|ARRAY.*|JOB(COOKIE|ID|NAME)|MOMPORT|NODEFILE|NODENUM|TASKNUM|PQ_.*|VMEM)",
    node_place="PBS_NODENUM",
    witness="PBS_PQ_WITNESS",
)

# Options of qsub, and resources after its -l.
_RESERVED_OPTIONS: dict[str, Reserved] = {
    **dict.fromkeys(["select", "nodes", "nodect"], "nodes"),
    "walltime": "walltime",
    "-N": "name",
    **dict.fromkeys(["-I", "-J", "-z"], "one job"),
}

_OMISSIBLE = ("select", "place", "ncpus", "ngpus", "gpu-type", "mem", "f", "m", "r")

_USAGE_LAG = 150  # PBS measures a job every two minutes. Within that, the date is believed.


class Pbs(BatchSystem):
    name = "pbs"
    variables = _VARIABLES
    installation = Installation(
        submit_command="qsub",
        survey_command="qstat",
        files=("/etc/pbs.conf",),
        variable_prefix="PBS_",
    )
    has_srun = False
    names_gpus = False  # only where the site has the cgroups hook
    counts_exclusive_cpus = False  # NCPUS is 1 on an exclusive node of any size

    def backend(self, host: Host) -> Backend:
        from autoalloc.backends.pbs.backend import PbsBackend

        return PbsBackend(host)

    def partitions(self, ask: Ask) -> list[Partition]:
        from autoalloc.backends.pbs import survey

        return survey.partitions(ask)

    def partition_traits(self, ask: Ask) -> dict[str, PartitionTraits]:
        return {}  # PBS seldom says which nodes serve a queue

    def reserved_by(self, word: str, previous: str) -> Reserved | None:
        options = [word[:2]] if word.startswith("-") else []
        if previous == "-l" or word.startswith("-l"):
            resources = word.removeprefix("-l").split(",")
            options += [resource.partition("=")[0].strip().lower() for resource in resources]
        return next(filter(None, map(_RESERVED_OPTIONS.get, options)), None)

    def queue_fault(self, queue: Queue, quoted: Callable[[str], str]) -> tuple[str, str] | None:
        # These values become part of a -l option, where punctuation starts a chunk or a resource.
        pair = r"[\w-]+=[^:+,]+"
        if queue.constraint and not re.fullmatch(rf"{pair}(:{pair})*", queue.constraint):
            fault = "is not a list of chunk resources. Write it like model=rom:scratch=100gb."
            return "constraint", f"{quoted(queue.constraint)} {fault}"
        for key, value in (("qos", queue.qos), ("gpu_type", queue.gpu_type)):
            if value and (mark := re.search("[:+,=]", value)):
                return key, f"qsub would split {quoted(value)} at '{mark[0]}'. Give one plain name."
        return _omit_fault(queue, quoted)

    def enclosing_job(self, environment: Mapping[str, str]) -> EnclosingJob | None:
        hosts = self.hosts_in_node_file(environment) if environment.get("PBS_JOBID") else ()
        return EnclosingJob(hosts) if hosts else None

    def hosts_in_node_file(self, environment: Mapping[str, str]) -> tuple[str, ...]:
        try:
            with open(environment.get("PBS_NODEFILE", ""), errors="replace") as file:
                return tuple(dict.fromkeys(file.read().split()))
        except OSError:
            return ()

    async def launch_command(
        self, host: Host, order: Order, job: str, command: Sequence[str]
    ) -> Sequence[str]:
        from autoalloc.backends.pbs import pbsdsh

        return await pbsdsh.prepare_launch(host, order)

    async def signal_workers(self, host: Host, order: Order, job: str) -> bool:
        return False  # the launch script passes the signal on

    def grant(self, environment: Mapping[str, str]) -> Grant | None:
        cpus = positive_number(environment, "NCPUS") or positive_number(environment, "PBS_NUM_PPN")
        return Grant(cpus)

    def counts_threads(self, environment: Mapping[str, str]) -> bool:
        return False

    def seconds_left(self, job: str, environment: Mapping[str, str], query: Query) -> float | None:
        listing = query(["qstat", "-f", job], environment)
        limit = _duration(listing, "Resource_List.walltime")
        if re.search(r"^\s+job_state = Q$", listing, re.MULTILINE):  # a cached listing, too old
            limit = _duration(listing, "Resource_List.min_walltime") or limit
        if limit is None:
            return None
        used: float = _duration(listing, "resources_used.walltime") or 0
        started = re.search(r"^\s+(?:stime|start_time) = (.+)$", listing, re.MULTILINE)
        with contextlib.suppress(ValueError):
            start = time.mktime(time.strptime(started[1].strip() if started else ""))
            if used <= time.time() - start <= used + _USAGE_LAG:
                used = time.time() - start
        return limit - used

    def job_variables(self, shape: JobShape) -> dict[str, str]:
        own = shape.nodes[shape.node_rank]
        return {
            "PBS_NODEFILE": shape.hostfile,
            "PBS_NODENUM": str(shape.node_rank),
            "PBS_O_WORKDIR": shape.folder,
            "NCPUS": str(own.cpus),
            "PBS_NUM_NODES": str(len(shape.nodes)),
            "PBS_NUM_PPN": str(own.ranks),
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_QUEUE": shape.queue,
            "PBS_TASKNUM": "1",
            # Sites' own additions, which describe the job's size.
            "PBS_NNODES": str(len(shape.nodes)),
            "PBS_NCPUS": str(sum(node.cpus for node in shape.nodes)),
            "PBS_NGPUS": str(sum(len(node.gpus) for node in shape.nodes)),
            "PBS_NP": str(sum(node.ranks for node in shape.nodes)),
        }

    def array_variables(self, job: int, array: Sequence[int]) -> dict[str, str]:
        return {"PBS_ARRAY_ID": f"{job}[]"}

    def task_id(self, number: int, array: tuple[int, int] | None) -> str:
        return f"{array[0]}[{array[1]}].pq" if array else f"{number}.pq"

    def script_variables(self, task_id: str, attempt: int, period: Period) -> dict[str, str]:
        return {"PBS_JOBID": task_id}

    def id_prefixes(
        self, job: str, environment: Mapping[str, str], query: Query
    ) -> set[int] | None:
        return set()  # no server is named pq

    def default_threads(self, environment: Mapping[str, str]) -> str | None:
        return environment.get("NCPUS")  # all of the job's CPUs on that node


def _omit_fault(queue: Queue, quoted: Callable[[str], str]) -> tuple[str, str] | None:
    for name in queue.omit:
        if name not in _OMISSIBLE:
            names = ", ".join(_OMISSIBLE).replace("-", "_")
            return "omit", f"{quoted(name)} is not one of pq's options for qsub. Pick from {names}."
    if dropped := next((name for name in ("select", "place") if name in queue.omit), None):
        given = " ".join([*queue.extra_args, queue.constraint or ""])
        if queue.exclusive and not re.search(r"place=\S*excl", given):
            fault = f"without {dropped}, qsub cannot ask for exclusive nodes."
            return "omit", f"{fault} Remove `exclusive`, and set `cpus` to all of a node's."
        if queue.cpus is None and not re.search(r"ncpus=|place=\S*excl", given):
            return "omit", f"without {dropped}, qsub cannot ask for whole nodes. Add `cpus`."
    return None


def _duration(listing: str, name: str) -> int | None:
    found = re.search(rf"^\s+{name} = (\d+):(\d+):(\d+)$", listing, re.MULTILINE)
    return int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3]) if found else None
