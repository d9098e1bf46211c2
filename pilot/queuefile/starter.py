"""The text of a first queue file."""

import json
import re
from collections.abc import Iterator, Sequence

from autoalloc.backends.partition import NodeSize, Partition
from autoalloc.queue import Queue
from pilot.model.units import counted, format_duration

_WITHOUT_LIMIT = 24 * 3600.0  # the walltime where a partition sets none
_BRIEF = 3600.0
_SIZES = (1, 2, 4)

_HEAD = """\
# pq's queues: recipes for the allocations that it may buy. Every amount is per node.
# After a change, `pq alloc check` shows the file as understood and `pq alloc load` applies it.
"""

_BATCH_HEAD = """\
defaults:  # for every queue
  backend: {backend}
  max_allocations: 4  # alive at once, per queue
  idle_timeout: 2m  # an allocation with nothing running is then released
  # account: my-project
  # budget: 1000  # node-hours that each queue may spend in all
  # setup: |  # shell lines, run once on each node
  #   module load openmpi

# A task goes to the queues that fit it with least waste, tried in this order.
# Each buys all the CPUs of its nodes. Lower `cpus`, `gpus` and `mem` to pay for less,
# lower `walltime` to start sooner, and delete the queues that pq should not use.
queues:"""

_MACHINE = """\
# Neither Slurm nor PBS was found, so the one queue is this machine.
queues:
  local:
    backend: local
    cpus: {queue.cpus}
    gpus: {queue.gpus}
    max_allocations: 1

  # Other machines, as a pool:
  # pool:
  #   backend: ssh
  #   hosts: [node1, node2]

  # A cluster, through its login node:
  # cluster:
  #   backend: slurm
  #   submit_host: login.example.org
  #   partition: cpu
  #   cpus: 32
  #   walltime: 4h
"""


def machine_file(queue: Queue) -> str:
    return _HEAD + _MACHINE.format(queue=queue)


def cluster_file(backend: str, partitions: Sequence[Partition]) -> str:
    lines = [_HEAD, _BATCH_HEAD.format(backend=backend)]
    names: set[str] = set()
    for doubt in dict.fromkeys(partition.doubt for partition in partitions):
        lines += [f"  # {line}" for line in (doubt or "").splitlines()]
    for partition in sorted(
        partitions, key=lambda p: (bool(p.closed), bool(p.restricted), not p.is_default)
    ):
        # A PBS route is there once for each destination that has limits of its own.
        has_namesake = sum(other.name == partition.name for other in partitions) > 1
        for suffix, nodes in _kinds(partition, has_namesake):
            name = re.sub(r"[^\w-]|^-", "_", partition.name + suffix)
            while name in names:
                name += "_"
            names.add(name)
            lines += [f"  # {line}" for line in _remarks(partition, nodes)]
            margin = "  # " if partition.closed else "  "
            lines.append(f"{margin}{_quoted(name)}:")
            lines += [f"{margin}  {line}" for line in _keys(partition, nodes)]
            if longer := _longer_twin(partition, partitions):
                lines.append(f"    pinned_only: true  # {longer} has such nodes for longer")
            lines.append("")
    return "\n".join(lines)


def _longer_twin(partition: Partition, others: Sequence[Partition]) -> str | None:
    """For a short partition, another that offers the same nodes for longer.

    Tasks without `--time` must not land in such a debug partition, and fail at its walltime.
    """

    def is_brief(each: Partition) -> bool:
        return (each.max_time or _BRIEF) < _BRIEF

    if partition.closed or partition.is_default or not is_brief(partition):
        return None
    for other in others:
        is_open = not (other.closed or other.restricted)
        has_same = set(partition.hardware or partition.nodes) <= set(other.hardware or other.nodes)
        if is_open and not is_brief(other) and has_same:
            return other.name
    return None


def _kinds(partition: Partition, has_namesake: bool) -> list[tuple[str, Sequence[NodeSize]]]:
    """The partition's nodes grouped by their GPUs, each group with a suffix for its name."""
    kinds: dict[tuple[int, str], list[NodeSize]] = {}
    for node in partition.nodes:
        kinds.setdefault((node.gpus, node.gpu_type or "gpu"), []).append(node)
    if len(kinds) < (1 if has_namesake else 2):
        return [("", partition.nodes)]
    return [(f"-{kind}x{n}" if n else "", nodes) for (n, kind), nodes in sorted(kinds.items())]


def _remarks(partition: Partition, nodes: Sequence[NodeSize]) -> Iterator[str]:
    facts = [counted(len(nodes), "node") if nodes else "The size of its nodes is not shown"]
    if partition.is_default:
        facts.append("the site's default")
    if partition.restricted:
        facts.append(f"only for {partition.restricted}")
    yield f"{'; '.join(facts)}."
    if partition.closed:
        yield f"Left out, because {partition.closed}."


def _keys(partition: Partition, nodes: Sequence[NodeSize]) -> Iterator[str]:
    yield f"partition: {_quoted(partition.name)}"
    bounds = (len(nodes), partition.max_nodes, *(node.max_nodes for node in nodes))
    most = min(filter(None, bounds), default=_SIZES[-1])
    least = partition.min_nodes
    yield f"nodes: {[least, *(size for size in _SIZES if least < size <= most)]}"
    if nodes:
        # Ask for no more than the smallest node has, so that any of them may serve.
        threads = min(node.threads for node in nodes)
        remark = f"  # cores, of {threads} hardware threads each" if threads > 1 else ""
        yield f"cpus: {min(node.cpus for node in nodes)}{remark}"
        if nodes[0].gpus:
            yield f"gpus: {nodes[0].gpus}"
        if nodes[0].gpu_type:
            yield f"gpu_type: {_quoted(nodes[0].gpu_type)}"
        if megabytes := min(node.mem or 0 for node in nodes) >> 20:
            yield f"mem: {megabytes >> 10}G" if megabytes >> 13 else f"mem: {megabytes}M"
    limit = partition.max_time
    remark = partition.time_source or "the partition's limit" if limit else "no limit was found"
    yield f"walltime: {format_duration(limit or _WITHOUT_LIMIT)}  # {remark}"
    for key, value, remark in partition.settings:
        text = json.dumps(value) if isinstance(value, bool) else _quoted(value)
        yield f"{key}: {text}  # {remark}"


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"\w[\w.-]*", text) and text.lower() != "null"
    return text if plain else json.dumps(text)
