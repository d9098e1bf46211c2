"""How long tasks of one sort take, as learned from those that finished."""

from pilot.model.matching import Request

_WEIGHED = 10  # about so many of the latest durations count
_FADING = 0.98
_HEADROOM = 1.1
_SLACK = 2.0  # seconds by which any task may be late


class Pace:
    __slots__ = ("count", "deviation", "longest", "mean", "noted")

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.deviation = self.longest = 0.0
        self.noted = 0.0  # when it last learned something

    def note(self, seconds: float, now: float) -> None:
        self.count += 1
        weight = 1 / min(self.count, _WEIGHED)
        self.mean += (seconds - self.mean) * weight
        self.deviation += (abs(seconds - self.mean) - self.deviation) * weight
        self.longest = max(seconds, _FADING * self.longest)
        self.noted = now

    def time_needed(self, request: Request) -> float:
        """The walltime to leave for such a task. One that checkpoints can use any.

        It allows for a long one: work that is cut short is paid for, and unused walltime is not.
        """
        if request.signal_lead:
            return 0.0
        return _HEADROOM * min(self.mean + 2 * self.deviation, self.longest)

    def explains(self, age: float) -> bool:
        """False if a task that has run for so long must be of another sort."""
        return self.count > 0 and age <= 2 * self.longest + _SLACK
