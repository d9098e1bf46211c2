"""Why an order could never start. Slurm accepts many such jobs, and lets them pend for good."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from autoalloc.backends.base import Order
from autoalloc.backends.partition import NodeSize, number
from autoalloc.backends.slurm import nodes
from autoalloc.backends.slurm.limits import Amounts, size_fault, time_limits
from autoalloc.backends.slurm.policy import Policy, Terms
from autoalloc.backends.slurm.records import Record
from autoalloc.backends.slurm.sbatch import option_value, request_options

_OUT_OF_SERVICE = re.compile(r"\b(DOWN|DRAIN|FAIL|NOT_RESPONDING|REBOOT_\w+)\b|\*")


def terms_of(order: Order, policy: Policy) -> list[Terms]:
    """One for each partition and QOS that the order may start in."""
    options = request_options(order)
    partitions, account, qoses = (
        option_value(options, *names) or ""
        for names in (("-p", "--partition"), ("-A", "--account"), ("-q", "--qos"))
    )
    partitions = partitions or policy.terms().partition
    return [policy.terms(p, account, q) for p in partitions.split(",") for q in qoses.split(",")]


def fault(order: Order, policy: Policy, terms: Terms) -> str | None:
    """Only what is certain counts, so amounts that are not known are taken at their least."""
    options, partition = request_options(order), policy.partitions.get(terms.partition)
    if partition is None:
        return None
    name, minutes = f"the partition {terms.partition}", math.ceil((order.queue.walltime or 0) / 60)
    # A submit filter may choose what the order leaves open.
    has_filter = policy.config.get("JobSubmitPlugins", "(null)") != "(null)"
    for key, why in policy.refusals(terms, option_value(options, "--reservation") is not None):
        if key == "partition" or not has_filter or getattr(order.queue, key):
            return f"{name} is refused, because {why}"
    longest, fewest, most = policy.partition_limits(terms)
    if longest and minutes * 60 > longest and option_value(options, "--time-min") is None:
        return f"its walltime is over MaxTime {partition['MaxTime']} of {name}"
    if order.nodes < fewest:
        return f"{name} has MinNodes {fewest}"
    if most is not None and order.nodes > most:
        return f"{name} has MaxNodes {most}"
    asked = _megabytes(option_value(options, "--mem"))
    if asked > (number(partition.get("MaxMemPerNode")) or asked):
        return f"its memory is over MaxMemPerNode {partition['MaxMemPerNode']}M of {name}"
    return limit_fault(order, policy, terms)


def limit_fault(order: Order, policy: Policy, terms: Terms) -> str | None:
    """The limit of a QOS or an account that the order is over, on any node that it could get."""
    partition = policy.partitions.get(terms.partition, {"PartitionName": terms.partition})
    sizes: list[NodeSize | None] = [
        *dict.fromkeys(nodes.sizes_in(partition, policy.nodes, policy.config))
    ]
    is_whole = nodes.gives_whole_nodes(partition, policy.config)
    limits, faults = policy.limits(terms), []
    minutes = math.ceil((order.queue.walltime or 0) / 60)
    for size in sizes or [None]:
        each, is_exact = _amounts(order, size, partition, is_whole)
        sure = [x for x in limits if x.name != "MinTRES" or x.tres in is_exact]
        too_long = (
            f"its walltime is over {limit}"
            for most, limit in time_limits(sure, order.nodes, each)
            if minutes > most
        )
        faults.append(size_fault(sure, order.nodes, each) or next(too_long, None))
    return faults[0] if all(faults) else None


def shortage(order: Order, policy: Policy, terms: Terms) -> str | None:
    """Says so if the partition has too few nodes that are large enough."""
    count = len(_large_enough(order, policy, terms))
    if not policy.nodes or terms.partition not in policy.partitions or count >= order.nodes:
        return None
    return f"the partition {terms.partition} has that much on {count} of its nodes"


def out_of_service(order: Order, policy: Policy, terms: Terms) -> int:
    """How many of the nodes that are large enough take no job at present."""
    states = (node.get("State", "") for node in _large_enough(order, policy, terms))
    return sum(bool(_OUT_OF_SERVICE.search(state)) for state in states)


def _large_enough(order: Order, policy: Policy, terms: Terms) -> list[Record]:
    partition, options = policy.partitions.get(terms.partition, {}), request_options(order)

    def is_enough(node: Record) -> bool:
        size = nodes.size_of(node, partition, policy.config)
        asked, gpus = _asked(order, options, size), nodes.gpus_in(node.get("Gres", ""))
        return (
            asked.cpus * asked.threads <= size.cpus * size.threads
            and (asked.mem or 0) >> 20 <= (number(node.get("RealMemory")) or 0)
            and asked.gpus <= sum(n for kind, n in gpus if asked.gpu_type in (None, kind))
        )

    return list(filter(is_enough, nodes.members(terms.partition, policy.nodes)))


def _amounts(
    order: Order, node: NodeSize | None, partition: Record, is_whole: bool
) -> tuple[Amounts, set[str]]:
    """The least that the order takes of such a node, and of which TRES it takes just that."""
    options, queue = request_options(order), order.queue
    is_whole = is_whole or "--exclusive" in options
    size = _asked(order, options, node)
    if node and is_whole:
        size = replace(node, mem=size.mem)
    exact = {"node"}
    is_plain = not any(re.match(r"-[cnG]|--.*(cpu|task|gpu|tres)", x) for x in queue.extra_args)
    if is_plain and (node or not is_whole):
        exact |= {"gres/gpu", *(["cpu"] if node else [])}
    return nodes.amounts(size, partition), exact | ({"mem"} if size.mem else set())


def _asked(order: Order, options: Sequence[str], node: NodeSize | None) -> NodeSize:
    gpus = nodes.gpus_in(option_value(options, "--gres") or "")
    return NodeSize(
        number(option_value(options, "-c", "--cpus-per-task")) or 1,
        gpus=sum(count for _, count in gpus),
        gpu_type=order.queue.gpu_type if gpus else None,
        mem=_megabytes(option_value(options, "--mem")) << 20,
        threads=node.threads if node and "--threads-per-core=1" in options else 1,
    )


def _megabytes(size: str | None) -> int:
    found = re.fullmatch(r"(\d+)([MGT]?)B?", (size or "").upper())
    return int(found[1]) << 10 * "MGT".index(found[2] or "M") if found else 0
