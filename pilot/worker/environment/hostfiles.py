"""A run's ranks on its nodes, and the files that list them."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pilot.model.job import Template
from pilot.model.script import Spread
from pilot.model.units import PARTS
from pilot.protocol.messages import Run


class Part(NamedTuple):
    """What a run has on one node."""

    host: str
    cpus: int
    gpus: tuple[str, ...]
    ranks: int

    @property
    def cpus_per_rank(self) -> int:
        return max(self.cpus // self.ranks, 1)


class HostFiles(NamedTuple):
    hostfile: str
    nodefile: str
    slotfile: str
    for_hydra: str  # `hostfile`, unless workers share a host
    for_script: str  # `hostfile`, unless the batch system spells the hosts otherwise


def parts_of(run: Run, template: Template, host: str) -> list[Part]:
    nodes = [(node.host, node.cpus, node.gpus) for node in run.nodes] or [
        (host, run.cpus, run.gpus)
    ]
    parts = [
        Part(name, cpus, gpus, _ranks(template, cpus, len(gpus))) for name, cpus, gpus in nodes
    ]
    if template.script:
        return [
            _spread(template.script.spread, part, n, len(parts)) for n, part in enumerate(parts)
        ]
    return parts


def alias(node_rank: int) -> str:
    """A name for one of a run's workers that resolves, and that MPICH does not take for its own."""
    return f"127.77.{node_rank >> 8}.{node_rank & 255}"


def _spread(spread: Spread, part: Part, position: int, nodes: int) -> Part:
    def even(total: int) -> int:
        return total // nodes + (position < total % nodes)

    cpus, ranks, each = part.cpus * spread.threads, part.ranks, spread.cpus_per_rank or 1
    if spread.ranks or spread.fills:
        ranks = max(even(spread.ranks) or cpus // each, 1)
    if spread.trims_cpus:
        cpus = min(cpus, ranks * each)
    gpus = spread.gpus_per_rank * ranks or (even(spread.gpus) if spread.gpus else None)
    return Part(part.host, cpus, part.gpus[:gpus], ranks)


def _ranks(template: Template, cpus: int, gpus: int) -> int:
    if template.ranks_per_node:
        return template.ranks_per_node
    if gpus:
        return 1 if 0 < template.request.gpus < PARTS else gpus
    return max(cpus, 1) if template.nodes_given else 1


def write_host_files(stem: str, parts: list[Part], batch_names: Sequence[str]) -> HostFiles:
    """`batch_names` are the allocation's nodes, as its batch system lists them."""

    def by_rank(names: Iterable[str]) -> str:
        return "".join(f"{name}\n" * part.ranks for name, part in zip(names, parts, strict=True))

    firsts = {part.host: n for n, part in reversed(list(enumerate(parts)))}
    spelled = {name.partition(".")[0]: name for name in batch_names}
    texts = HostFiles(
        hostfile=by_rank(part.host for part in parts),
        nodefile="".join(f"{part.host}\n" for part in parts),
        slotfile="".join(f"{part.host} slots={part.ranks}\n" for part in parts),
        # So that MPICH asks each worker, through the agent, to start its own ranks.
        for_hydra=by_rank(p.host if firsts[p.host] == n else alias(n) for n, p in enumerate(parts)),
        for_script=by_rank(spelled.get(part.host.partition(".")[0], part.host) for part in parts),
    )
    kinds = (
        "hostfile" if kind.startswith("for_") and text == texts.hostfile else kind
        for kind, text in texts._asdict().items()
    )
    files = HostFiles(*(f"{stem}.{kind}" for kind in kinds))
    # A /tmp cleaner may have removed the folder while the worker was idle.
    os.makedirs(os.path.dirname(stem), 0o700, exist_ok=True)
    for path, text in dict(zip(files, texts, strict=True)).items():
        with open(path, "w") as file:
            file.write(text)
    return files
