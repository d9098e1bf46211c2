"""From srun's options to what each node is to start."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.slurm.system import repeated
from pilot.worker.wrappers import srun
from pilot.worker.wrappers.calling import Failure
from pilot.worker.wrappers.seats import Seat
from pilot.worker.wrappers.shares import Share
from pilot.worker.wrappers.srun_options import OWN, Exports, Options, from_variables, read_exports
from pilot.worker.wrappers.steps import Step

_CARRIED_OUT = {
    *("chdir", "export", "job-name", "kill-on-bad-exit", "label", "mpi", "open-mode", "quiet"),
    *("preserve-env", "time", "unbuffered"),
}
# These change no result here, or are about a job, which Slurm too ignores in a step.
_PASSED_OVER = {
    *("account", "begin", "comment", "constraint", "dependency", "disable-status", "hold", "mem"),
    *("mail-type", "mail-user", "nice", "no-kill", "oversubscribe", "partition", "qos", "verbose"),
    *("quit-on-interrupt", "reservation", "time-min", "wckey"),
}
SUPPORTED = (OWN - {"task-prolog"}) | _CARRIED_OUT | _PASSED_OVER
# A job or a site sets the variables of these for every step, or `read_exports` reads them.
_NOT_INHERITED = {
    *("clusters", "core-spec", "cpu-freq", "export", "gpu-freq", "job-name", "mem-bind"),
    *("mem-per-cpu", "mem-per-gpu", "mpi", "network"),
}
MPI_TYPES = ("none", "pmi2")
_PER_RANK = re.compile(r"%\d*[tnN]")
# Open MPI cannot use PMI-1, and version 5 would run each rank as a world of one. This stops it.
_NO_OPEN_MPI = {"OMPI_MCA_pml": "start_Open_MPI_with_mpirun_and_not_srun"}


class NodePlan(NamedTuple):
    share: Share
    seat: Seat
    ranks: list[int]
    command: list[str]
    cwd: str | None
    variables: dict[str, str]
    exported: set[str] | None  # those of srun's own variables that ranks get; None for all
    bindings: srun.Bindings
    streams: tuple[str | None, ...]  # the patterns of each rank's own files, by descriptor
    appends: bool
    readers: list[int]  # the ranks that get the launcher's input
    has_label: bool
    is_unbuffered: bool
    size: int


def with_variables(options: Options, environment: Mapping[str, str]) -> Options:
    inherited = from_variables(environment).items()
    given = {name: value for name, value in inherited if name not in _NOT_INHERITED}
    return options._replace(typed=given | options.typed)


def check(options: Options, environment: Mapping[str, str]) -> None:
    if (
        unknown := options.typed.keys()
        - SUPPORTED
        - ({"wait"} if _waits_for_all(options) else set())
    ):
        raise Failure(f"--{min(unknown)} is not supported outside Slurm.")
    if options.typed.get("jobid") not in (None, environment.get("SLURM_JOB_ID")):
        raise Failure("--jobid can name only this job. To enter another, use `pq exec`.")
    if (kind := options.typed.get("mpi", "none")) not in MPI_TYPES:
        raise Failure(f"--mpi={kind} is not supported outside Slurm. Use mpirun, or --mpi=pmi2.")
    if "plane" in (options.get("distribution") or ""):
        raise Failure("--distribution=plane is not supported outside Slurm.")
    if not options.typed.get("open-mode", "a").lower().startswith(("a", "t")):
        raise Failure("--open-mode is neither append nor truncate.")
    if not options.command:
        raise Failure("No command given to execute.")


def _waits_for_all(options: Options) -> bool:
    return options.typed.get("wait") == "0"


def pattern_of(options: Options, environment: Mapping[str, str], stream: int) -> str | None:
    """A stream's file, with the job's ids filled in. None if it is the launcher's own."""
    text = options.get(("input", "output", "error")[stream])
    text = text or (options.get("output") if stream == 2 else None)
    if text is None or text == "all" or (text.isdecimal() and stream == 0):
        return None
    if text.isdecimal():
        raise Failure("a rank's number for --output or --error is not supported outside Slurm.")
    return os.devnull if text == "none" else srun.file_name(text, environment)


