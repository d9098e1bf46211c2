"""What a worker offers: what its options say, else its batch job's part, else the whole node."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.hardware import cpus, gpus, memory
from pilot.hardware.cpus import Core
from pilot.model.errors import Refused
from pilot.model.units import counted
from pilot.worker.node.batch_job import BatchJob
from pilot.worker.node.options import WorkerOptions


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
            raise Refused(f"--cpu-ids: CPU {min(foreign)} is not usable here. Pick from {usable}.")
        cores = cpus.cores(options.hyperthreads, options.cpu_ids)
        count, pinned = len(cores), True
    else:
        cores = cpus.cores(options.hyperthreads)
        count, pinned = choose_cpus(options, batch_job, cores, environment)
    found = gpus.detect(environment)
    if found.variable != gpus.INTEL and any("." in gpu for gpu in options.gpu_ids or ()):
        raise Refused("--gpu-ids: only Intel's GPUs have tiles such as 0.1, and none was found.")
    mem = options.mem
    may_have_less = batch_job.system and options.allocation  # than its queue asked for
    if mem is None or may_have_less:
        mem = min(filter(None, (mem or batch_job.mem, memory.limit())), default=memory.total())
    ids = choose_gpus(options, batch_job, found)
    return NodeResources(count, cores if pinned else (), ids, found, mem)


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
            f"--gpus {options.gpus}: {found.variable} allows {counted(len(found.ids), 'GPU')}. "
            "Ask for fewer, or name them with --gpu-ids."
        )
    numbers = map(str, range(options.gpus))
    return tuple(dict.fromkeys([*found.ids, *numbers]))[: options.gpus]
