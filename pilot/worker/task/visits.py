"""Which runs `pq exec` can enter on this node, and what it has started in each."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pilot.worker.task.resources import RunResources
    from pilot.worker.task.visit import Visit


class Visits:
    """A warm process goes by the id of its first run."""

    def __init__(self) -> None:
        self.open_runs: dict[int, RunResources] = {}  # from their start until their release
        self.by_run: dict[int, list[Visit]] = {}
        self._waiting: dict[int, list[Callable[[], object]]] = {}

    def add(self, run: int, visit: "Visit") -> None:
        self.by_run.setdefault(run, []).append(visit)

    def remove(self, run: int, visit: "Visit") -> None:
        self.by_run[run].remove(visit)
        if not self.by_run[run]:
            del self.by_run[run]
            for then in self._waiting.pop(run, ()):
                then()

    def end(self, run: int) -> None:
        for visit in tuple(self.by_run.get(run, ())):
            visit.end()

    def when_gone(self, run: int, then: Callable[[], object]) -> None:
        if run in self.by_run:
            self._waiting.setdefault(run, []).append(then)
        else:
            then()
