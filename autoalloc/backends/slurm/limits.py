"""The limits of QOSs and associations, and whether one job alone is over them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.partition import clock_seconds

# By sacctmgr's heading, and then by that of `scontrol show assoc_mgr` where it differs.
_NAMES = {
    **{name: name for name in ("MaxWall", "MaxTRESPerNode", "MaxJobs", "GrpJobs", "MinTRES")},
    **{name: name for name in ("GrpTRES", "GrpTRESMins", "GrpTRESRunMins", "GrpWall")},
    **{"MaxTRES": "MaxTRESPerJob", "MaxTRESMins": "MaxTRESMinsPerJob"},
    **{"MaxSubmit": "MaxSubmitJobs", "GrpSubmit": "GrpSubmitJobs"},
    **{
        f"{short}P{per[0]}": f"{name}Per{per}"
        for short, name in (
            *(("MaxTRES", "MaxTRES"), ("MaxTRESRunMins", "MaxTRESRunMins")),
            *(("MaxJobs", "MaxJobs"), ("MaxSubmit", "MaxSubmitJobs")),
        )
        for per in ("User", "Account")
    },
    **{"MaxWallPJ": "MaxWall", "MaxTRESPJ": "MaxTRESPerJob", "MaxTRESPN": "MaxTRESPerNode"},
    **{"MaxTRESMinsPJ": "MaxTRESMinsPerJob", "MinTRESPJ": "MinTRES"},
    **{"MaxSubmitJobs": "MaxSubmitJobs", "GrpSubmitJobs": "GrpSubmitJobs"},
}
# A QOS's limit takes the place of the association's that has the second name.
_REPLACES = {"MaxJobsPerUser": "MaxJobs", "MaxSubmitJobsPerUser": "MaxSubmitJobs"}
_UNITS = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}  # in megabytes

# What a job has on each node, by the name of the TRES. Memory is in megabytes.
Amounts = Mapping[str, float]


class Limit(NamedTuple):
    name: str
    tres: str  # empty for a limit on time or on the number of jobs
    value: float  # times are in minutes
    text: str
    owner: str  # "QOS" or "account"
    owner_name: str

    def __str__(self) -> str:
        return f"{self.name} {self.text} of the {self.owner} {self.owner_name}"


def read_limits(record: Mapping[str, str], owner: str, name: str) -> list[Limit]:
    found = []
    for heading, text in record.items():
        for item in re.sub(r"\([^)]*\)", "", text).split(",") if heading in _NAMES else ():
            tres, _, amount = item.rpartition("=")
            if (seconds := clock_seconds(amount)) is not None:
                value = seconds / 60
            elif size := re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", amount):
                value = (
                    float(size[1])
                    * _UNITS[size[2]]
                    * (1 if tres == "mem" or not size[2] else 2**20)
                )
            else:
                continue
            found.append(Limit(_NAMES[heading], tres, value, item, owner, name))
    return found


def in_force(tiers: Iterable[Sequence[Limit]]) -> list[Limit]:
    """Of two limits of one kind, that of the earlier tier counts, even if it is the looser one.

    The exception is a group's limit, which holds at each level of the accounts.
    """
    found: list[Limit] = []
    taken: set[tuple[str, str]] = set()
    for limit in (limit for tier in tiers for limit in tier):
        kind = (_REPLACES.get(limit.name, limit.name), limit.tres)
        if kind not in taken:
            found.append(limit)
            if limit.owner == "QOS" or not limit.name.startswith("Grp"):
                taken.add(kind)
    return found


def time_limits(limits: Iterable[Limit], nodes: int, each: Amounts) -> Iterator[tuple[int, Limit]]:
    """The most minutes that each limit on time allows a job of this size."""
    for limit in limits:
        if limit.name == "MaxWall":
            yield int(limit.value), limit
        elif "Mins" in limit.name and (amount := each.get(limit.tres)):
            yield int(limit.value // (amount * nodes)), limit


def most_per_node(limits: Iterable[Limit], nodes: int, tres: str) -> Iterator[tuple[float, Limit]]:
    for limit in limits:
        if limit.tres == tres and not re.search("Min", limit.name):
            yield limit.value / (1 if limit.name == "MaxTRESPerNode" else nodes), limit


def size_fault(limits: Sequence[Limit], nodes: int, each: Amounts) -> str | None:
    """Why such a job could not start even if no other ran. `each` lacks what is not known."""
    for limit in limits:
        if not limit.value and ("Jobs" in limit.name or "Wall" in limit.name):
            return f"{limit} allows no job"
    for tres, amount in each.items():
        asked = f"{tres}={amount * nodes:.0f}{'M' * (tres == 'mem')}"
        for most, limit in most_per_node(limits, nodes, tres):
            if amount > most:
                return f"a job with {asked} is over {limit}"
        for limit in limits:
            if (limit.name, limit.tres) == ("MinTRES", tres) and amount * nodes < limit.value:
                return f"a job with {asked} is under {limit}"
    return None
