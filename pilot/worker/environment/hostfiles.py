"""A run's ranks on its nodes, and the files that list them."""

import os
from typing import NamedTuple

from pilot.model.job import Template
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


def parts_of(run: Run, template: Template, host: str) -> list[Part]:
    nodes = [(node.host, node.cpus, node.gpus) for node in run.nodes] or [
        (host, run.cpus, run.gpus)
    ]
    return [Part(name, cpus, gpus, _ranks(template, cpus, len(gpus))) for name, cpus, gpus in nodes]


def _ranks(template: Template, cpus: int, gpus: int) -> int:
    if template.ranks_per_node:
        return template.ranks_per_node
    if gpus:
        return 1 if 0 < template.request.gpus < PARTS else gpus
    return max(cpus, 1) if template.nodes_given else 1


def write_host_files(stem: str, parts: list[Part]) -> HostFiles:
    files = HostFiles(*(f"{stem}.{kind}" for kind in HostFiles._fields))
    texts = (
        "".join(f"{part.host}\n" * part.ranks for part in parts),
        "".join(f"{part.host}\n" for part in parts),
        "".join(f"{part.host} slots={part.ranks}\n" for part in parts),
    )
    # A /tmp cleaner may have removed the folder while the worker was idle.
    os.makedirs(os.path.dirname(stem), 0o700, exist_ok=True)
    for path, text in zip(files, texts, strict=True):
        with open(path, "w") as file:
            file.write(text)
    return files
