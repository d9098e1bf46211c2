"""What a batch script asks for, whichever system it was written for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pilot.model.errors import Refused

UNSUPPORTED = "pq has no such option"
SET_BY_QUEUE = "the queue file decides that"

_MOST_NODES = 10_000  # the largest node count that is tried


class Wish(NamedTuple):
    """A partition, a feature or a type of GPU, with the alternatives that will do as well."""

    line: int
    typed: str
    any_of: tuple[str, ...]


@dataclass
class Needs:
    """A batch script's request. Each layout is one way to spread it over nodes, as options."""

    submit_folder: str  # the variable in which the script expects the submitter's folder
    options: dict[str, Any] = field(default_factory=dict)  # as for `submit`
    layouts: list[dict[str, Any]] = field(default_factory=list)  # alternatives, the best first
    partition: Wish | None = None
    features: list[Wish] = field(default_factory=list)
    gpu_type: Wish | None = None


def divisors(number: int) -> list[int]:
    return [count for count in range(1, min(number, _MOST_NODES) + 1) if number % count == 0]


def array_options(text: str) -> dict[str, Any]:
    """pq's options for an array's ranges, which may end in a limit, as in `1-100%4`."""
    ranges, limited, limit = text.partition("%")
    if limited and not limit:
        raise Refused(f"'{text}' has no limit after its %. Give one, as in 1-100%4.")
    return {"array": ranges, "max_parallel": limit if limit.strip("0") else None}
