"""The sbatch command and the batch script for an order."""

import math
import re
import shlex
from collections.abc import Sequence

from autoalloc.backends.base import Order
from autoalloc.backends.host import Place
from autoalloc.backends.script import LOG, NODE_SCRIPT
from autoalloc.backends.slurm.omit import GPUS_OF_STEPS, OMISSIBLE, OMITTED
from autoalloc.queue import Queue

# Starts the workers. Tasks' own steps must be able to run beside them, and when one worker ends
# the others must go on.
SRUN = (
    *("srun", "--ntasks-per-node=1", "--overlap", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
    *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none"),
)

_TASK_OPTIONS = (
    *("-n", "--ntasks", "--ntasks-per-node", "--tasks-per-node", "--ntasks-per-socket"),
    *("--ntasks-per-gpu", "--gpus-per-task", "--cpus-per-gpu"),
)
_THREAD_OPTIONS = ("--hint", "--threads-per-core", "--ntasks-per-core", "-B", "--extra-node-info")
_GPU_OPTIONS = ("-G", "--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")

# The workers end at the earlier of the queue's walltime and the job's, since Slurm may shorten a
# job (--time-min) or round it up to whole minutes. This node's date may be wrong, so the job's end
# is set against the controller's own time, which `squeue -v` tells, or else against its start.
# The variables may hold only the job's least time, which Slurm raises just after it has set them.
# The trap keeps the script, and so srun and the workers' output, alive while they end their tasks.
# Where a site ends a whole step for one process's memory, that would take all workers.
_BATCH_SCRIPT = """\
#!/bin/bash
left={walltime}
ask() {{ SLURM_TIME_FORMAT=%s timeout 20 squeue -h -j "$SLURM_JOB_ID" "$@" 2>/dev/null; }}
job="$(ask -o period=%S-%e) period=$SLURM_JOB_START_TIME-$SLURM_JOB_END_TIME"
if [[ $job =~ period=([0-9]+)-([0-9]+) ]]; then
    now=${{BASH_REMATCH[1]}} end=${{BASH_REMATCH[2]}}
    [[ $(ask -v --steps -o %i) =~ last_update_time=([1-9][0-9]*) ]] && now=${{BASH_REMATCH[1]}}
    if ((end - now < left)); then left=$((end - now)); fi
fi
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU
export SLURM_OOM_KILL_STEP=0 SLURM_OOMKILLSTEP=0
{omissions}trap : TERM
{srun} \\
    bash {node_script} --batch-id "$SLURM_JOB_ID" --seconds-left "$left@$(date +%s)"
"""

# Without --gres, a job on whole nodes still has their GPUs, but its steps have none unless they
# ask. Where Slurm does not manage GPUs, they must not ask.
_WITHOUT_GRES = """\
has=${{SLURM_GPUS_ON_NODE:-0}} why=
if ((has >= {gpus})) && [[ {may_ask} ]]; then
    export {variable}=--gpus-per-node={gpus}
elif ((has >= {gpus})); then
    why="its steps may not ask for them. Take gpus-per-node out of omit"
elif ((has)) || timeout 20 scontrol show node "$SLURMD_NODENAME" | grep -Eq 'Gres=(\\S*,)?gpu'; then
    why="Slurm gave the job $has. Set exclusive: true, or ask for them in extra_args"
fi
if [[ $why ]]; then
    echo "pq: the queue declares {gpus} GPUs and omits --gres, but $why." >&2
    timeout 20 scontrol show config | grep -Eiq '^ConstrainDevices *= *yes' && exit 1
fi
"""


def option_value(arguments: Sequence[str], *names: str) -> str | None:
    """The last value given for any of these options, or None if there is none."""
    value = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, rest = word.partition("=")
        if name.startswith("--") and name in names:
            value = rest if equals else following
        elif word[:2] in names:
            value = word[2:] or following
    return value


def sbatch_command(order: Order, place: Place) -> list[str]:
    """The whole command. Its options beat `SBATCH_*` variables; of two alike, the last wins."""
    own = ["--parsable", "--ignore-pbs", "--no-requeue", "--no-kill", "--export=ALL"]
    own += [f"--job-name={order.token}", f"--chdir={place.folder}"]
    own.append(f"--output={_escaped_path(place.folder)}/{LOG}")
    return ["sbatch", *_kept(order.queue, own), *request_options(order)]


def request_options(order: Order) -> list[str]:
    """The options that say what the job is to have."""
    queue, minutes = order.queue, math.ceil(_walltime(order.queue) / 60)
    named = {
        "--partition": queue.partition,
        "--constraint": queue.constraint,
        "--account": queue.account,
        "--qos": queue.qos,
    }
    own = [f"--nodes={order.nodes}", f"--time={minutes}"]
    least = math.ceil((order.min_walltime or 0) / 60)
    if 0 < least < minutes and not _overridden(queue, "--time-min"):
        own.append(f"--time-min={least}")
    own += [f"{name}={value}" for name, value in named.items() if value is not None]
    if not _overridden(queue, *_TASK_OPTIONS):
        own.append("--ntasks-per-node=1")
    if cpus := _cpus(queue):
        own += cpus
        if not queue.hyperthreads and not _overridden(queue, *_THREAD_OPTIONS):
            own.append("--threads-per-core=1")
    if (queue.exclusive or queue.cpus is None) and not _overridden(queue, "-s", "--oversubscribe"):
        own.append("--exclusive")
    if queue.mem is not None and not _overridden(queue, *_MEMORY_OPTIONS):
        own.append(f"--mem={math.ceil(queue.mem / 2**20)}M")
    # --gres and --exclude include the values from `extra_args`, so they come last and win.
    last = [*_gres(queue), *_exclusions(order)]
    return [*_kept(queue, own), *queue.extra_args, *_kept(queue, last)]


def omissible(command: Sequence[str], queue: Queue) -> list[str]:
    """The options in the command that are pq's own, and that `omit` could leave out."""
    found = {_name(word) for word in command if word not in queue.extra_args}
    return [name for name in OMISSIBLE if name in found]


def batch_script(order: Order, place: Place) -> str:
    queue = order.queue
    # A step inherits neither the job's CPUs per task nor, on exclusive nodes, its GPUs.
    step = [f"--nodes={order.nodes}", f"--ntasks={order.nodes}", *_cpus(queue), *_gres(queue)]
    srun = shlex.join(_kept(queue, [*SRUN, *step]))
    omissions = f"export {OMITTED}={','.join(queue.omit)}\n" if queue.omit else ""
    if "gres" in queue.omit and _adds_gpus(queue):
        may_ask = "''" if "gpus-per-node" in queue.omit else "yes"
        omissions += _WITHOUT_GRES.format(gpus=queue.gpus, may_ask=may_ask, variable=GPUS_OF_STEPS)
        srun += f" ${GPUS_OF_STEPS}"
    return _BATCH_SCRIPT.format(
        walltime=math.ceil(_walltime(queue)),
        omissions=omissions,
        srun=srun,
        node_script=shlex.quote(f"{place.folder}/{NODE_SCRIPT}"),
    )


def _name(option: str) -> str:
    return option.partition("=")[0].removeprefix("--")


def _kept(queue: Queue, options: Sequence[str]) -> list[str]:
    return [option for option in options if _name(option) not in queue.omit]


def _escaped_path(path: str) -> str:
    """Escapes a path for --output, which expands `%j` and the like unless it has a backslash."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _walltime(queue: Queue) -> float:
    assert queue.walltime is not None, "the queue file requires it"
    return queue.walltime


def _overridden(queue: Queue, *names: str) -> bool:
    return option_value(queue.extra_args, *names) is not None


def _cpus(queue: Queue) -> list[str]:
    if queue.cpus is None or _overridden(queue, "-c", "--cpus-per-task", *_TASK_OPTIONS):
        return []
    return [f"--cpus-per-task={queue.cpus}"]


def _adds_gpus(queue: Queue) -> bool:
    """False also if `extra_args` ask for them."""
    is_given = re.search(r"(^|,)(gres[:/])?gpu\b", option_value(queue.extra_args, "--gres") or "")
    return bool(queue.gpus) and not is_given and not _overridden(queue, *_GPU_OPTIONS)


def _gres(queue: Queue) -> list[str]:
    given = option_value(queue.extra_args, "--gres")
    parts = given.split(",") if given else []
    if _adds_gpus(queue):
        parts.append(":".join(filter(None, ["gpu", queue.gpu_type, str(queue.gpus)])))
    return [f"--gres={','.join(parts)}"] if parts else []


def _exclusions(order: Order) -> list[str]:
    if not order.excluded:
        return []
    given = option_value(order.queue.extra_args, "-x", "--exclude")
    nodes = [given, *(host.partition(".")[0] for host in order.excluded)]
    return [f"--exclude={','.join(filter(None, nodes))}"]
