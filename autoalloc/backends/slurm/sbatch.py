"""The sbatch command and the batch script for an order."""

import math
import re
import shlex
from collections.abc import Sequence

from autoalloc.backends.base import Order
from autoalloc.backends.host import Place
from autoalloc.backends.script import LOG, NODE_SCRIPT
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
# The trap keeps the script, and so srun and the workers' output, alive while they end their tasks.
# Where a site ends a whole step for one process's memory, that would take all workers.
_BATCH_SCRIPT = """\
#!/bin/bash
left={walltime}
ask() {{ SLURM_TIME_FORMAT=%s timeout 20 squeue -h -j "$SLURM_JOB_ID" "$@" 2>/dev/null; }}
job=period=$SLURM_JOB_START_TIME-$SLURM_JOB_END_TIME
[[ $SLURM_JOB_END_TIME ]] || job=$(ask -o period=%S-%e)
if [[ $job =~ period=([0-9]+)-([0-9]+) ]]; then
    now=${{BASH_REMATCH[1]}} end=${{BASH_REMATCH[2]}}
    [[ $(ask -v --steps -o %i) =~ last_update_time=([1-9][0-9]*) ]] && now=${{BASH_REMATCH[1]}}
    if ((end - now < left)); then left=$((end - now)); fi
fi
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU
export SLURM_OOM_KILL_STEP=0 SLURM_OOMKILLSTEP=0
trap : TERM
{srun} \\
    bash {node_script} --batch-id "$SLURM_JOB_ID" --seconds-left "$left@$(date +%s)"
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
    queue = order.queue
    named = {
        "--partition": queue.partition,
        "--constraint": queue.constraint,
        "--account": queue.account,
        "--qos": queue.qos,
    }
    command = ["sbatch", "--parsable", "--ignore-pbs", "--no-requeue", "--no-kill", "--export=ALL"]
    command += [f"--job-name={order.token}", f"--chdir={place.folder}"]
    command.append(f"--output={_escaped_path(place.folder)}/{LOG}")
    command += [f"--nodes={order.nodes}", f"--time={math.ceil(_walltime(queue) / 60)}"]
    command += [f"{name}={value}" for name, value in named.items() if value is not None]
    if not _overridden(queue, *_TASK_OPTIONS):
        command.append("--ntasks-per-node=1")
    if cpus := _cpus(queue):
        command += cpus
        if not queue.hyperthreads and not _overridden(queue, *_THREAD_OPTIONS):
            command.append("--threads-per-core=1")
    if (queue.exclusive or queue.cpus is None) and not _overridden(queue, "-s", "--oversubscribe"):
        command.append("--exclusive")
    if queue.mem is not None and not _overridden(queue, *_MEMORY_OPTIONS):
        command.append(f"--mem={math.ceil(queue.mem / 2**20)}M")
    # --gres and --exclude include the values from `extra_args`, so they come last and win.
    return [*command, *queue.extra_args, *_gres(queue), *_exclusions(order)]


def batch_script(order: Order, place: Place) -> str:
    queue = order.queue
    # A step inherits neither the job's CPUs per task nor, on exclusive nodes, its GPUs.
    step = [f"--nodes={order.nodes}", f"--ntasks={order.nodes}", *_cpus(queue), *_gres(queue)]
    return _BATCH_SCRIPT.format(
        walltime=math.ceil(_walltime(queue)),
        srun=shlex.join([*SRUN, *step]),
        node_script=shlex.quote(f"{place.folder}/{NODE_SCRIPT}"),
    )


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


def _gres(queue: Queue) -> list[str]:
    given = option_value(queue.extra_args, "--gres")
    parts = given.split(",") if given else []
    has_gpus = any(re.match(r"(gres[:/])?gpu\b", part) for part in parts)
    if queue.gpus and not has_gpus and not _overridden(queue, *_GPU_OPTIONS):
        parts.append(":".join(filter(None, ["gpu", queue.gpu_type, str(queue.gpus)])))
    return [f"--gres={','.join(parts)}"] if parts else []


def _exclusions(order: Order) -> list[str]:
    if not order.excluded:
        return []
    given = option_value(order.queue.extra_args, "-x", "--exclude")
    nodes = [given, *(host.partition(".")[0] for host in order.excluded)]
    return [f"--exclude={','.join(filter(None, nodes))}"]
