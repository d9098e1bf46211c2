"""What runs before each rank: it binds the rank, and gives it its own node's variables."""

import contextlib
import json
import os
import re
import resource
import sys
from collections.abc import Collection, Mapping
from typing import Any

from pilot.worker.wrappers import binding
from pilot.worker.wrappers.binding import Rank
from pilot.worker.wrappers.calling import MARK_BITS, RLIMIT_LOCKS, Call, Failure, agent_name
from pilot.worker.wrappers.shares import Share, read_ids, read_shares

STEP = "SLURM_PQ_STEP"  # what `srun.py` has settled for a step, as JSON
SCRATCH = "SLURM_PQ_SCRATCH"  # the name of the attempt's folder, and the variables that it is for
LAUNCHER_BINDING = "PQ_AGENT_BINDING"  # `binding_options` of an mpirun on another node
NO_POLICY = "NONE"  # for Open MPI's binding; the capitals tell it from a user's own `none`

_GPU_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    "ZE_AFFINITY_MASK",
)
FOR_LAUNCHERS = ("HWLOC_FSROOT", "HWLOC_THISSYSTEM", "HWLOC_COMPONENTS")
_BINDING_OPTION = re.compile(
    r"^--?(bind-?to|cpu-set|cpu-list|rankfile|rf$)|:pe-list=|:pe=\d+", re.I
)
_POLICIES = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")


def main(call: Call) -> int:
    if call.name == "task-prolog":
        return _task_prolog(call)
    return _mpi_rank(call) if call.name == "mpi-rank" else _pals_mpiexec(call)


def binding_options(pid: int) -> str:
    """What an mpirun's command line says about binding; empty if nothing."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            words = os.fsdecode(file.read()).split("\0")
    except OSError:
        return ""
    return " ".join(found[0].lower() for found in map(_BINDING_OPTION.search, words) if found)


def _task_prolog(call: Call) -> int:
    """Slurm runs this after the site's own task prolog, and obeys the lines that it prints."""
    environment, shares = call.environment, read_shares(call.environment)
    node = environment.get("SLURMD_NODENAME")
    index = next((n for n, share in enumerate(shares) if share.node == node), None)
    if index is None:
        raise Failure(f"{node} is not one of the task's nodes. Call srun by that name alone.")
    share, pid = shares[index], int(environment["SLURM_TASK_PID"])
    step: dict[str, Any] = json.loads(environment.get(STEP, "{}"))
    rank = Rank(
        int(environment["SLURM_LOCALID"]), environment.get("SLURM_GTIDS", "").count(",") + 1
    )
    cores, gpus = range(share.size), range(len(share.gpus))
    for nodes, *places in step.get("places", ()):
        if index in read_ids(nodes):
            cores, gpus = places
    if share.moves and step.get("cpus"):
        share = share._replace(cpus=tuple(step["cpus"]), cores=tuple(step["cores"]))
    visible = binding.gpus_of(share, gpus, cores, rank, step.get("gpu_bind", ""))
    found: dict[str, str | None] = dict.fromkeys((*_GPU_VARIABLES, *FOR_LAUNCHERS))
    found |= step.get("variables", {}) | _scratch(environment, step.get("scratch", {}))
    found |= of_the_node(share, index, visible)
    if share.size:
        found["SLURM_CPUS_ON_NODE"] = str(len(cores))
    found["SLURM_GPUS_ON_NODE"] = str(len(gpus)) if gpus else None
    found["SLURM_STEP_GPUS"] = ",".join(share.gpus[place] for place in gpus) or None
    if share.mark_file:
        _mark(share, pid)
        cpus: Collection[int] = share.cpus
        if share.cores:
            cpus = binding.cpus_of(
                share, cores, rank, step.get("cpu_bind", ""), step.get("one_thread", False)
            )
        said = bind(share, pid, cpus, environment["SLURM_PROCID"], step.get("verbose", False))
        if share.ranks:  # a worker of 0.1.0 takes no such request
            agent = found["PQ_AGENT"] = agent_name(_mark_of(share) >> MARK_BITS)
            # Slurm drops what a prolog writes to stderr, so the worker passes it on.
            with contextlib.suppress(Failure):
                ask = call._replace(environment={"PQ_AGENT": agent}).ask_worker
                ask("rank", str(pid), said)
                if environment["SLURM_LOCALID"] == "0":
                    ask("step", "begun")
    for name, value in found.items():
        if value != environment.get(name) and "\n" not in (value or ""):
            print(f"unset {name}" if value is None else f"export {name}={value}")
    if prolog := step.get("prolog"):
        merged = {name: value for name, value in (environment | found).items() if value is not None}
        call._replace(environment=merged).become((), prolog)
    return 0


