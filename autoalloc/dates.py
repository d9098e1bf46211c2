"""Puts an allocation's start and end on the server's clock.

A listing's dates come from another clock, which may be off or may have jumped. So they only pick a
moment within the span that the server has seen for itself.
"""

from autoalloc.allocation import Allocation
from autoalloc.backends.base import Listed

_LONGEST_EPILOG = 120.0  # for so long, an allocation that has ended may still be listed as running


def note_start(allocation: Allocation, entry: Listed, now: float) -> None:
    """The first listing to name a start settles it. Until then, a worker's arrival stands in."""
    if entry.started is None or allocation.is_start_settled:
        return
    latest = min(allocation.started or now, now - (_duration(entry) or 0.0))
    earliest = min(allocation.last_pending or allocation.submitted, allocation.started or now)
    allocation.started = max(min(entry.started, latest), earliest)
    allocation.is_start_settled = True


def end_of(allocation: Allocation, entry: Listed, now: float) -> float:
    duration, seen = _duration(entry), allocation.last_seen
    if allocation.started is None or duration is None:
        return now
    ended = min(allocation.started + duration, now)
    # An adopted start is on the earlier server's clock, and so says nothing against `seen`.
    if seen and ended < seen - _LONGEST_EPILOG and not allocation.adopted:
        return seen
    return ended


def pull_back(allocation: Allocation, now: float) -> None:
    """Moves an adopted allocation's times out of the future, as the date may have been set back."""
    names = ("submitted", "started", "released", "suspended_since")
    times = {name: time for name in names if (time := getattr(allocation, name)) is not None}
    samples = allocation.usage.samples
    ahead = max([*times.values(), *(time for time, _ in samples[-1:])]) - now
    if ahead > 0:
        for name, time in times.items():
            setattr(allocation, name, time - ahead)
        samples[:] = [(time - ahead, used) for time, used in samples]


def _duration(entry: Listed) -> float | None:
    if entry.started is None or entry.ended is None or entry.ended < entry.started:
        return None
    return entry.ended - entry.started
