"""Intel's GPUs, as Level Zero numbers them.

A card has one tile or several. Under the COMPOSITE hierarchy 1 is a card, and 1.0 is its first
tile. Under FLAT and COMBINED the numbers run through the tiles of all cards.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pilot.hardware.files import entries, in_order, may_use

MASK = "ZE_AFFINITY_MASK"
NO_DEVICE = "9999"  # an empty mask shows every device, but a number that none has is skipped
_HIERARCHY, _BUS_ORDER = "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
_INTEGRATED = "0000:00:02."  # where Intel's processors have their graphics


class Card(NamedTuple):
    address: str
    tiles: int
    discrete: bool
    usable: bool


def cards(root: str) -> list[Card]:
    """The cards of both drivers, in the order of the bus."""
    drivers = (f"{root}/sys/bus/pci/drivers/{name}" for name in ("i915", "xe"))
    bound = [name for driver in drivers for name in entries(driver) if ":" in name]
    return [_card(address, root) for address in in_order(bound)]


def has_mask(environment: Mapping[str, str]) -> bool:
    return environment.get(MASK, "") not in ("", "default")


def numbering(environment: Mapping[str, str], present: Sequence[Card]) -> dict[str, str]:
    """The variables that decide which device an id stands for."""
    hierarchy = environment.get(_HIERARCHY, "")
    if hierarchy not in ("FLAT", "COMBINED", "COMPOSITE"):
        # Cards with several tiles default to FLAT, and for the rest it makes no difference.
        hierarchy = "COMPOSITE" if "." in environment.get(MASK, "") else "FLAT"
    variables = {_HIERARCHY: hierarchy}
    if any(card.usable and not card.discrete for card in present):
        variables[_BUS_ORDER] = "1" if environment.get(_BUS_ORDER) == "1" else "0"
    return variables


def numbering_for(ids: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Only COMPOSITE knows ids such as 0.1."""
    if any("." in gpu for gpu in ids):
        return {**variables, _HIERARCHY: "COMPOSITE"}
    return dict(variables)


def offered(
    environment: Mapping[str, str], variables: Mapping[str, str], present: Sequence[Card]
) -> tuple[str, ...]:
    """The ids in the mask, or else those of the discrete GPUs."""
    known = _devices(variables, present)
    if not has_mask(environment):
        return tuple(gpu for gpu, card in known.items() if card.discrete and "." not in gpu)
    pattern = r"\d{1,9}(\.\d{1,9})?" if variables[_HIERARCHY] == "COMPOSITE" else r"\d{1,9}"
    words = map(str.strip, environment[MASK].split(","))
    ids = {".".join(map(str, _place(w))) for w in words if re.fullmatch(pattern, w, re.ASCII)}
    ids -= {gpu for gpu in ids if "." in gpu and gpu.partition(".")[0] in ids} | {NO_DEVICE}
    return ordered(ids & known.keys() if any(card.discrete for card in present) else ids)


def ordered(ids: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(ids, key=_place))


def addresses(ids: Sequence[str], variables: Mapping[str, str], root: str) -> dict[str, list[str]]:
    """For each id that a GPU has, that GPU's PCI address."""
    known = _devices(variables, cards(root))
    return {gpu: [known[gpu].address] for gpu in ids if gpu in known}


def _card(address: str, root: str) -> Card:
    device = f"{root}/sys/bus/pci/devices/{address}"
    nodes = entries(f"{device}/drm")
    # xe has a folder per tile. i915 has one per GT, which is a tile only on a discrete card.
    parts = entries(device) + [gt for node in nodes for gt in entries(f"{device}/drm/{node}/gt")]
    tiles = sum(bool(re.fullmatch(r"(tile|gt)\d+", part)) for part in parts)
    discrete = not address.startswith(_INTEGRATED)
    usable = any(may_use(f"{root}/dev/dri/{node}") for node in nodes if node.startswith("renderD"))
    return Card(address, max(tiles, 1) if discrete else 1, discrete, usable)


def _devices(variables: Mapping[str, str], present: Sequence[Card]) -> dict[str, Card]:
    """Every id that a mask may hold, with its card."""
    usable = [card for card in present if card.usable]
    if variables.get(_BUS_ORDER) != "1":
        usable.sort(key=lambda card: not card.discrete)
    if variables.get(_HIERARCHY) != "COMPOSITE":
        tiles = [card for card in usable for _ in range(card.tiles)]
        return {str(number): card for number, card in enumerate(tiles)}
    return {
        gpu: card
        for number, card in enumerate(usable)
        for gpu in (str(number), *(f"{number}.{tile}" for tile in range(card.tiles)))
    }


def _place(gpu: str) -> list[int]:
    return [int(part) for part in gpu.split(".") if part.isdecimal()]