def is_per_rank(pattern: str | None) -> bool:
    return bool(pattern and "\\" not in pattern and _PER_RANK.search(pattern.replace("%%", "")))


def path_of(pattern: str, variables: Mapping[str, str]) -> str:
    """With what `pattern_of` has left open, from the step's or a rank's variables."""
    names = {"s": "SLURM_STEP_ID", "t": "SLURM_PROCID", "n": "SLURM_NODEID", "u": "USER"}
    names["N"] = "SLURMD_NODENAME"

    def replace(found: re.Match[str]) -> str:
        if found[2] not in names:
            return {"%": "%", "a": str(2**32 - 2)}.get(found[2], found[0])
        value = variables.get(names[found[2]], "")
        return value.zfill(min(int(found[1] or 0), 10)) if value.isdecimal() else value

    return pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%(\d*)(.)", replace, pattern)


def node_plans(
    options: Options,
    environment: Mapping[str, str],
    shares: Sequence[Share],
    step: Step,
    seats: list[Seat],
    number: int,
) -> list[NodePlan]:
    """`number` counts the task's steps."""
    ranks = _ranks(options, step, seats)
    variables = _variables(options, [shares[seat.node] for seat in seats], ranks, number)
    exports = read_exports(options, environment)
    variables |= _exported_values(exports, environment)
    patterns = (pattern_of(options, environment, stream) for stream in range(3))
    streams = tuple(pattern if is_per_rank(pattern) else None for pattern in patterns)
    source, bindings = options.get("input") or "", srun.bindings(options, shares, step, seats)
    return [
        NodePlan(
            share=shares[seat.node],
            seat=seat,
            ranks=own,
            command=options.command,
            cwd=options.typed.get("chdir"),
            variables=variables | {"SLURM_NODEID": str(position)},
            exported=exports.listed,
            bindings=bindings,
            streams=streams,
            appends=options.typed.get("open-mode", "").lower().startswith("a"),
            readers=[
                n for n in own if not streams[0] and (str(n) == source or not source.isdecimal())
            ],
            has_label="label" in options.typed,
            is_unbuffered="unbuffered" in options.typed,
            size=step.ranks,
        )
        for position, (seat, own) in enumerate(zip(seats, ranks, strict=True))
    ]


def _ranks(options: Options, step: Step, seats: Sequence[Seat]) -> list[list[int]]:
    """Those of each seat."""
    kind = (options.get("distribution") or "").partition(":")[0].partition(",")[0]
    if kind == "arbitrary" and step.required:
        nodes = step.required[: step.ranks]
    elif kind == "cyclic":
        nodes = [seats[rank % len(seats)].node for rank in range(step.ranks)]
    else:
        nodes = [seat.node for n, seat in enumerate(seats) for _ in range(step.ranks_on(n))]
    found: dict[int, list[int]] = {seat.node: [] for seat in seats}
    for rank, node in enumerate(nodes):
        found[node].append(rank)
    return list(found.values())


def _variables(
    options: Options, shares: Sequence[Share], ranks: list[list[int]], number: int
) -> dict[str, str]:
    size, nodes, per_node = sum(map(len, ranks)), str(len(ranks)), repeated(map(len, ranks))
    found = dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(number))
    found |= {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_NUM_NODES": nodes}
    found["SLURM_STEP_NODELIST"] = ",".join(share.node for share in shares)
    found["SLURM_STEP_TASKS_PER_NODE"] = per_node
    if "preserve-env" not in options.typed:
        found |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(size))
        found |= {"SLURM_NNODES": nodes, "SLURM_TASKS_PER_NODE": per_node}
    for name in options.typed.keys() & {"cpus-per-task", "ntasks-per-node", "job-name"}:
        found[f"SLURM_{name.upper().replace('-', '_')}"] = options.typed[name]
    return found | (_NO_OPEN_MPI if size > 1 else {})


def _exported_values(exports: Exports, environment: Mapping[str, str]) -> dict[str, str]:
    """With `ALL`, Slurm lets the environment win. It would not have had pq's thread count."""
    kept = environment.keys() - (exports.assigned & {"OMP_NUM_THREADS"})
    pairs = exports.values.items()
    return {name: value for name, value in pairs if exports.listed is not None or name not in kept}
