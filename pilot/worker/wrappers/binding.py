"""Which of a task's CPUs and GPUs on a node each rank gets.

A *place* is an index into a `Share`'s `cores` or `gpus`.
"""

import glob
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from pilot.worker.wrappers.calling import Failure
from pilot.worker.wrappers.shares import Share, read_ids

T = TypeVar("T")

SYSTEM = "/sys/devices/system"
_DEFAULT = ("", "cores", "core", "threads", "thread", "rank")
_AROUND = {
    "sockets": "socket",
    "socket": "socket",
    "ldoms": "ldom",
    "ldom": "ldom",
    "rank_ldom": "ldom",
}


class Rank(NamedTuple):
    local: int  # its number on its node
    of: int  # how many ranks that node has


def part(items: Sequence[T], rank: Rank) -> Sequence[T]:
    """A rank's even part, where the first ranks get any remainder. Too many ranks share items."""
    if rank.of > len(items):
        return items[rank.local * len(items) // rank.of :][:1]
    size, extra = divmod(len(items), rank.of)
    return items[rank.local * size + min(rank.local, extra) :][: size + (rank.local < extra)]


def cpus_of(
    share: Share, places: Sequence[int], rank: Rank, bind: str = "", one_thread: bool = False
) -> set[int]:
    """The CPU ids of a rank whose step has `places`. `bind` is a type of srun's --cpu-bind."""
    kind, _, listed = bind.partition(":")
    if kind in ("map_cpu", "mask_cpu", "map_ldom", "mask_ldom"):
        return _as_listed(share, kind, _entries(kind, listed), rank.local)
    if kind not in (*_DEFAULT, *_AROUND, "none", "no"):
        raise Failure(f"--cpu-bind={bind} is not a binding that pq knows.")
    whole = _with_siblings(share, [share.cores[place] for place in places], one_thread)
    if kind in ("none", "no"):
        return whole
    own = _with_siblings(share, [share.cores[place] for place in part(places, rank)], one_thread)
    if kind in _DEFAULT:
        return own
    return {cpu for group in _groups(_AROUND[kind], own) for cpu in group} & whole or own


def gpus_of(
    share: Share, places: Sequence[int], cores: Sequence[int], rank: Rank, bind: str
) -> list[str]:
    """The GPU ids of a rank whose step has the GPUs at `places`, and the cores at `cores`."""
    kind, _, listed = bind.partition(":")
    if not places or kind in ("", "none"):
        chosen = places
    elif kind in ("per_task", "single"):
        count = _entries("map", listed or "1")[0][0] or 1
        first, size = (
            (rank.local * count, count) if kind == "per_task" else (rank.local // count, 1)
        )
        chosen = [places[(first + n) % len(places)] for n in range(min(size, len(places)))]
    elif kind in ("map_gpu", "mask_gpu"):
        entries = _entries(kind, listed)
        wanted = entries[rank.local % len(entries)]
        if max(wanted, default=0) >= len(places):
            raise Failure(f"--gpu-bind={bind} names a GPU beyond the step's {len(places)}.")
        chosen = [places[n] for n in wanted]
    elif kind == "closest":
        own = set(part(cores, rank)) if share.is_near else set()
        chosen = [place for place in places if own & set(near_gpu(share, place))] or places
    else:
        raise Failure(f"--gpu-bind={bind} is not a binding that pq knows.")
    return [share.gpus[place] for place in chosen]


def near_gpu(share: Share, place: int) -> Sequence[int]:
    """The places of the cores that were taken for a GPU."""
    return part(range(share.size), Rank(place, len(share.gpus)))


def _entries(kind: str, listed: str) -> list[Sequence[int]]:
    """The numbers for each rank in a list such as `1,0*2`, or in one of masks, such as `0xc,3`."""
    entries: list[Sequence[int]] = []
    for word in listed.split(","):
        text, _, times = word.partition("*")
        try:
            number = int(text, 16 if kind.startswith("mask") or text[:2] in ("0x", "0X") else 10)
            repeats = int(times or 1)
        except ValueError:
            raise Failure(f"'{listed}' is not a list of numbers for a binding.") from None
        bits = [bit for bit in range(number.bit_length()) if number >> bit & 1]
        entries += [bits if kind.startswith("mask") else [number]] * max(repeats, 1)
    return entries


def _as_listed(share: Share, kind: str, entries: list[Sequence[int]], local: int) -> set[int]:
    """Ids that the task has mean themselves. Otherwise all count from the task's first CPU."""
    wanted, cpus = entries[local % len(entries)], sorted(share.cpus)
    named = {number for entry in entries for number in entry}
    if kind.endswith("ldom"):
        found = {cpu for n in wanted for cpu in _listed(f"node/node{n}/cpulist")} & set(cpus)
    elif named <= set(cpus):
        found = set(wanted)
    else:
        found = {cpus[number] for number in wanted} if max(named) < len(cpus) else set()
    if not found:
        raise Failure(
            f"--cpu-bind={kind} names CPUs outside the task's {len(cpus)} on {share.node}."
        )
    return found


def _with_siblings(share: Share, cores: Sequence[int], one_thread: bool) -> set[int]:
    spare = set() if one_thread else set(share.cpus) - set(share.cores)
    if not spare:
        return set(cores)
    siblings = {
        t for core in cores for t in _listed(f"cpu/cpu{core}/topology/thread_siblings_list")
    }
    return set(cores) | (siblings & spare)


def _groups(kind: str, cpus: set[int]) -> list[Sequence[int]]:
    """The CPUs of each socket or NUMA node that holds any of `cpus`."""
    if kind == "socket":
        return [_listed(f"cpu/cpu{cpu}/topology/core_siblings_list") for cpu in cpus]
    paths = glob.glob("node/node*/cpulist", root_dir=SYSTEM)
    return [group for group in map(_listed, paths) if cpus.intersection(group)]


def _listed(path: str) -> Sequence[int]:
    try:
        with open(f"{SYSTEM}/{path}") as file:
            return read_ids(file.read())
    except OSError:
        return ()
