"""Slurm's partitions, as far as this user may use them."""

import re
from collections.abc import Sequence

from autoalloc.backends.partition import Ask, Partition
from autoalloc.backends.slurm.nodes import gives_whole_nodes
from autoalloc.backends.slurm.records import records, settings
from autoalloc.backends.traits import PartitionTraits


def partitions(ask: Ask) -> list[Partition]:
    import asyncio  # late, since `traits` serves every submit of a batch script

    from autoalloc.backends.slurm.offers import offer
    from autoalloc.backends.slurm.policy import read_policy

    async def run(argv: Sequence[str], timeout: float) -> str:
        return ask(*argv, timeout=timeout)

    policy = asyncio.run(read_policy(run))
    return [
        offer(name, policy)
        for name, record in policy.partitions.items()
        if record.get("Hidden") != "YES"
    ]


def traits(ask: Ask) -> dict[str, PartitionTraits]:
    listing = ask("sinfo", "--all", "--noheader", "--exact", "--format=%P|%c|%X|%Y")
    config = settings(ask("scontrol", "show", "config"))
    listed = records(ask("scontrol", "--all", "--oneliner", "show", "partition"), "PartitionName")
    by_name = {record["PartitionName"]: record for record in listed}
    found: dict[str, PartitionTraits] = {}
    for row in re.finditer(r"^(\S+?)(\*?)\|(\d+)\|(\d+)\|(\d+)$", listing, re.MULTILINE):
        name, cores = row[1], max(int(row[4]) * int(row[5]), 1)
        threads = max(int(row[3]) // cores, 1)
        if other := found.get(name):
            cores, threads = max(cores, other.cores), min(threads, other.threads)
        found[name] = PartitionTraits(
            gives_whole_nodes(by_name.get(name, {}), config), cores, threads
        )
        if row[2]:
            found[""] = found[name]
    return found
