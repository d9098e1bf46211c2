"""Divides what a worker offers into its pools. `pilot.model.matching.Pool` explains zones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pilot.hardware.cpus import Core
from pilot.model.errors import Refused
from pilot.model.matching import Pool
from pilot.model.units import counted
from pilot.worker.node.cores import thread_ids
from pilot.worker.node.detect import NodeResources
from pilot.worker.node.ids import listed, listed_devices
from pilot.worker.node.options import PoolOptions, WorkerOptions


class Division(NamedTuple):
    pools: tuple[Pool, ...] = ()
    zones: tuple[int, ...] = ()  # the CPUs in each
    cpu_ids: tuple[frozenset[int], ...] = ()  # of each zone, if the worker pins

    def described(self, gpus: Sequence[str]) -> Iterator[str]:
        for pool in self.pools:
            cpus = counted(sum(self.zones[zone] for zone in pool.zones), "CPU")
            ids = listed_devices([gpus[place] for place in pool.gpus], pool.cpu_ids)
            sizes = f"{cpus} and {counted(len(pool.gpus), 'GPU')}"
            yield f"Pool {pool.name} has {sizes}{': ' if ids else ''}{ids}."


def divide(options: WorkerOptions, resources: NodeResources) -> Division:
    """A name from `--alloc` that is no pool has all of the worker."""
    if not options.pools:
        return Division()
    given = {pool.name: pool for pool in options.pools}
    given |= {name: PoolOptions(name) for name in options.allocs if name not in given}
    for each in given.values():
        _check_gpus(each, options, resources)
        _check_cpus(each, options, resources)
    zones: dict[frozenset[str], list[Core]] = {}  # by the names of their pools
    for core in resources.cores:
        names = frozenset(name for name, each in given.items() if _has_core(each, core))
        zones.setdefault(names, []).append(core)
    pools = tuple(
        Pool(
            name=name,
            gpus=tuple(n for n, gpu in enumerate(resources.gpus) if _has_gpu(each, gpu)),
            zones=tuple(n for n, names in enumerate(zones or [given]) if name in names),
            cpu_ids=tuple(sorted(each.cpu_ids or ())),
        )
        for name, each in given.items()
    )
    sizes = tuple(map(len, zones.values())) or (resources.cpus,)
    return Division(pools, sizes, tuple(frozenset(thread_ids(zone)) for zone in zones.values()))


def _has_core(pool: PoolOptions, core: Core) -> bool:
    return pool.cpu_ids is None or any(thread in pool.cpu_ids for thread in core.threads)


def _has_gpu(pool: PoolOptions, gpu: str) -> bool:
    return pool.gpu_ids is None or gpu in pool.gpu_ids


def _check_gpus(pool: PoolOptions, options: WorkerOptions, resources: NodeResources) -> None:
    if missing := [gpu for gpu in pool.gpu_ids or () if gpu not in resources.gpus]:
        advice = f"Pick from {listed(resources.gpus)}, or" if resources.gpus else "It has none, so"
        raise Refused(
            f"{options.origin('gpu_ids', pool.name)}: the worker has no GPU {missing[0]}. "
            f"{advice} name its GPUs with --gpu-ids, or with `gpu_ids` at the top of the file."
        )


def _check_cpus(pool: PoolOptions, options: WorkerOptions, resources: NodeResources) -> None:
    if pool.cpu_ids is None:
        return
    origin, threads = options.origin("cpu_ids", pool.name), thread_ids(resources.cores)
    if not threads:
        raise Refused(
            f"{origin}: the worker only counts its {counted(resources.cpus, 'CPU')}, and does not "
            "know which they are. Name them with --cpu-ids, or with `cpu_ids` at the top of the "
            "file, in place of a number."
        )
    if missing := set(pool.cpu_ids).difference(threads):
        raise Refused(
            f"{origin}: the worker has no CPU {min(missing)}. Pick from {listed(sorted(threads))}."
        )
