"""Text that scrolls. Only the lines on the screen are wrapped and made safe to print."""

from collections.abc import Iterator, Sequence
from itertools import islice

from pilot.cli.render.table import Line, Styled, wrapped
from pilot.cli.render.terminal import printable
from pilot.cli.top.view import FIRST, motion

Place = tuple[int, int]  # a line, and one of its rows

_LONGEST_TEXT = 10_000  # a command may have megabytes, which would take long to wrap


def text_lines(text: str, style: str = "") -> list[Line]:
    return [[Styled(line, style)] for line in text.split("\n")]


def rows_of(line: Line, width: int) -> list[Line]:
    return wrapped([Styled(_safe(text), style) for text, style in line], width)


def _safe(text: str) -> str:
    return printable(text[:_LONGEST_TEXT].expandtabs()) + " ..." * (len(text) > _LONGEST_TEXT)


class Pager:
    """One that `follows` shows its end. Scrolled away from there, it holds its text still."""

    def __init__(self, follows: bool = False) -> None:
        self._follows = follows
        self._latest: Sequence[Line] = ()
        self._lines: Sequence[Line] = ()
        self._top: Place | None = None if follows else (0, 0)  # None is the end
        self._width = self._height = 1

    @property
    def is_paused(self) -> bool:
        return self._follows and self._top is not None

    def take(self, lines: Sequence[Line]) -> None:
        self._latest = lines
        if not self.is_paused:
            self._lines = lines

    def press(self, key: str) -> None:
        if (move := motion(key, self._height - 1)) is None:
            return
        end = self._end()
        if isinstance(move, str):
            top = (0, 0) if move == FIRST else end
        else:
            places = self._places(min(self._top or end, end), backward=move < 0)
            top = [end, *islice(places, abs(move) + 1)][-1]
        self._top = None if self._follows and top >= end else min(top, end)
        self.take(self._latest)

    def lines(self, width: int, height: int) -> list[Line]:
        self._width, self._height = width, height
        end = self._end()
        first, skipped = min(self._top or end, end)
        rows = (row for line in self._lines[first:] for row in rows_of(line, width))
        return list(islice(rows, skipped, skipped + max(height, 0)))

    def _end(self) -> Place:
        """The top at which the last row is at the bottom."""
        last = self._places((len(self._lines), 0), backward=True)
        return [(0, 0), *islice(last, max(self._height, 1))][-1]

    def _places(self, start: Place, backward: bool) -> Iterator[Place]:
        numbers = range(len(self._lines))
        for number in numbers[start[0] :: -1] if backward else numbers[start[0] :]:
            rows = range(len(rows_of(self._lines[number], self._width)))
            for row in reversed(rows) if backward else rows:
                if (number, row) <= start if backward else (number, row) >= start:
                    yield number, row
