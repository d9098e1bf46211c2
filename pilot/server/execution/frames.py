"""Checks the frames that workers send, and encodes those that they are sent."""

from collections.abc import Iterator

from pilot.model import limits
from pilot.protocol import legacy, wire
from pilot.protocol import messages as m
from pilot.protocol.schema import Malformed
from pilot.server.entities.worker import Worker

_MOST_GPUS = 4096
_FRAME_BYTES = 32 * limits.MIB  # beyond this, what is left goes in the next frame
_RUN_BYTES = 256  # apart from its command and entry


def check_frame(frame: m.Frame) -> None:
    """Raises `Malformed` for what no worker would send."""
    for index, message in enumerate(frame.messages):
        _check(message, is_first=index == 0 and frame.number == 0)


def check_farewell(farewell: m.Farewell) -> None:
    for ended in farewell.ended:
        _check(ended, is_first=False)


def _check(message: object, is_first: bool) -> None:
    if type(message) is m.Ended:
        longest = limits.DURATION_SECONDS
        if not (0 <= message.duration <= longest and 0 <= message.age <= longest):
            raise Malformed("a time is out of range")
    elif type(message) is m.Hello and is_first:
        profile = message.profile
        amounts = (profile.cpus - 1, profile.mem, *(amount for _, amount in profile.resources))
        if min(amounts) < 0 or len(profile.gpus) > _MOST_GPUS:
            raise Malformed("an amount is out of range")
        if (profile.pools or profile.zones) and not _has_sound_pools(profile):
            raise Malformed("its pools are not parts of what it offers")
        for ended in message.ended:
            _check(ended, is_first=False)
    elif type(message) not in (m.Stalled, m.Use, m.Leaving, m.Goodbye):
        raise Malformed(f"an unexpected {type(message).__name__}")


def _has_sound_pools(profile: m.Profile) -> bool:
    def are_places(places: tuple[int, ...], count: int) -> bool:
        return len(set(places).intersection(range(count))) == len(places)

    return (
        sorted(pool.name for pool in profile.pools) == sorted(set(profile.allocs))
        and bool(profile.pools)
        and sum(profile.zones) == profile.cpus
        and min(profile.zones) > 0
        and all(
            pool.zones
            and are_places(pool.zones, len(profile.zones))
            and are_places(pool.gpus, len(profile.gpus))
            for pool in profile.pools
        )
    )


def encoded(frame: m.Frame, is_legacy: bool) -> bytes:
    return wire.encode(
        wire.LINK, *(legacy.narrowed(frame.fields()) if is_legacy else frame.fields())
    )


def encode_run_by_run(worker: Worker, messages: list[m.ToWorker], is_legacy: bool) -> None:
    """Repeats a failure to encode with the `run` at hand, so that its job gets the blame."""
    start = 0
    for end, message in enumerate(messages, 1):
        if type(message) is m.Run and (run := worker.runs.get(message.id)):
            encoded(m.Frame(worker.session, run.id, messages[start:end]), is_legacy)
            start = end


def bounded(messages: list[m.ToWorker]) -> Iterator[list[m.ToWorker]]:
    start = size = 0
    for index, message in enumerate(messages):
        if size > _FRAME_BYTES:
            yield messages[start:index]
            start, size = index, 0
        if type(message) is m.Run:
            size += _RUN_BYTES + len(message.entry or "") + sum(map(len, message.command))
        elif type(message) is m.Define:
            size += len(message.template.environment)
    yield messages[start:] if start else messages
