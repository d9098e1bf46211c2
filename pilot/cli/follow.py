"""Keeps the user informed while jobs take their course."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pilot.cli.connection import absence_note
from pilot.cli.render.progress import ProgressBar
from pilot.cli.render.terminal import note
from pilot.model.errors import ServerUnavailable
from pilot.model.job import STATES
from pilot.protocol.views import Progress

if TYPE_CHECKING:
    from pilot.client.channel import Channel


class ProgressDisplay:
    """`begin` or `add` jobs, then `step` while `watch.unended` holds any."""

    def __init__(self, channel: "Channel") -> None:
        from pilot.client.watch import Watch

        self.watch = Watch(channel, self._on_absence)
        self.bar = ProgressBar()
        self.jobs: dict[int, Progress] = {}
        self._tasks = dict.fromkeys(STATES, 0)

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.clear()

    def begin(self, selectors: Iterable[str]) -> None:
        self._take(self.watch.begin(selectors))

    def step(self, timeout: float) -> None:
        self._take(self.watch.step(timeout))

    def draw(self) -> None:
        self.bar.draw(self._tasks, self.watch.unended)

    def _take(self, rows: list[Progress]) -> None:
        newly_stuck = []
        for row in rows:
            before = self.jobs.get(row.job)
            self.jobs[row.job] = row
            for state in STATES:
                self._tasks[state] += getattr(row, state) - getattr(before, state, 0)
            if row.stuck and not (before and before.stuck):
                newly_stuck.append(row)
        if newly_stuck:
            first, others = newly_stuck[0], len(newly_stuck) - 1
            who = f"Job {first.job}" + (f" (and {others:,} more)" if others else "")
            self.note(f"{who} cannot run: {first.stuck}\nSee `pq why {first.job}`.")

    def _on_absence(self, error: ServerUnavailable | None) -> None:
        self.note(absence_note(error))

    def note(self, text: str) -> None:
        self.bar.clear()
        note(text)
