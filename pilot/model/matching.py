"""Requests, offers, and the one predicate that compares them.

Refusal, routing, placement, buying and `pq why` all call `mismatches`, so they cannot disagree.
It answers "can this ever run there"; what is free right now is the server's `Capacity`.
"""

from typing import NamedTuple

from pilot.model.units import PARTS, counted, format_duration, format_size, from_parts


class Request(NamedTuple):
    """What one task needs. Amounts are per node; GPUs and resources are in `PARTS`."""

    allocs: tuple[str, ...] = ()
    nodes: int = 1
    cpus: int = 1  # with `all_cpus`, the least that will do
    all_cpus: bool = False
    gpus: int = 0  # whole GPUs, or a share of one
    all_gpus: bool = False
    mem: int = 0
    resources: tuple[tuple[str, int], ...] = ()  # sorted by name
    tags: tuple[str, ...] = ()  # sorted
    not_tags: tuple[str, ...] = ()  # sorted
    time: float | None = None  # the limit of one attempt
    min_time: float | None = None
    signal_lead: float = 0.0  # how long before its time or the allocation's ends it is signalled
    more_mem: tuple[int, ...] = ()  # the next values of `mem`, for after a `memory` end
    more_time: tuple[float, ...] = ()  # likewise, for after a `timeout`
    alternative: int = 0  # 1 for the first `--or`
    counters: tuple[tuple[str, int], ...] = ()  # the resources that the server counts, per task

    @property
    def time_needed(self) -> float:
        """The walltime that must be left where the task starts."""
        if self.min_time is not None:
            return self.min_time + self.signal_lead
        return max(self.time or 0.0, self.signal_lead)


class Pool(NamedTuple):
    """The part of a worker that the tasks of one `--alloc` name may use.

    Pools may overlap, so the worker's CPUs are counted by *zone*: the cores that lie in exactly
    the same pools. The server says how many a task gets of each, and the worker picks them.
    """

    name: str
    gpus: tuple[int, ...]  # places in the worker's list
    zones: tuple[int, ...]  # likewise
    cpu_ids: tuple[int, ...] = ()  # if the user gave them


class Offer(NamedTuple):
    """What a queue, an allocation or a worker has. None is unknown yet, or unlimited time."""

    cpus: int | None
    gpus: int = 0  # whole devices
    mem: int | None = None
    resources: tuple[tuple[str, int], ...] = ()
    tags: tuple[str, ...] = ()
    nodes: int = 1
    time: float | None = None
    pools: tuple[Pool, ...] = ()
    zones: tuple[int, ...] = ()  # with `pools`: the CPUs in each

    def cpus_in(self, pool: Pool) -> int:
        return sum(self.zones[zone] for zone in pool.zones)

    def pools_named(self, request: Request) -> list[Pool]:
        """In the order of the request's `--alloc`."""
        return [pool for name in request.allocs for pool in self.pools if pool.name == name]


def has_time(request: Request, left: float, guess: float = 0.0) -> bool:
    """Whether a task may start with `left` seconds of walltime. This is the only rule for it.

    `guess` is how long to assume that the task takes, if its request does not say.
    """
    says = request.time is not None or request.min_time is not None
    return request.time_needed + (0.0 if says else guess) <= left


def mismatches(request: Request, offer: Offer) -> list[str]:
    """Each way in which the offer falls short, with the offer as the subject; empty if it fits."""
    found = []
    if request.nodes > offer.nodes:
        found.append(f"has at most {counted(offer.nodes, 'node')} ({request.nodes} needed)")
    if offer.pools and (pools := offer.pools_named(request)):
        each = [pool_mismatches(request, offer, pool) for pool in pools]
        found += [text for texts in each for text in texts] if all(each) else []
    else:
        found += _too_few(request, offer.cpus, offer.gpus)
    if offer.mem is not None and request.mem > offer.mem:
        found.append(
            f"has {format_size(offer.mem)} of memory per node ({format_size(request.mem)} needed)"
        )
    for name, amount in request.resources:
        offered = dict(offer.resources).get(name, 0)
        if amount > offered:
            resource = f"{name}={from_parts(offered)}" if offered else f"no resource {name}"
            found.append(f"has {resource} ({from_parts(amount)} needed)")
    found += [f"lacks the tag {tag}" for tag in request.tags if tag not in offer.tags]
    found += [f"has the unwanted tag {tag}" for tag in request.not_tags if tag in offer.tags]
    if offer.time is not None and not has_time(request, offer.time):
        found.append(
            f"has {format_duration(offer.time)} of walltime for tasks "
            f"({format_duration(request.time_needed)} needed)"
        )
    return found


def pool_mismatches(request: Request, offer: Offer, pool: Pool) -> list[str]:
    return _too_few(request, offer.cpus_in(pool), len(pool.gpus), f" in pool {pool.name}")


def _too_few(request: Request, cpus: int | None, gpus: int, in_pool: str = "") -> list[str]:
    found, where = [], in_pool or " per node"
    if cpus is not None and request.cpus > cpus:
        found.append(f"has {counted(cpus, 'CPU')}{where} ({request.cpus} needed)")
    if request.gpus > gpus * PARTS:
        offered = f"{counted(gpus, 'GPU')}{where}" if gpus else f"no GPUs{in_pool}"
        found.append(f"has {offered} ({from_parts(request.gpus)} needed)")
    return found
