"""Work that looks at every class, and so must be rare while there are many and nothing happens."""

from collections.abc import Callable

FEW_CLASSES = 200  # as many as may be looked at each second
LONGEST_REST = 60


class Chore:
    def __init__(self) -> None:
        self._basis: object = None
        self._rests_until = 0.0

    def is_due(self, now: float, classes: int, basis: Callable[[], object]) -> bool:
        """If so, it counts as done. `basis` gives all that its result depends on, except time."""
        if classes <= FEW_CLASSES:
            self.hasten()
            return True
        found = basis()
        if found == self._basis and now < self._rests_until:
            return False
        self._basis, self._rests_until = found, now + min(classes / FEW_CLASSES, LONGEST_REST)
        return True

    def hasten(self, until: float = 0.0) -> None:
        self._rests_until = min(self._rests_until, until)
