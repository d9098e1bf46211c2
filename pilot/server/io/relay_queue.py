"""Which relayed output may be written now: side by side, but in order for each file."""

import os
from collections import Counter
from typing import NamedTuple

from pilot.output import relay
from pilot.server.api.handlers import Relay

_MOST_PER_FOLDER = 4  # so that a folder that hangs takes few threads


class _Entry(NamedTuple):
    effect: Relay
    paths: frozenset[str]
    folders: frozenset[str]
    since: float


class RelayQueue:
    def __init__(self) -> None:
        self._waiting: list[_Entry] = []
        self._writing: dict[int, _Entry] = {}  # by the effect's identity, oldest first
        self._taken: set[str] = set()
        self._awaited: set[str] = set()
        self._writers: Counter[str] = Counter()

    def add(self, effect: Relay, now: float) -> bool:
        """Whether it may start at once. If not, `finish` returns it later."""
        paths = relay.paths(effect.operations)
        return self._admit(_Entry(effect, paths, frozenset(map(os.path.dirname, paths)), now))

    def finish(self, effect: Relay) -> list[Relay]:
        """Those that may start now."""
        done = self._writing.pop(id(effect))
        self._taken -= done.paths
        self._writers -= Counter(done.folders)
        waiting, self._waiting, self._awaited = self._waiting, [], set()
        return [entry.effect for entry in waiting if self._admit(entry)]

    def overdue(self, before: float) -> str | None:
        """A path of the oldest write, if that arrived before this time."""
        oldest = next(iter(self._writing.values()), None)
        return min(oldest.paths, default=None) if oldest and oldest.since < before else None

    def _admit(self, entry: _Entry) -> bool:
        is_free = entry.paths.isdisjoint(self._taken) and entry.paths.isdisjoint(self._awaited)
        if is_free and all(self._writers[each] < _MOST_PER_FOLDER for each in entry.folders):
            self._writing[id(entry.effect)] = entry
            self._taken |= entry.paths
            self._writers.update(entry.folders)
            return True
        self._waiting.append(entry)
        self._awaited |= entry.paths
        return False
