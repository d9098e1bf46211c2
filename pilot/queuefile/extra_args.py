"""Refuses `extra_args` that would keep pq from planning or finding its allocations."""

import re
from collections.abc import Sequence

from autoalloc.backends.system import BatchSystem, Reserved
from pilot.model.errors import Refused
from pilot.model.values import shown

_REASONS: dict[Reserved, str] = {
    "nodes": "sets the node count. Use the key `nodes`.",
    "walltime": "sets the walltime. Use the key `walltime`.",
    "name": "sets the batch job's name, by which pq finds its allocations. Remove it.",
    "one job": "would not queue one batch job with pq's script and return. Remove it.",
}


def check_extra_args(system: BatchSystem, words: Sequence[str]) -> None:
    for previous, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and not re.fullmatch(r"-\w|--[\w-]+", previous):
            raise Refused(f"{shown(word)} is neither an option nor its value. Quote or remove it.")
        if word in ("-", "--"):
            raise Refused(f"'{word}' {_REASONS['one job']}")
        if reserved := system.reserved_by(word, previous):
            raise Refused(f"{shown(word)} {_REASONS[reserved]}")
