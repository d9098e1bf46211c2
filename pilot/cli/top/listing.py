"""A table with a selected row. It holds only the rows near that one, so its length is free."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pilot.cli.render.table import BOLD, DIM, Line, Styled, cropped, width_of
from pilot.cli.render.terminal import printable
from pilot.cli.top.columns import Cells, Table
from pilot.cli.top.feed import Feed, Threads
from pilot.cli.top.finding import Window
from pilot.cli.top.view import FIRST, LAST, SELECTED, View, motion
from pilot.protocol.rpc import Api

T = TypeVar("T")

_LEAST_REACH = 40


class Question(NamedTuple):
    filter: str
    around: Any  # a row's key, `FIRST` or `LAST`
    reach: int  # how many rows are wanted on each side of it


class Answer(NamedTuple):
    window: Window
    about: Any = None  # whatever else the listing shows


class Listing(View, Generic[T]):
    title: str
    nothing: str  # what to say if there are no rows

    def __init__(self) -> None:
        super().__init__()
        self.filter = ""
        self.answer: Answer | None = None
        self._around: Hashable = FIRST  # the selected row's key, once the answer has come
        self._index = 0
        self._top = 0  # the index of the first row on the screen
        self._page = 1
        self._owed = 0  # steps beyond the rows at hand, to be taken when more have come
        self._is_superseded = False  # the rows answer another question, so none is selected
        self._has_moved = False
        self._table = Table()

    @abstractmethod
    def fetch(self, server: Api, question: Question) -> Answer:
        """Runs in the feed's thread."""

    @abstractmethod
    def key_of(self, row: T) -> Hashable: ...

    @abstractmethod
    def cells(self, row: T) -> Cells: ...

    @abstractmethod
    def opened(self, row: T, key: str) -> View | None:
        """What this key opens from this row."""

    def key_for(self, number: int) -> Hashable | None:
        """The key of the row with this id, if the listing can go to one."""
        return None

    def heading(self, width: int, height: int) -> list[Line]:
        return [self.title_line()]

    def title_line(self, *more: Styled) -> Line:
        chosen = [Styled("   Filter ", BOLD), Styled(printable(self.filter))] * bool(self.filter)
        return [Styled(printable(self.title), BOLD), *chosen, *more]

    @property
    def selected(self) -> T | None:
        rows: Sequence[T] = self._window.rows
        return rows[self._index] if rows and not self._is_superseded else None

    @property
    def _window(self) -> Window:
        return self.answer.window if self.answer else Window(())

    def start_feeds(self, threads: Threads) -> Sequence[Feed[Any]]:
        def fetch(server: Api) -> tuple[Hashable, Answer]:
            question = Question(self.filter, self._around, max(2 * self._page, _LEAST_REACH))
            return question.around, self.fetch(server, question)

        return [Feed(threads, fetch, lambda found: self.take(*found))]

    def take(self, around: Hashable, answer: Answer) -> None:
        """Keeps the selection on its item, and that on its line of the screen."""
        window = answer.window
        keys = list(map(self.key_of, window.rows))
        if self._around in keys:
            index = keys.index(self._around)
        elif window.at is None:  # the listing is whole
            index = len(keys) if self._around == LAST else self._index * (self._around != FIRST)
        elif around == self._around:
            index = window.at
        else:  # the selection has moved out of these rows meanwhile
            self._refresh()
            return
        was_at_top = self._top == 0 and not self._window.has_before and not self._is_superseded
        self._top = 0 if was_at_top and not window.has_before else self._top + index - self._index
        self.answer, self._is_superseded = answer, False
        if not self._has_moved and (window.has_before or index >= self._page):
            self._go_to(FIRST)  # a screen that is only watched keeps showing its top
        else:
            owed, self._owed = self._owed, 0
            self._select(min(index, len(keys) - 1) + owed)

    def set_filter(self, text: str) -> None:
        if text != self.filter:
            self.filter, self._has_moved, self._table = text, False, Table()
            self._ask_for(FIRST)

    def go_to_id(self, number: int) -> None:
        if (key := self.key_for(number)) is not None:
            self._has_moved = True
            self._ask_for(key)

    def press(self, key: str) -> View | None:
        move = motion(key, self._page)
        if move is None:
            self._owed = 0
            return None if self.selected is None else self.opened(self.selected, key)
        self._has_moved = True
        if isinstance(move, str):
            self._go_to(move)
        elif self._is_superseded or not self.answer:
            self._owed += move
        else:
            self._top += move if abs(move) > 1 else 0
            owed, self._owed = self._owed, 0
            self._select(self._index + owed + move)
        return None

    def _go_to(self, end: str) -> None:
        window, self._owed = self._window, 0
        is_at_hand = not (window.has_before if end == FIRST else window.has_after)
        if is_at_hand and self.selected is not None:
            self._select(0 if end == FIRST else len(window.rows) - 1)
        else:
            self._ask_for(end)

    def _ask_for(self, around: Hashable) -> None:
        self._around, self._is_superseded, self._owed = around, True, 0
        for feed in self.feeds:
            feed.restart()

    def _select(self, index: int) -> None:
        window = self._window
        self._index = max(min(index, len(window.rows) - 1), 0)
        if not window.rows:
            return
        self._around = self.key_of(window.rows[self._index])
        if window.has_before if index < self._index else window.has_after:
            self._owed = index - self._index
        is_near_start = window.has_before and self._index < self._page
        is_near_end = window.has_after and len(window.rows) - self._index <= self._page
        if self._owed or is_near_start or is_near_end:
            self._refresh()

    def _refresh(self) -> None:
        for feed in self.feeds:
            feed.refresh()

    def lines(self, width: int, height: int) -> list[Line]:
        heading = self.heading(width, height)[: max(height - 2, 0)]
        self._page = max(height - len(heading) - 1, 1)
        rows = self._window.rows
        if not rows:
            nothing = "Nothing matches. Esc clears the filter." if self.filter else self.nothing
            is_known = self.answer and not self._is_superseded
            return [*heading, [Styled(nothing if is_known else "...", DIM)]]
        self._top = min(self._top, self._index, len(rows) - self._page)
        self._top = max(self._top, self._index - self._page + 1, 0)
        shown = rows[self._top : self._top + self._page]
        headers, *lines = self._table.lines(list(map(self.cells, shown)), width - 1)
        for index, line in enumerate(lines, self._top):
            if self._is_superseded:
                line[:] = [Styled(" "), *(Styled(piece.text, DIM) for piece in line)]
            elif index == self._index:
                text = "".join(piece.text for piece in cropped([Styled(">"), *line], width))
                line[:] = [Styled(text + " " * (width - width_of(text)), SELECTED)]
            else:
                line.insert(0, Styled(" "))
        return [*heading, [Styled(" "), *headers], *lines][-height:]
