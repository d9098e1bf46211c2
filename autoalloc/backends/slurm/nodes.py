"""What one job may have of a node, and what Slurm's limits count for that."""

import re
from collections.abc import Sequence

from autoalloc.backends.partition import NodeSize, number
from autoalloc.backends.slurm.limits import Amounts
from autoalloc.backends.slurm.records import Record, names

_LEAST_REAL_MEMORY = 256  # megabytes; a site that does not schedule memory leaves it at 1
_NO_LIMIT = 2**62


def members(partition: str, nodes: Sequence[Record]) -> list[Record]:
    return [node for node in nodes if partition in names(node.get("Partitions"))]


def sizes_in(partition: Record, nodes: Sequence[Record], config: Record) -> list[NodeSize]:
    return [size_of(node, partition, config) for node in members(partition["PartitionName"], nodes)]


def gives_whole_nodes(partition: Record, config: Record) -> bool:
    """Slurm 26.05 has `Exclusive` in place of the next two, and its sinfo does not show it."""
    return (
        partition.get("Exclusive") in ("NODE", "TOPO")
        or partition.get("OverSubscribe") == "EXCLUSIVE"
        or partition.get("ExclusiveTopo") == "YES"
        or config.get("SelectType") == "select/linear"
    )


def most_megabytes(partition: Record, config: Record, cpus: int) -> int:
    for record in (partition, config):
        if per_cpu := number(record.get("MaxMemPerCPU")):
            return per_cpu * cpus
        if per_node := number(record.get("MaxMemPerNode")):
            return per_node
    return _NO_LIMIT


def gpus_in(gres: str) -> list[tuple[str, int]]:
    """The type, if any, and the count of each kind of GPU in a node's Gres."""
    found = re.findall(r"(?:^|,)gpu(?::([^:,]+))?:(\d+)(?=,|$)", re.sub(r"\([^)]*\)", "", gres))
    return [(kind, int(count)) for kind, count in found]


def amounts(size: NodeSize, partition: Record) -> Amounts:
    """A job with one thread to a core is still charged for all threads."""
    found = {"node": 1, "cpu": size.cpus * size.threads, "gres/gpu": size.gpus}
    if size.gpu_type:
        found[f"gres/gpu:{size.gpu_type}"] = size.gpus
    if size.mem:
        found["mem"] = -(-size.mem >> 20)
    if not names(partition.get("TRESBillingWeights")):
        found["billing"] = found["cpu"]
    return found


def size_of(record: Record, partition: Record, config: Record) -> NodeSize:
    total = number(record.get("CPUTot")) or 1
    cores = (number(record.get("Sockets")) or 1) * (number(record.get("CoresPerSocket")) or total)
    threads = max(1, total // cores)  # what Slurm calls a CPU is a thread at most sites
    reserved = (number(record.get("CoreSpecCount")) or 0) * threads
    usable = number(record.get("CPUEfctv")) or total - reserved
    per_socket = number(partition.get("MaxCPUsPerSocket")) or usable
    usable = min(usable, per_socket * (number(record.get("Sockets")) or 1))
    cpus = max(1, min(usable, number(partition.get("MaxCPUsPerNode")) or usable) // threads)
    megabytes = min(
        (number(record.get("RealMemory")) or 0) - (number(record.get("MemSpecLimit")) or 0),
        most_megabytes(partition, config, cpus),
    )
    gpus = gpus_in(record.get("Gres", ""))
    types = {kind for kind, _ in gpus}
    return NodeSize(
        cpus,
        gpus=sum(count for _, count in gpus),
        gpu_type=types.pop() or None if len(types) == 1 else None,
        mem=megabytes << 20 if megabytes >= _LEAST_REAL_MEMORY else None,
        threads=threads,
    )
