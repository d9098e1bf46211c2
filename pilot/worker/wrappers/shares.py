"""What a task has on each of its nodes, as the worker tells it to the wrappers."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Slurm passes a variable on under --export=NONE only if its name starts with SLURM_.
UNDER_SLURM, ELSEWHERE = "SLURM_PQ_SHARES", "PQ_SHARES"


class Share(NamedTuple):
    """Release 0.1.0 gives the first six fields, or fewer. New ones go last."""

    node: str  # its name in Slurm
    gpu_variable: str
    gpus: tuple[str, ...]
    cpus: tuple[int, ...] = ()  # the kernel's ids of all that the task may run on
    mark_file: str = ""  # empty if the node's worker could not be reached
    tmpdir: str = ""
    host: str = ""
    ranks: int = 0
    size: int = 0  # its CPUs, as the task counts them
    cores: tuple[int, ...] = ()  # an id for each of those, in ranks' order; empty unless pinned
    threads: int = 1  # of those CPUs on each core
    is_near: bool = False  # `cores` has an even part near each GPU in turn
    moves: bool = False  # a warm process, whose CPUs are whichever it has now
    no_gpus: str = ""  # the value of `gpu_variable` that shows none

    def line(self) -> str:
        fields = (
            *(self.node, f"{self.gpu_variable}={','.join(self.gpus)}", _spans(self.cpus)),
            *(self.mark_file, self.tmpdir, self.host, self.ranks, self.size, _spans(self.cores)),
            *(self.threads, int(self.is_near), int(self.moves), self.no_gpus),
        )
        return "|".join(map(str, fields))

    @classmethod
    def read(cls, line: str) -> "Share":
        fields = [*line.split("|"), *[""] * 13]
        variable, _, gpus = fields[1].partition("=")
        return cls(
            node=fields[0],
            gpu_variable=variable,
            gpus=tuple(filter(None, gpus.split(","))),
            cpus=read_ids(fields[2]),
            mark_file=fields[3],
            tmpdir=fields[4],
            host=fields[5] or fields[0],
            ranks=int(fields[6] or 0),
            size=int(fields[7] or 0),
            cores=read_ids(fields[8]),
            threads=int(fields[9] or 1),
            is_near=fields[10] == "1",
            moves=fields[11] == "1",
            no_gpus=fields[12],
        )


def read_shares(environment: Mapping[str, str]) -> list[Share]:
    text = environment.get(UNDER_SLURM) or environment.get(ELSEWHERE, "")
    return [Share.read(line) for line in text.split(";") if line]


def read_ids(text: str) -> tuple[int, ...]:
    """The numbers in `4-7,0`, in that order."""
    spans = (part.partition("-") for part in text.strip().split(",") if part)
    return tuple(n for first, _, last in spans for n in range(int(first), int(last or first) + 1))


@functools.lru_cache(1024)
def _spans(ids: Sequence[int]) -> str:
    """Ids in their order as ranges, such as `64-127,0-63`, since all nodes' share one variable."""
    spans: list[list[int]] = []
    for number in ids:
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(f"{first}-{last}" for first, last in spans)
