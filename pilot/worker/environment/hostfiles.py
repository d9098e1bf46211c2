"""A run's ranks on its nodes, and the files that list them."""

import os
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


def write_host_files(stem: str, parts: list[Part]) -> HostFiles:
    files = HostFiles(*(f"{stem}.{kind}" for kind in HostFiles._fields))
    texts = [
        "".join(f"{part.host}\n" * part.ranks for part in parts),
        "".join(f"{part.host}\n" for part in parts),
        "".join(f"{part.host} slots={part.ranks}\n" for part in parts),
    ]
    firsts = {part.host: n for n, part in reversed(list(enumerate(parts)))}
    if len(firsts) == len(parts):
        files = files._replace(for_hydra=files.hostfile)
    else:  # so that MPICH asks each of them, through the agent, to start its own ranks
        names = (part.host if firsts[part.host] == n else alias(n) for n, part in enumerate(parts))
        texts.append("".join(f"{name}\n" * p.ranks for name, p in zip(names, parts, strict=True)))
    # A /tmp cleaner may have removed the folder while the worker was idle.
    os.makedirs(os.path.dirname(stem), 0o700, exist_ok=True)
    for path, text in zip(files, texts, strict=False):
        with open(path, "w") as file:
            file.write(text)
    return files
