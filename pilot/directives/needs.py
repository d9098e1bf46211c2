"""What a batch script asks for, whichever system it was written for."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pilot.model.errors import Refused
from pilot.model.job import Template
from pilot.model.matching import Request
from pilot.model.script import TO_GROUP, Spread
from pilot.model.units import parse_size

NO_EFFECT = "it changes no result"
SET_BY_QUEUE = "the queue file decides that"
OWN_PARENTS = "pq's own --after, --after-any or --after-each counts instead"
NO_MAIL = "pq sends no mail"

# An amount, which any larger one serves too, or words that must all be there.
Wanted = int | frozenset[str]

_KINDS_OF_PARENT = {"afterok": "after", "afterany": "after_any", "aftercorr": "after_each"}
# A whole job or array, or one task: Slurm writes 12_* and 12_3, and PBS 12[] and 12[3].
_PARENT = re.compile(r"(\d+)(?:_\*|_(\d+)|\[(\d*)\])?", re.ASCII)
_WORD_BYTES = 8
_MOST_NODES = 10_000  # the largest node count that is tried


class Wish(NamedTuple):
    """A partition, a feature or a type of GPU, with the alternatives that will do as well."""

    line: int
    typed: str
    any_of: tuple[str, ...]


class Licence(NamedTuple):
    names: tuple[str, ...]  # under which the server may count it, the most exact first
    number: str
    typed: str


class Extra(NamedTuple):
    """Something that only an allocation can ask for, so a queue must ask for it."""

    line: int
    typed: str
    name: str
    wanted: Wanted
    licences: tuple[Licence, ...] = ()  # what it consists of, if the server could count it

    def is_met_by(self, offered: Mapping[str, Wanted]) -> bool:
        found = offered.get(self.name)
        if isinstance(self.wanted, int):
            return isinstance(found, int) and found >= self.wanted
        return isinstance(found, frozenset) and found >= self.wanted


class Mail(NamedTuple):
    """A wish for mail, which the server's `notify` line stands in for."""

    line: int
    typed: str
    at_the_end: bool
    others: tuple[str, ...]  # the events that pq does not tell of


class Layout(NamedTuple):
    """One way to spread a job over nodes."""

    options: dict[str, Any]  # as for `submit`
    spread: Spread = Spread()
    least_cpus: int = 0  # of a whole node
    all_gpus: bool = False

    def applied_to(self, template: Template) -> Template:
        """`template`, with what its options could not say about whole nodes."""
        first, *others = map(self._completed, template.requests)
        return template._replace(request=first, alternatives=tuple(others))

    def _completed(self, request: Request) -> Request:
        if not request.all_cpus:
            return request
        cpus, all_gpus = max(request.cpus, self.least_cpus), request.all_gpus or self.all_gpus
        return request._replace(cpus=cpus, all_gpus=all_gpus)


class Exports(NamedTuple):
    """Which of the submitter's variables a job gets."""

    names: tuple[str, ...] | None = None  # None for all
    login: bool = False  # on top of those of a fresh login


class Needs:
    """A batch script's request."""

    def __init__(
        self,
        submit_folder: str,
        extras_of_queue: Callable[[Sequence[str], str | None], Mapping[str, Wanted]],
    ) -> None:
        self.submit_folder = submit_folder  # the variable in which the script expects that folder
        # What a queue's `extra_args` and `constraint` ask for, by the names that `extras` have.
        self.extras_of_queue = extras_of_queue
        self.options: dict[str, Any] = {}  # as for `submit`
        # The alternatives, best first, given whether nodes are whole and each core's threads.
        self.layouts: Callable[[bool, int], list[Layout]] = lambda _whole, _threads: []
        # Whether it means whole nodes where its queues buy those, and where its partition has them.
        self.whole_by_queue: bool = False
        self.whole_by_partition: bool = False
        self.counts_threads: bool = False  # its CPUs may be hardware threads
        self.partition: Wish | None = None
        self.features: list[Wish] = []
        self.gpu_type: Wish | None = None
        self.extras: list[Extra] = []
        self.variables: dict[str, str | None] = {}  # None unsets
        self.exports: Exports = Exports()
        self.limits: tuple[str, ...] | None = None  # which of the submitter's apply; None for all
        self.umask: int | None = None
        self.shell: str | None = None
        self.signal_to: str = TO_GROUP
        self.open_mode: str | None = None
        self.singleton: bool = False
        self.parents: Wish | None = None  # the line that its `PARENT_OPTIONS` come from
        self.mail: Mail | None = None

    def add_env(self, *pairs: str) -> None:
        self.options["env"] = (*self.options.get("env", ()), *pairs)


def divisors(number: int) -> list[int]:
    return [count for count in range(1, min(number, _MOST_NODES) + 1) if number % count == 0]


def node_counts(items: int, most: int) -> list[int]:
    """Ascending numbers of nodes, each of which leaves the fullest node with fewer `items`."""
    counts = range(1, min(most, _MOST_NODES) + 1)
    return sorted({math.ceil(items / count): count for count in reversed(counts)}.values())


def array_options(text: str) -> dict[str, Any]:
    """pq's options for an array's ranges, which may end in a limit, as in `1-100%4`."""
    ranges, limited, limit = text.partition("%")
    if limited and not limit:
        raise Refused(f"'{text}' has no limit after its %. Give one, as in 1-100%4.")
    return {"array": ranges, "max_parallel": limit if limit.strip("0") else None}


def read_dependencies(needs: Needs, line: int, typed: str, text: str) -> None:
    """Reads a list such as `afterok:3:4,afterany:5`, which both Slurm and PBS write so."""
    if "?" in text:
        raise Refused("pq cannot wait for just one of several jobs. Use --after or --after-any.")
    for item in text.split(","):
        kind, *ids = item.split(":")
        kind, ids = ("afterany", [kind]) if _PARENT.fullmatch(kind) else (kind.lower(), ids)
        keyword = _KINDS_OF_PARENT.get(kind)
        parents = [found for found in map(_PARENT.fullmatch, ids) if found]
        if kind == "singleton":
            needs.singleton = True
        elif keyword is None:
            raise Refused(
                f"pq has no dependency like {kind}. It has {', '.join(_KINDS_OF_PARENT)} "
                "and singleton."
            )
        elif not ids or len(parents) < len(ids):
            raise Refused(f"'{item}' names no job of pq's. Use --after or --after-any.")
        else:
            named = (".".join(filter(None, found.groups())) for found in parents)
            needs.options[keyword] = (*needs.options.get(keyword, ()), *named)
            needs.parents = Wish(line, typed, ())


def pbs_bytes(text: str) -> int:
    """A size in bytes. To PBS a bare number is bytes, and `w` stands for words."""
    if text[-1:] in ("w", "W"):
        return parse_size(f"{text[:-1]}b") * _WORD_BYTES
    return parse_size(f"{text}b" if text[-1:].isdigit() else text)
