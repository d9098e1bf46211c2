"""Divides what the driver says of a GPU among the runs that have it."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from pilot.hardware.nvml import Card
from pilot.model.units import total

Owner = TypeVar("Owner")

DRIVER_RESERVE = 3 << 29  # the most bytes of an empty GPU; it keeps some 600 MiB of an H200


class Part(NamedTuple):
    """One run's use of one GPU. None is unknown."""

    busy: float | None = None
    mem: int | None = None


def divide(
    card: Card, owners: Collection[Owner], owner_of: Callable[[int], Owner | None]
) -> dict[Owner, Part]:
    """`owner_of` takes a process id."""
    if card.computing is None:
        return dict.fromkeys(owners, Part(0.0 if card.busy == 0 else None))
    sizes = (card.drawing or {}) | card.computing
    whose = {pid: owner_of(pid) for pid in sizes}
    # A run may be behind a process that is not known as its own: one in another pid namespace,
    # under MPS, or started by a container's daemon. Some drivers list no such process at all.
    has_strangers = any(whose[pid] is None for pid in card.computing)
    if not sizes:
        has_strangers = bool(card.busy) or (card.used or 0) > DRIVER_RESERVE
    activity = card.activity or {}
    all_activity = sum(activity.values())

    def part(owner: Owner) -> Part:
        pids = [pid for pid in sizes if whose[pid] == owner]
        if not pids:
            return Part(0.0 if card.busy == 0 else None) if has_strangers else Part(0.0, 0)
        busy = card.busy
        # The figures of processes are means over many seconds, so they only divide the GPU's.
        if busy and all_activity:
            busy *= sum(activity.get(pid, 0) for pid in pids) / all_activity
        elif busy and not set(card.computing or ()) <= set(pids):
            busy = None
        return Part(busy, total(sizes[pid] for pid in pids))

    return {owner: part(owner) for owner in owners}
