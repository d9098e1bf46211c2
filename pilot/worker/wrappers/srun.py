"""Slurm's srun, confined to the nodes, CPUs and GPUs of the task that calls it.

Slurm does not know which of the allocation's CPUs and GPUs are the task's. So each step asks it for
all of them, overlaps all other steps, and is narrowed down by the task prolog in `ranks.py`.
"""

import contextlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.worker.wrappers import binding, ranks
from pilot.worker.wrappers.calling import PROGRAMS, Call, Failure, JobIds
from pilot.worker.wrappers.seats import Seat, Seats
from pilot.worker.wrappers.shares import UNDER_SLURM, Share, read_shares
from pilot.worker.wrappers.srun_options import VARIABLES, Options, read_exports, read_options
from pilot.worker.wrappers.steps import Step, plan_step

KEPT = "SLURM_PQ_KEPT"  # the variables that the user has set in place of the site's
# These two come from the batch script of a queue with `omit`.
OMITTED, GPUS_OF_STEPS = "SLURM_PQ_OMIT", "SLURM_PQ_STEP_GPUS"
PROLOG = f"{PROGRAMS}/task-prolog"

_MEMORY = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU")
# Slurm sets these for each step, and they are right as it sets them.
_OF_THE_STEP = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES")
# Slurm or the site's prolog would give ranks the allocation's values of these.
_OF_THE_TASK = (
    *("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_NAME", "SLURM_JOB_NODELIST", "SLURM_NODELIST"),
    *("SLURM_JOB_CPUS_PER_NODE", "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME", "SLURM_SUBMIT_DIR"),
    *("SLURM_JOB_PARTITION", "OMP_NUM_THREADS"),
)


def main(call: Call) -> int:
    environment, ids = call.environment, call.ids("SLURM_")
    if UNDER_SLURM not in environment:
        if ids.own:
            raise Failure("the task is not in a Slurm allocation. Use mpirun, or a slurm queue.")
        call.become()
    options = read_options(call.arguments, environment)
    own = (ids.own or environment.get("SLURM_JOB_ID"), ids.allocation)
    if (
        options.typed.keys() & {"help", "usage", "version"}
        or options.typed.get("jobid", own[0]) not in own
    ):
        call.become()
    if options.typed.get("mpi") == "list" or options.typed.get("cpu-bind") == "help":
        call.become()
    shares = _shares(environment)
    step = plan_step(options, shares, ids.is_of_script)
    here = next((s for s in shares if s.node == environment.get("SLURMD_NODENAME")), shares[0])
    seats = Seats(shares, here.mark_file).take(step)
    arguments = [*_placement(options, shares, step, seats), *_others(options, environment, seats)]
    settled = _for_the_prolog(options, environment, shares, step, seats)
    for name in (*VARIABLES, *_MEMORY):
        environment.pop(name, None)
    if "OMP_NUM_THREADS" in read_exports(options, environment).assigned:
        environment.pop("OMP_NUM_THREADS", None)  # Slurm would prefer pq's default to the option
    environment[ranks.STEP] = json.dumps(settled, separators=(",", ":"))
    environment |= _for_the_real_srun(environment, ids)
    if here.ranks:  # a worker of 0.1.0 takes no such request
        is_here = any(shares[seat.node] is here for seat in seats)
        with contextlib.suppress(Failure):  # so that it can tell when Slurm refuses the step
            call.ask_worker("step", "here" if is_here else "elsewhere")
    call.become([*arguments, *options.passed, *options.command])


def _shares(environment: Mapping[str, str]) -> list[Share]:
    size = int(environment.get("SLURM_CPUS_ON_NODE", 1))  # for workers of release 0.1.0
    shares = [share._replace(size=share.size or size) for share in read_shares(environment)]
    return [ranks.as_it_is_now(share, 0) if share.moves else share for share in shares]


def _placement(
    options: Options, shares: Sequence[Share], step: Step, seats: list[Seat]
) -> list[str]:
    distribution = options.get("distribution") or "block"
    nodes = [seat.node for seat in seats]
    words = [f"--ntasks={step.ranks}"]
    if "arbitrary" in distribution:
        nodes = step.required[: step.ranks]
    else:
        words.append(f"--nodes={step.nodes}")
    if not re.search("arbitrary|plane", distribution):
        # To pack, Slurm would count the allocation's CPUs, most of which are not the task's.
        distribution = f"{re.sub(r'(?i),?(no)?pack', '', distribution) or 'block'},NoPack"
    words += [
        f"--nodelist={','.join(shares[n].node for n in nodes)}",
        f"--distribution={distribution}",
    ]
    if options.get("overcommit") is not None or shares[0].threads > 1:
        words.append("--overcommit")
    return words


def _others(options: Options, environment: Mapping[str, str], seats: list[Seat]) -> list[str]:
    words = ["--overlap", "--cpu-bind=none", f"--task-prolog={PROLOG}"]
    for name in ("input", "output", "error"):
        if pattern := options.get(name):
            words.append(f"--{name}={file_name(pattern, environment)}")
    words += [
        f"--{name}={options.typed[name]}"
        for name in ("gres", "tres-per-task")
        if name in options.typed
    ]
    for name, count in (("mem-per-cpu", len(seats[0].cores)), ("mem-per-gpu", len(seats[0].gpus))):
        if size := re.fullmatch(r"(\d+)([a-zA-Z]*)", options.typed.get(name, "")):
            words.append(f"--mem={int(size[1]) * count}{size[2]}")
        elif name in options.typed:
            raise Failure(f"--{name} needs a size, not '{options.typed[name]}'.")
    if "mem" in environment.get(OMITTED, "").split(","):
        words = [word for word in words if not word.startswith("--mem=")]
    return words + environment.get(GPUS_OF_STEPS, "").split()


