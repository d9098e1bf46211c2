"""NVIDIA, AMD and Intel GPUs, by the ids that their runtimes take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.hardware import amd, intel, nvidia
from pilot.hardware.files import local_cpus
from pilot.hardware.nvidia import parse_smi as parse_smi

NVIDIA, AMD, INTEL = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", intel.MASK
_HIP = "HIP_VISIBLE_DEVICES"


class Gpus(NamedTuple):
    variable: str  # the one that confines a process to some of them
    ids: tuple[str, ...]
    restricted: bool  # a variable listed the ids, so no other GPU may be used
    numbered_by: tuple[tuple[str, str], ...] = ()  # variables and values; see `numbering`
    mig_parents: tuple[tuple[str, str], ...] = ()  # MIG ids, and the UUIDs of their GPUs


def detect(environment: Mapping[str, str], root: str = "") -> Gpus:
    """The GPUs that this process may use. `root` is where /proc, /sys and /dev are."""
    cards = intel.cards(root)
    counts = {
        NVIDIA: nvidia.count(root),
        AMD: amd.count(root),
        INTEL: sum(card.discrete for card in cards),
    }
    listed = {
        NVIDIA: NVIDIA in environment,
        AMD: AMD in environment or _HIP in environment,
        INTEL: intel.has_mask(environment),
    }
    # Slurm sets every vendor's variable, so the drivers decide the vendor wherever they can.
    possible = [vendor for vendor, count in counts.items() if count] or list(counts)
    vendor = next((vendor for vendor in possible if listed[vendor]), possible[0])
    if vendor == NVIDIA:
        return _nvidia(environment, counts[NVIDIA])
    if vendor == AMD:
        return _amd(environment, counts[AMD])
    variables = intel.numbering(environment, cards)
    ids = intel.offered(environment, variables, cards)
    return Gpus(INTEL, ids, listed[INTEL], tuple(variables.items()))


def visible(variable: str, ids: Sequence[str]) -> str:
    """The value of `variable` that shows exactly these GPUs, even if there are none."""
    return ",".join(ids) or (intel.NO_DEVICE if variable == INTEL else "")


def ordered(variable: str, ids: Sequence[str]) -> tuple[str, ...]:
    """The ids in the order in which a process finds them. Intel ignores that of the mask."""
    return intel.ordered(ids) if variable == INTEL else tuple(ids)


def numbering(found: Gpus, ids: Sequence[str]) -> dict[str, str]:
    """The variables that a task needs for the worker's `ids` to mean the same GPUs to it."""
    variables = dict(found.numbered_by)
    return intel.numbering_for(ids, variables) if found.variable == INTEL else variables


def nearby_cpus(found: Gpus, ids: Sequence[str], root: str = "") -> dict[str, frozenset[int]]:
    """The kernel's ids of the CPUs near each GPU, for those where that is certain."""
    if not ids:
        return {}
    if found.variable == INTEL:
        addresses = intel.addresses(ids, numbering(found, ids), root)
    elif found.variable == AMD:
        addresses = amd.addresses(ids, root)
    else:
        addresses = nvidia.addresses(ids, numbering(found, ids), dict(found.mig_parents), root)
    nearby = {}
    for gpu, candidates in addresses.items():
        # Which GPU an id stands for does not matter if all that it could be have the same CPUs.
        answers = {local_cpus(address, root) for address in candidates}
        if len(answers) == 1 and (cpus := answers.pop()):
            nearby[gpu] = cpus
    return nearby


def _nvidia(environment: Mapping[str, str], count: int) -> Gpus:
    order = ((nvidia.ORDER, environment[nvidia.ORDER]),) if nvidia.ORDER in environment else ()
    if NVIDIA in environment:
        return Gpus(NVIDIA, _listed(environment[NVIDIA]), True, order)
    listing = nvidia.ask_smi(environment)
    ids = parse_smi(listing) or _numbered(count)
    return Gpus(NVIDIA, ids, False, order, nvidia.mig_parents(listing))


def _amd(environment: Mapping[str, str], count: int) -> Gpus:
    if AMD in environment:
        ids = _listed(environment[AMD])
    elif name := next((name for name in (_HIP, NVIDIA) if name in environment), None):
        return Gpus(AMD, _listed(environment[name]), True)
    else:
        return Gpus(AMD, _numbered(count), False)
    # HIP's list picks from ROCR's by position, unless a batch system just set both alike.
    picked = _listed(environment[_HIP]) if _HIP in environment else ids
    if picked != ids:
        ids = tuple(gpu for place, gpu in enumerate(ids) if str(place) in picked)
    return Gpus(AMD, ids, True)


def _listed(text: str) -> tuple[str, ...]:
    """The ids in a variable. As in CUDA, the list ends at the first word that is no id, like -1."""
    ids = []
    for word in map(str.strip, text.split(",")):
        if not (word.isdecimal() or word.startswith(("GPU-", "MIG-"))):
            break
        ids.append(word)
    return tuple(dict.fromkeys(ids))


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