def _scratch(environment: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str]:
    """The attempt's folders, where the site's prolog has just named the allocation's again."""
    folder, *names = environment.get(SCRATCH, "").split() or [""]
    found = {}
    for name in names:
        value = environment.get(name, "")
        if value and value != before.get(name) and os.path.basename(value) != folder:
            found[name] = os.path.join(value, folder)
            with contextlib.suppress(OSError):  # the task may have removed it
                os.mkdir(found[name], 0o700)
    return found


def of_the_node(share: Share, index: int, gpus: Collection[str]) -> dict[str, str]:
    found = dict.fromkeys(("PQ_NODE_RANK", "PET_NODE_RANK"), str(index))
    found[share.gpu_variable] = ",".join(gpus) or share.no_gpus
    return found | ({"TMPDIR": share.tmpdir} if share.tmpdir else {})


def _mark(share: Share, pid: int) -> None:
    """Makes the rank, which is Slurm's child, and this process known to their node's worker."""
    with contextlib.suppress(OSError, ValueError):  # a hard limit may bar marks
        for each in (pid, 0):
            resource.prlimit(each, RLIMIT_LOCKS, (_mark_of(share), resource.RLIM_INFINITY))
        open(share.mark_file, "w").close()


def _mark_of(share: Share) -> int:
    return int(os.path.basename(share.mark_file))


def bind(share: Share, pid: int, cpus: Collection[int], rank: str, verbose: bool = False) -> str:
    """Returns what there is to tell the user."""
    if not cpus:
        return ""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(pid, cpus)
    wanted, got = (",".join(map(str, sorted(ids))) for ids in (cpus, os.sched_getaffinity(pid)))
    subject = f"pq: rank {rank} on {share.node}"
    if wanted != got:
        return f"{subject} cannot be bound to the CPUs {wanted}, and runs on {got}.\n"
    return f"{subject} is bound to the CPUs {got}.\n" if verbose else ""


def _mpi_rank(call: Call) -> int:
    """Open MPI starts each rank through this."""
    environment, shares = call.environment, read_shares(call.environment)
    for name in FOR_LAUNCHERS:
        environment.pop(name, None)
    host = os.uname().nodename
    here = [(n, share) for n, share in enumerate(shares) if share.host == host]
    if here and "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        rank = Rank(*(int(environment[f"OMPI_COMM_WORLD_LOCAL_{n}"]) for n in ("RANK", "SIZE")))
        index, share = here[0]
        if len(here) > 1:  # Open MPI takes workers that share a host for one
            owners = [binding.part(here, Rank(local, rank.of))[0] for local in range(rank.of)]
            index, share = owner = owners[rank.local]
            rank = Rank(rank.local - owners.index(owner), owners.count(owner))
            environment |= of_the_node(share, index, share.gpus)
        cpus = _cpus_under_mpirun(environment, share, rank, is_local=index == here[0][0])
        sys.stderr.write(bind(share, 0, cpus, environment["OMPI_COMM_WORLD_RANK"]))
    call.become(call.arguments[1:], call.arguments[0])


def _cpus_under_mpirun(
    environment: Mapping[str, str], share: Share, rank: Rank, is_local: bool
) -> Collection[int]:
    if share.moves:
        share = as_it_is_now(share, os.getppid())
    if not share.cores:
        return share.cpus
    options = environment.get(LAUNCHER_BINDING) or binding_options(os.getppid())
    per_rank = re.search(r":pe=(\d+)", options)
    has_policy = any(environment.get(name, NO_POLICY) != NO_POLICY for name in _POLICIES)
    if has_policy or re.sub(r":pe=\d+", "", options).strip():  # the user's own binding
        bound = os.sched_getaffinity(0) & set(share.cpus)
        return bound if bound and is_local else share.cpus
    # mpirun itself may have been started on only some of the task's CPUs.
    inherited = os.sched_getaffinity(0) if is_local else set(share.cpus)
    places = [n for n, core in enumerate(share.cores) if core in inherited] or range(share.size)
    return binding.cpus_of(
        share, places[: int(per_rank[1]) * rank.of] if per_rank else places, rank
    )


def as_it_is_now(share: Share, pid: int) -> Share:
    """A warm process's share, with the CPUs that `pid` has."""
    cpus = tuple(sorted(os.sched_getaffinity(pid)))
    return share._replace(cpus=cpus, cores=cpus[: share.size])  # siblings have the higher ids


def _pals_mpiexec(call: Call) -> int:
    """Cray's launcher starts ranks through daemons of its own, alike on every node."""
    if "/pals/" in os.path.realpath(call.real()):
        if len({(share.gpus, share.cores) for share in read_shares(call.environment)}) > 1:
            raise Failure(
                "Cray's mpiexec cannot give each node other CPUs or GPUs. Use whole nodes."
            )
        if allocation := call.ids("PBS_").allocation:
            call.environment["PBS_JOBID"] = allocation
    call.become()
