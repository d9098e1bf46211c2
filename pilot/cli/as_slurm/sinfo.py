"""sinfo."""

import os
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from autoalloc.backends.system import host_list
from pilot.cli.as_slurm import arguments as reading
from pilot.cli.as_slurm.columns import Field, Table
from pilot.cli.as_slurm.formats import host_order, host_ranges, short_clock
from pilot.cli.as_slurm.partitions import Partition, partitions
from pilot.client.channel import Channel
from pilot.model.errors import Refused
from pilot.model.job import CLUSTER
from pilot.protocol.folder import Folder
from pilot.protocol.views import WorkerView
from pilot.worker.wrappers.calling import Call

_OPTIONS = """
    a:all e:exact h:noheader hide local l:long M:clusters|cluster= n:nodes= noconvert N:Node
    o:format= O:Format= p:partition= r:responding s:summarize S:sort= t:states|state=
"""
_VARIABLES = {"SINFO_PARTITION": "partition", "SINFO_SORT": "sort"}
_SHORT = {"allocated": "alloc", "mixed": "mix", "idle": "idle", "draining": "drng", "n/a": "n/a"}
_NEVER = ("down", "drain", "drained", "comp", "completing", "fail", "maint", "resv", "reserved")


class _Nodes(NamedTuple):
    """A line of the listing. It has no workers if the partition has none."""

    partition: Partition
    workers: list[WorkerView]

    @property
    def state(self) -> str:
        return _state(self.workers[0]) if self.workers else "n/a"

    def amount(self, name: Literal["cpus", "mem", "gpus"]) -> int:
        """Of one node; 0 if that is not known yet."""
        least = min((worker[name] for worker in self.workers), default=None)
        return least or getattr(self.partition.offer, name) or 0

    @property
    def gres(self) -> str:
        kind = f":{self.partition.gpu_type}" if self.partition.gpu_type else ""
        return f"gpu{kind}:{self.amount('gpus')}" if self.amount("gpus") else "(null)"

    @property
    def node_counts(self) -> list[int]:
        """Allocated, idle, other and all."""
        states = list(map(_state, self.workers))
        counts = [states.count("allocated") + states.count("mixed"), states.count("idle")]
        return [*counts, len(states) - sum(counts), len(states)]

    @property
    def cpu_counts(self) -> list[int]:
        used, total = (
            sum(w["cpus_used"] for w in self.workers),
            sum(w["cpus"] for w in self.workers),
        )
        idle = sum(w["cpus"] - w["cpus_used"] for w in self.workers if w["state"] == "running")
        return [used, idle, total - used - idle, total]

    @property
    def names(self) -> str:
        return host_ranges(sorted({worker["host"] for worker in self.workers}, key=host_order))


def _state(worker: WorkerView) -> str:
    if worker["state"] != "running":
        return "draining"
    used = worker["cpus_used"]
    return "allocated" if used >= worker["cpus"] else "mixed" if used else "idle"


def _slashed(counts: Sequence[int]) -> str:
    return "/".join(map(str, counts))


def _limit(line: _Nodes) -> str:
    return short_clock(line.partition.walltime) if line.partition.walltime else "infinite"


