"""What fills the screen between its top line and its keys."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from pilot.cli.render.table import Line
from pilot.cli.top.feed import Feed, Threads

Hint = tuple[str, str]  # a key, and what it does
SELECTED = "7"  # reverse video, which needs no colour

FIRST, LAST = "home", "end"
TURNS = {"tab": 1, "right": 1, "s-tab": -1, "left": -1}  # to the next view or section
_STEPS = {"up": -1, "k": -1, "down": 1, "j": 1}
_PAGES = {"pageup": -1, "c-b": -1, "pagedown": 1, "c-f": 1, " ": 1}
_ENDS = {"home": FIRST, "g": FIRST, "end": LAST, "G": LAST}


class Target(NamedTuple):
    """A job or task that can be canceled or retried."""

    job: int
    task: int | None
    name: str
    standing: str  # such as "3 running, 40 waiting"

    @property
    def typed(self) -> str:
        return str(self.job) if self.task is None else f"{self.job}.{self.task}"

    @property
    def label(self) -> str:
        return f"{'job' if self.task is None else 'task'} {self.typed}"


class View(ABC):
    """Only the one that is shown fetches anything."""

    def __init__(self) -> None:
        self.feeds: Sequence[Feed[Any]] = ()

    def show(self, threads: Threads) -> None:
        self.feeds = self.start_feeds(threads)

    def hide(self) -> None:
        for feed in self.feeds:
            feed.stop()
        self.feeds = ()

    def start_feeds(self, threads: Threads) -> Sequence[Feed[Any]]:
        return ()

    @abstractmethod
    def lines(self, width: int, height: int) -> list[Line]: ...

    @abstractmethod
    def hints(self) -> list[Hint]:
        """The most useful first."""

    @abstractmethod
    def press(self, key: str) -> "View | None":
        """Returns a view to open on top of this one."""

    def target(self) -> Target | None:
        return None


def motion(key: str, page: int) -> int | str | None:
    """By how many rows the key moves, or else to which end."""
    return _STEPS.get(key) or _PAGES.get(key, 0) * max(page, 1) or _ENDS.get(key)
