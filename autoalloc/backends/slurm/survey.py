"""Slurm's partitions, from `scontrol show`."""

import re
from collections.abc import Mapping, Sequence

from autoalloc.backends.base import BackendError
from autoalloc.backends.partition import Ask, NodeSize, Partition, clock_seconds, number
from autoalloc.backends.system import PartitionTraits

Record = Mapping[str, str]

_LEAST_REAL_MEMORY = 256  # megabytes; a site that does not schedule memory leaves it at 1


def partitions(ask: Ask) -> list[Partition]:
    listing = ask("scontrol", "--oneliner", "show", "partition")
    try:
        nodes = ask("scontrol", "--oneliner", "show", "node")
    except BackendError:  # PrivateData=nodes
        nodes = ""
    return read_partitions(listing, nodes)


def traits(ask: Ask) -> dict[str, PartitionTraits]:
    listing = ask("sinfo", "--all", "--noheader", "--exact", "--format=%P|%c|%X|%Y")
    is_linear = bool(re.search(r"SelectType += select/linear", ask("scontrol", "show", "config")))
    records = _records(ask("scontrol", "--all", "--oneliner", "show", "partition"), "PartitionName")
    whole = {record["PartitionName"] for record in records if _gives_whole_nodes(record)}
    found: dict[str, PartitionTraits] = {}
    for row in re.finditer(r"^(\S+?)(\*?)\|(\d+)\|(\d+)\|(\d+)$", listing, re.MULTILINE):
        name, cores = row[1], max(int(row[4]) * int(row[5]), 1)
        threads = max(int(row[3]) // cores, 1)
        if other := found.get(name):
            cores, threads = max(cores, other.cores), min(threads, other.threads)
        found[name] = PartitionTraits(is_linear or name in whole, cores, threads)
        if row[2]:
            found[""] = found[name]
    return found


def read_partitions(partition_text: str, node_text: str) -> list[Partition]:
    nodes = _records(node_text, "NodeName")
    return [_partition(record, nodes) for record in _records(partition_text, "PartitionName")]


def _records(text: str, first: str) -> list[Record]:
    # A key's first value counts. Free text, such as a node's reason, comes last and may mimic keys.
    lines = (line for line in text.splitlines() if line.startswith(f"{first}="))
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


def _partition(record: Record, nodes: Sequence[Record]) -> Partition:
    name, accounts = record["PartitionName"], record.get("AllowAccounts", "ALL")
    members = [node for node in nodes if name in node.get("Partitions", "").split(",")]
    return Partition(
        name,
        tuple(_node(node, record) for node in members),
        is_default=record.get("Default") == "YES",
        max_time=clock_seconds(record.get("MaxTime")),
        min_nodes=number(record.get("MinNodes")) or 1,
        max_nodes=number(record.get("MaxNodes")),
        closed=_closed(record),
        restricted=None if accounts == "ALL" else f"the accounts {accounts}",
    )


def _gives_whole_nodes(record: Record) -> bool:
    """Slurm 26.05 has `Exclusive` in place of the other two, and its sinfo does not show it."""
    return (
        record.get("Exclusive") in ("NODE", "TOPO")
        or record.get("OverSubscribe") == "EXCLUSIVE"
        or record.get("ExclusiveTopo") == "YES"
    )


def _closed(record: Record) -> str | None:
    if (state := record.get("State", "UP")) != "UP":
        return f"its state is {state}"
    if record.get("TotalNodes") == "0":
        return "it has no nodes"
    if record.get("RootOnly") == "YES":
        return "it is for root only"
    return "it needs a reservation" if record.get("ReqResv") == "YES" else None


def _node(record: Record, partition: Record) -> NodeSize:
    total = number(record.get("CPUTot")) or 1
    cores = (number(record.get("Sockets")) or 1) * (number(record.get("CoresPerSocket")) or total)
    threads = max(1, total // cores)  # what Slurm calls a CPU is a thread at most sites
    reserved = (number(record.get("CoreSpecCount")) or 0) * threads
    usable = number(record.get("CPUEfctv")) or total - reserved
    cpus = max(1, min(usable, number(partition.get("MaxCPUsPerNode")) or usable) // threads)
    megabytes = min(
        (number(record.get("RealMemory")) or 0) - (number(record.get("MemSpecLimit")) or 0),
        number(partition.get("MaxMemPerNode")) or 2**62,
        (number(partition.get("MaxMemPerCPU")) or 2**62) * cpus,
    )
    gres = re.sub(r"\([^)]*\)", "", record.get("Gres", ""))
    gpus = re.findall(r"(?:^|,)gpu(?::([^:,]+))?:(\d+)(?=,|$)", gres)
    types = {kind for kind, _ in gpus}
    return NodeSize(
        cpus,
        gpus=sum(int(count) for _, count in gpus),
        gpu_type=types.pop() or None if len(types) == 1 else None,
        mem=megabytes << 20 if megabytes >= _LEAST_REAL_MEMORY else None,
    )