# These tell a partition's nodes apart. The others sum them up, or are the same for all.
_GROUPING: list[Field[_Nodes]] = [
    Field("%P Partition", "PARTITION", lambda n: n.partition.name + "*" * n.partition.is_default),
    Field("%R PartitionName", "PARTITION", lambda n: n.partition.name),
    Field("%a Available", "AVAIL", lambda n: "up" if n.partition.is_up else "down"),
    Field("%l Time", "TIMELIMIT", _limit),
    Field("%s Size", "JOB_SIZE", lambda n: f"1-{n.partition.offer.nodes}".removesuffix("-1")),
    Field("%t StateCompact", "STATE", lambda n: _SHORT[n.state]),
    Field("%T StateLong", "STATE", lambda n: n.state),
    Field("%c CPUs", "CPUS", lambda n: n.amount("cpus")),
    Field("%m Memory", "MEMORY", lambda n: n.amount("mem") >> 20),
    Field("%G Gres", "GRES", lambda n: n.gres),
    Field("%f Features", "AVAIL_FEATURES", lambda n: ",".join(n.partition.offer.tags) or "(null)"),
    Field("%n NodeHost", "HOSTNAMES", lambda n: n.names),
]
_FIELDS: list[Field[_Nodes]] = [
    *_GROUPING,
    Field("%N NodeList", "NODELIST", lambda n: n.names),
    Field("%D Nodes", "NODES", lambda n: len(n.workers)),
    Field("%A NodeAI", "NODES(A/I)", lambda n: _slashed(n.node_counts[:2])),
    Field("%F NodeAIOT", "NODES(A/I/O/T)", lambda n: _slashed(n.node_counts)),
    Field("%C CPUsState", "CPUS(A/I/O/T)", lambda n: _slashed(n.cpu_counts)),
    Field("%L DefaultTime", "DEFAULTTIME", lambda _: "n/a"),
    Field("%p PriorityTier", "PRIO_TIER", lambda _: 1),
    Field("%r Root", "ROOT", lambda _: "no"),
    Field("%h OverSubscribe", "OVERSUBSCRIBE", lambda _: "NO"),
    Field("%g Groups", "GROUPS", lambda _: "all"),
    Field("%i Reservation", "RESERVATION", lambda _: ""),
    Field("%V Cluster", "CLUSTER", lambda _: CLUSTER),
]


def main(call: Call) -> int:
    arguments = reading.read(call, _OPTIONS, _VARIABLES)
    reading.refuse_words(arguments)
    states = set(map(str.lower, arguments.items("states"))) - {"all"}
    if unknown := states - {*_SHORT, *_SHORT.values(), *_NEVER}:
        raise Refused(f"The node state {min(unknown)} is not supported.")
    with Channel(Folder()) as channel:
        # Engines ask for the partitions before they submit anything.
        found = partitions(channel.starting_api)
    if "partition" in arguments:
        found = [each for each in found if each.is_among(arguments.items("partition"))]
    lines = list(_each_node(found, states, set(host_list(arguments.last("nodes") or ""))))
    table = Table(_FIELDS, arguments, _default_format(arguments, lines))
    if "Node" in arguments:
        lines = table.sorted((line for line in lines if line.workers), "N")
    else:
        lines = _merged(table, lines)
    table.print(table.sorted(lines, "") if "sort" in arguments else lines)
    return 0


def _each_node(found: Sequence[Partition], states: set[str], hosts: set[str]) -> Iterator[_Nodes]:
    for partition in found:
        lines = [
            _Nodes(partition, [worker])
            for worker in partition.workers
            if (not states or states & {_state(worker), _SHORT[_state(worker)]})
            and (not hosts or worker["host"] in hosts)
        ]
        yield from lines if lines or states or hosts else [_Nodes(partition, [])]


def _merged(table: Table[_Nodes], lines: Sequence[_Nodes]) -> list[_Nodes]:
    """Nodes share a line unless a column tells them apart."""
    telling = [column.field for column in table.columns if column.field in _GROUPING]
    merged: dict[tuple[object, ...], _Nodes] = {}
    for line in lines:
        key = tuple(field.value(line) for field in telling)
        merged.setdefault(key, _Nodes(line.partition, [])).workers.extend(line.workers)
    return list(merged.values())


def _default_format(arguments: reading.Arguments, lines: Sequence[_Nodes]) -> str:
    width = max((9, *(len(line.partition.name) + 1 for line in lines)))
    if "Node" in arguments and "long" in arguments:
        raise Refused("--long is not supported with --Node. Name the fields with --format.")
    if "Node" in arguments:
        return f"%{max((9, *(len(line.names) for line in lines)))}N %.6D %.{width}P %6t"
    if "summarize" in arguments:
        return f"%{width}P %.5a %.10l %.16F %N"
    if "long" in arguments:
        return f"%{width}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N"
    return os.environ.get("SINFO_FORMAT") or f"%{width}P %.5a %.10l %.6D %.6t %N"