def file_name(pattern: str, environment: Mapping[str, str]) -> str:
    """With the task's ids, since the allocation's would make tasks write to the same files."""
    job = environment.get("SLURM_JOB_ID", "")
    known = {"j": job, "J": f"{job}.%s", "A": environment.get("SLURM_ARRAY_JOB_ID", job)}
    if task := environment.get("SLURM_ARRAY_TASK_ID"):
        known |= {"a": task, "b": task[-1]}

    def replace(found: re.Match[str]) -> str:
        if found[2] == "x" and "SLURM_JOB_NAME" in environment:
            return environment["SLURM_JOB_NAME"].replace("%", "%%")
        return known[found[2]].zfill(min(int(found[1] or 0), 10)) if found[2] in known else found[0]

    return pattern if "\\" in pattern else re.sub(r"%(\d*)(.)", replace, pattern)


def _for_the_prolog(
    options: Options,
    environment: Mapping[str, str],
    shares: Sequence[Share],
    step: Step,
    seats: list[Seat],
) -> dict[str, object]:
    places: dict[str, list[str]] = {}
    for seat in seats:
        places.setdefault(json.dumps([seat.cores, seat.gpus]), []).append(str(seat.node))
    prolog, scratch = options.get("task-prolog"), environment.get(ranks.SCRATCH, "").split()[1:]
    return {
        "places": [[",".join(nodes), *json.loads(seat)] for seat, nodes in places.items()],
        **bindings(options, shares, step, seats)._asdict(),
        "variables": _for_ranks(options, environment),
        "scratch": {name: environment.get(name) for name in scratch},
        "prolog": None if prolog == PROLOG else prolog,
        **({"cpus": shares[0].cpus, "cores": shares[0].cores} if shares[0].moves else {}),
    }


class Bindings(NamedTuple):
    cpu_bind: str
    gpu_bind: str
    verbose: bool
    one_thread: bool


def bindings(options: Options, shares: Sequence[Share], step: Step, seats: list[Seat]) -> Bindings:
    cpu_bind, verbose = _binding_type(options.get("cpu-bind") or "")
    gpu_bind = _binding_type(options.get("gpu-bind") or "")[0]
    if not gpu_bind and (per_rank := options.number("gpus-per-task")):
        gpu_bind = f"per_task:{per_rank}"
    elif not gpu_bind and (per_gpu := options.number("ntasks-per-gpu")):
        gpu_bind = f"single:{per_gpu}"
    for position, seat in enumerate(seats):
        _check_bindings(shares[seat.node], seat, step.ranks_on(position), cpu_bind, gpu_bind)
    one_thread = options.get("hint") == "nomultithread" or options.get("threads-per-core") == "1"
    return Bindings(cpu_bind, gpu_bind, verbose, one_thread)


def _for_ranks(options: Options, environment: Mapping[str, str]) -> dict[str, str | None]:
    """The variables that the prolog is to put back as they would have been. None unsets."""
    of_the_step = () if "preserve-env" in options.typed else _OF_THE_STEP
    found = {n: environment.get(n) for n in (*VARIABLES, *_MEMORY) if n not in of_the_step}
    kept = (*_OF_THE_TASK, *environment.get(KEPT, "").split())
    found |= {name: environment[name] for name in kept if name in environment}
    for name in ("cpus-per-task", "ntasks-per-node", "ntasks-per-gpu", "job-name"):
        if name in options.typed:
            found[f"SLURM_{name.upper().replace('-', '_')}"] = options.typed[name]
    exports = read_exports(options, environment)
    for name in exports.assigned:
        found.pop(name, None)
    if not exports.passes("OMP_NUM_THREADS"):
        found.pop("OMP_NUM_THREADS", None)
    return found


def _binding_type(text: str) -> tuple[str, bool]:
    """The type in a value such as `verbose,map_cpu:0,2`, and whether it is to be reported."""
    words = text.split(",")
    kind = ",".join(word for word in words if word not in ("verbose", "v", "quiet", "q"))
    return kind, "verbose" in words or "v" in words


def _check_bindings(share: Share, seat: Seat, count: int, cpu_bind: str, gpu_bind: str) -> None:
    """Fails before any rank starts, if one of them could not be bound as the user says."""
    for local in range(count if gpu_bind else 0):
        binding.gpus_of(share, seat.gpus, seat.cores, binding.Rank(local, count), gpu_bind)
    if share.cores and "ldom" not in cpu_bind:  # only a node itself knows its NUMA domains
        binding.cpus_of(share, seat.cores, binding.Rank(0, count), cpu_bind)
    elif not share.cores and cpu_bind not in ("", "none", "no"):
        why = f"the worker on {share.node} does not know which cores are its own"
        print(f"pq: srun: --cpu-bind has no effect, since {why}.", file=sys.stderr)


def _for_the_real_srun(environment: Mapping[str, str], ids: JobIds) -> dict[str, str]:
    found = {
        "SLURM_PQ_PYTHON": sys.executable,
        "SLURM_PQ_LIBRARIES": environment.get("SLURM_PQ_LIBRARIES")
        or environment.get("PQ_AGENT_LIBRARIES", ""),
    }
    return found | dict.fromkeys(
        ("SLURM_JOB_ID", "SLURM_JOBID") if ids.allocation else (), ids.allocation
    )
