"""A script that is stored with its job, and the ids that its tasks see."""

import re
from typing import NamedTuple

# Whom `--signal` reaches.
TO_GROUP, TO_SHELL, TO_STEPS, TO_ALL = "group", "shell", "steps", "all"

# Slurm's own ids lie below 2**26. A federation puts a cluster's number in the bits above.
SERIAL_BITS = 26
SERIALS = 1 << SERIAL_BITS


class Spread(NamedTuple):
    """How a script's ranks lie on its nodes, where equal amounts per node do not say it all."""

    ranks: int = 0  # over all nodes; the first nodes get any remainder
    fills: bool = False  # the script counts no ranks, so a node has as many as its CPUs allow
    cpus_per_rank: int = 0  # if given
    trims_cpus: bool = False  # a node with fewer ranks has fewer CPUs
    gpus: int = 0  # over all nodes, if the script counts them so
    gpus_per_rank: int = 0
    threads: int = 1  # how many of the script's CPUs each of pq's stands for


class Script(NamedTuple):
    """A script as it was when it was submitted. New fields go last, with defaults."""

    path: str  # as its `$0`; empty if it came from standard input
    body: bytes
    words: int  # how many of the command's words start the script; the rest are its arguments
    shell: str = "/bin/sh"  # runs it unless its first line names an interpreter
    spread: Spread = Spread()
    variables: tuple[tuple[str, str | None], ...] = ()  # of its batch system; None unsets
    signal_to: str = TO_GROUP
    open_mode: str | None = None  # "append" or "truncate", for every attempt's output


def export_items(text: str) -> list[str]:
    """Those of an --export list, where a comma in quotes separates nothing."""
    return re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", text)
