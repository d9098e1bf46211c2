"""What a worker offers: what its options say, else its batch job's part, else the whole node."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.hardware import cpus, gpus, memory, nvidia
from pilot.hardware.cpus import Core
from pilot.model.errors import Refused
from pilot.model.units import counted, format_size
from pilot.worker.node.batch_job import BatchJob
from pilot.worker.node.gpu_claims import claim
from pilot.worker.node.options import WorkerOptions

_MOST_GPUS = 64  # on a node whose drivers show none
_SCANT_MEMORY = 1 << 30  # PBS's cgroups hook gives 256 MB by default


class NodeResources(NamedTuple):
    cpus: int
    cores: Sequence[Core]  # to pin tasks to; empty if the worker does not pin
    gpus: tuple[str, ...]
    found_gpus: gpus.Gpus
    mem: int


def detect_resources(
    options: WorkerOptions, batch_job: BatchJob, environment: Mapping[str, str]
) -> NodeResources:
    if options.cpu_ids:
        if foreign := set(options.cpu_ids) - os.sched_getaffinity(0):
            usable = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            raise Refused(
                f"{options.origin('cpu_ids')}: CPU {min(foreign)} is not usable here. "
                f"Pick from {usable}."
            )
        cores = cpus.cores(options.hyperthreads, options.cpu_ids)
        count, pinned = len(cores), True
    else:
        cores = cpus.cores(options.hyperthreads)
        if _declares_threads(options, batch_job, cores):
            _warn(
                f"the queue's {options.cpus} CPUs are the hardware threads of {len(cores)} cores, "
                "so tasks are pinned to threads. For cores, lower `cpus` and keep the batch "
                "system's count in `constraint`."
            )
            cores = cpus.cores(hyperthreads=True)
        count, pinned = choose_cpus(options, batch_job, cores, environment)
    found = gpus.detect(environment)
    if found.variable != gpus.INTEL and any("." in gpu for gpu in options.gpu_ids or ()):
        raise Refused(
            f"{options.origin('gpu_ids')}: only Intel's GPUs have tiles such as 0.1, "
            "and none was found."
        )
    mem = options.mem
    may_have_less = batch_job.system and options.allocation  # than its queue asked for
    if mem is None or may_have_less:
        mem = min(filter(None, (mem or batch_job.mem, memory.limit())), default=memory.total())
    if may_have_less and not (options.mem or batch_job.mem) and mem <= _SCANT_MEMORY:
        _warn(
            f"the job asked for no memory, and got only {format_size(mem)}. Set the queue's `mem`."
        )
    ids = choose_gpus(options, batch_job, found)
    if _may_share_gpus(options, batch_job, found):
        ids = claim_gpus(len(ids), found, environment)
    elif options.allocation and len(ids) < (options.gpus or 0):
        _warn(f"the queue declares {options.gpus} GPUs, but {found.variable} allows {len(ids)}.")
    return NodeResources(count, cores if pinned else (), ids, found, mem)


def _declares_threads(options: WorkerOptions, batch_job: BatchJob, cores: Sequence[Core]) -> bool:
    """True if a queue's `cpus` was passed to a batch system that turns out to count threads."""
    system = batch_job.system
    if not (options.allocation and system) or system.counts_exclusive_cpus:
        return False
    return len(cores) < sum(len(core.threads) for core in cores) == options.cpus


def choose_cpus(
    options: WorkerOptions,
    batch_job: BatchJob,
    cores: Sequence[Core],
    environment: Mapping[str, str],
) -> tuple[int, bool]:
    """The number of CPUs to offer, and whether to pin tasks to `cores`.

    A worker that offers only some of the cores does not pin: other jobs may be using the rest,
    and nothing says which are whose.
    """
    system, allocated = batch_job.system, batch_job.cpus
    if options.declared or (options.allocation and system and not system.counts_exclusive_cpus):
        allocated = None
    if options.cpus is not None:
        count = min(options.cpus, allocated) if allocated and options.allocation else options.cpus
        return count, count == len(cores) and not options.declared
    threads = sum(len(core.threads) for core in cores)
    if allocated is None or allocated == threads:
        return len(cores), True
    if allocated < threads and system and system.counts_threads(environment):
        return max(allocated * len(cores) // threads, 1), False
    return allocated, allocated == len(cores)


def choose_gpus(options: WorkerOptions, batch_job: BatchJob, found: gpus.Gpus) -> tuple[str, ...]:
    if options.gpu_ids is not None:
        return options.gpu_ids
    if options.gpus is None:
        names_gpus = batch_job.system and batch_job.system.names_gpus
        return () if names_gpus and not found.restricted else found.ids
    if options.gpus <= len(found.ids):
        return found.ids[: options.gpus]
    if found.restricted and not options.declared:
        if options.allocation:
            return found.ids
        raise Refused(
            f"{options.origin('gpus')} {options.gpus}: {found.variable} allows "
            f"{counted(len(found.ids), 'GPU')}. "
            "Ask for fewer, or name them with --gpu-ids."
        )
    numbers = map(str, range(options.gpus))
    return tuple(dict.fromkeys([*found.ids, *numbers]))[: options.gpus]


def _may_share_gpus(options: WorkerOptions, batch_job: BatchJob, found: gpus.Gpus) -> bool:
    """True if the job has only some of the node's GPUs, and nothing says which."""
    if batch_job.system is None or batch_job.system.names_gpus or found.restricted:
        return False
    count = options.gpus or 0
    return options.gpu_ids is None and count > 0 and (count < len(found.ids) or not found.ids)


def claim_gpus(count: int, found: gpus.Gpus, environment: Mapping[str, str]) -> tuple[str, ...]:
    """GPUs that no other worker has, and if possible ones that nobody is computing on."""
    ids = found.ids or tuple(map(str, range(max(count, _MOST_GPUS))))
    busy = nvidia.in_use(environment) if found.variable == gpus.NVIDIA else set()
    preferred = sorted(ids, key=busy.__contains__)
    own = claim(preferred, count)
    chosen = [*own, *(gpu for gpu in preferred if gpu not in own)][:count]
    if shared := [gpu for gpu in chosen if gpu in busy or gpu not in own]:
        _warn(f"too few GPUs are free here. Tasks share {','.join(shared)} with another job.")
    else:
        _warn(
            f"nothing says which GPUs are this job's. It takes {','.join(chosen)}, which no other "
            "worker has. A job that is not pq's may take the same: ask for all of a node's GPUs "
            "to rule that out."
        )
    return tuple(gpu for gpu in ids if gpu in chosen)


def _warn(message: str) -> None:
    print(f"pq: warning on {os.uname().nodename}: {message}", file=sys.stderr, flush=True)
