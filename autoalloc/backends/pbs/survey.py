"""PBS's queues as partitions for a first queue file, each with the limits of where it routes."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from autoalloc.backends.base import BackendError
from autoalloc.backends.partition import Ask, NodeSize, Partition, Setting
from autoalloc.backends.pbs.records import Record, amount, is_true, read_records
from autoalloc.backends.pbs.site import Limit, Path, Site, questions, read_site

_EXPRESS_PRIORITY = "150"  # the scheduler's default for `preempt_queue_prio`


class Processor(NamedTuple):
    """This machine's, as the only hint at what the nodes' `ncpus` counts."""

    cores: int
    threads: int


def partitions(ask: Ask) -> list[Partition]:
    def if_allowed(*argv: str) -> str:
        try:
            return ask(*argv)
        except BackendError:
            return ""

    first, *others = questions()
    site = read_site([ask(*first), *(if_allowed(*argv) for argv in others)])
    scheduler = if_allowed("qmgr", "-c", "list sched")
    threads = re.findall(r"^\d+,\d+$", if_allowed("lscpu", "-p=CORE,SOCKET"), re.MULTILINE)
    return read_partitions(site, scheduler, Processor(len(set(threads)), len(threads)))


def read_partitions(site: Site, scheduler_text: str, processor: Processor) -> list[Partition]:
    preempting = _preempting(site, scheduler_text)
    found = []
    for name in site.queues:
        paths = list(site.paths(name))
        closed = {path: _closed(site, path, preempting) for path in paths}
        usable = [path for path in paths if not closed[path]]
        offers = [each for path in usable or paths for each in _offers(site, path, processor)]
        why = None if usable else " and ".join(dict.fromkeys(filter(None, closed.values())))
        for partition in _merged(offers) or [Partition(name, ())]:
            is_default = name == site.server.get("default_queue")
            why = why if paths else "it routes nowhere"
            found.append(replace(partition, is_default=is_default, closed=why))
    return found


def _closed(site: Site, path: Path, preempting: set[str]) -> str | None:
    why = site.halt(path) or site.denial(path)
    return why or (f"jobs in {path[-1]} preempt others" if path[-1] in preempting else None)


def _preempting(site: Site, scheduler_text: str) -> set[str]:
    """The express queues. Where the default queue or all open ones are such, that is the norm."""
    scheduler: Record = next(iter(read_records(scheduler_text, "Sched ").values()), {})
    if "express_queue" not in scheduler.get("preempt_prio", "express_queue"):
        return set()
    least = amount(scheduler.get("preempt_queue_prio", _EXPRESS_PRIORITY)) or 0
    express = {
        name
        for name, queue in site.queues.items()
        if (amount(queue.get("Priority")) or 0) >= least
        and queue.get("resources_default.preempt_targets", "").lower() != "none"
    }

    def ends(names: Iterable[str]) -> set[str]:
        paths = (path for name in names if name in site.queues for path in site.paths(name))
        return {path[-1] for path in paths if not _closed(site, path, set())}

    usual = ends([site.server.get("default_queue", "")]) or ends(site.queues)
    return express - usual if usual <= express else express


def _offers(site: Site, path: Path, processor: Processor) -> Iterator[Partition]:
    """What a job may have on that path: a partition for each number of GPUs on a node."""
    maxima = [limit for name in path for limit in site.bounds(name, "resources_max")]
    most = _amounts([*maxima, *site.quotas(path[-1])], min)
    least = _amounts([limit for name in path for limit in site.bounds(name, "resources_min")], max)
    kinds: dict[int, list[Record]] = {}
    for has in _nodes(site, path[-1], most, least):
        kinds.setdefault(_size(has, most).gpus, []).append(has)
    for nodes in kinds.values() or [[]]:
        sizes = [_size(has, most) for has in nodes]
        each = {
            "nodect": 1,
            "ncpus": min((size.cpus for size in sizes), default=0),
            "ngpus": min((size.gpus for size in sizes), default=0),
            "mem": min((size.mem or 0 for size in sizes), default=0),
        }
        fewest = [math.ceil(least[key] / n) for key, n in each.items() if n and key in least]
        largest = [int(most[key] // n) for key, n in each.items() if n and key in most]
        partition = Partition(
            path[0],
            tuple(replace(size, max_nodes=min(largest, default=None)) for size in sizes),
            max_time=most.get("walltime"),
            min_nodes=max([1, *fewest]),
            max_nodes=None if sizes else min(largest, default=None),
            time_source="the limit of its destination" if len(path) > 1 else None,
            restricted=_restricted(site, path),
        )
        yield _in_cores(partition, nodes, processor)


def _amounts(limits: Iterable[Limit], pick: Callable[[float, float], float]) -> dict[str, float]:
    found: dict[str, float] = {}
    for resource, value, _ in limits:
        if (size := amount(value)) is not None:
            found[resource] = pick(size, found.get(resource, size))
    return found


def _nodes(site: Site, name: str, most: dict[str, float], least: dict[str, float]) -> list[Record]:
    if name not in site.queues:
        return []
    serving = site.nodes_of(name)
    found = [{**has, "pcpus": site.nodes[host].get("pcpus", "")} for host, has in serving.items()]
    is_shared = len(serving) == sum("queue" not in node for node in site.nodes.values())
    is_shared = is_shared and not any("queue" in site.nodes[host] for host in serving)
    if least.get("ngpus") or most.get("ngpus") == 0:
        for_gpus = bool(least.get("ngpus"))
    elif is_shared and any("gpu" in other.lower() for other in site.queues):
        for_gpus = "gpu" in name.lower()  # only the names tell which queue is meant for them
    else:
        for_gpus = None
    found = [has for has in found if amount(has.get("ncpus"))]
    return [has for has in found if bool(amount(has.get("ngpus"))) == for_gpus] or list(found)


def _size(has: Record, most: dict[str, float]) -> NodeSize:
    def allowed(resource: str) -> int:
        return int(min(amount(has.get(resource)) or 0, most.get(resource, math.inf)))

    return NodeSize(allowed("ncpus"), allowed("ngpus"), mem=allowed("mem") or None)


def _in_cores(partition: Partition, nodes: list[Record], processor: Processor) -> Partition:
    """Where `ncpus` counts hardware threads, `cpus` is fewer than what qsub must ask for.

    PBS shows only a node's threads, as `pcpus`. One with as many as this machine is taken to be
    built like it.
    """
    counts = {(has["ncpus"], has["pcpus"]) for has in nodes}
    if processor.cores == processor.threads or any(ncpus != pcpus for ncpus, pcpus in counts):
        return partition
    asked = min((size.cpus for size in partition.nodes), default=0)
    per_core = processor.threads // processor.cores
    if asked < per_core:
        return partition
    if {pcpus for _, pcpus in counts} != {str(processor.threads)}:
        advice = f"if PBS counts threads, halve `cpus` and add `constraint: ncpus={asked}`"
        return replace(partition, settings=(Setting("hyperthreads", False, advice),))
    sizes = tuple(replace(n, cpus=n.cpus // per_core, threads=per_core) for n in partition.nodes)
    setting = Setting("constraint", f"ncpus={asked}", "PBS counts threads, and `cpus` cores")
    return replace(partition, nodes=sizes, settings=(setting,))


def _merged(offers: Iterable[Partition]) -> list[Partition]:
    """For each number of GPUs, the destination that takes the smallest jobs, and for longest."""
    best: dict[int, Partition] = {}
    for offer in sorted(
        offers, key=lambda o: (not o.nodes, o.min_nodes, -(o.max_time or math.inf))
    ):
        if offer.nodes or not best:
            best.setdefault(offer.nodes[0].gpus if offer.nodes else 0, offer)
    alike: dict[Partition, tuple[NodeSize, ...]] = {}
    for _, offer in sorted(best.items()):
        terms = replace(offer, nodes=())
        alike[terms] = alike.get(terms, ()) + offer.nodes
    return [replace(terms, nodes=nodes) for terms, nodes in alike.items()]


def _restricted(site: Site, path: Path) -> str | None:
    """An access list of which pq cannot tell whether it admits this user."""
    for queue in (site.queues.get(name, {}) for name in path):
        for kind, is_known in (("user", site.user), ("group", site.groups), ("host", False)):
            if is_true(queue, f"acl_{kind}_enable") and not (is_known and f"acl_{kind}s" in queue):
                return f"certain {kind}s"
    return None
