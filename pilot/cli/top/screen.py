"""The whole screen: which view is shown, where each key goes, and the lines at the bottom."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pilot.cli.render.table import BOLD, DIM, RED, YELLOW, Line, Styled, cropped, width_of
from pilot.cli.render.terminal import printable
from pilot.cli.top.actions import ACTIONS, Action
from pilot.cli.top.feed import Threads
from pilot.cli.top.help import help_lines
from pilot.cli.top.listing import Listing
from pilot.cli.top.pager import rows_of
from pilot.cli.top.pages import TextPage
from pilot.cli.top.supply import Queues, Workers
from pilot.cli.top.view import SELECTED, TURNS, Hint, Target, View, motion
from pilot.cli.top.work import Jobs, Overview, Tasks
from pilot.client.channel import Channel
from pilot.model.errors import PilotError
from pilot.protocol.views import Status

_TABS = ("Status", "Jobs", "Tasks", "Workers", "Queues")
_JOBS_TAB = 1
_DIGITS = {str(number): number - 1 for number in range(1, len(_TABS) + 1)}
_HELP = "Keys and figures"
_TIME_TO_READ = 3.0  # for so long, keys leave a message on the screen
_LONGEST_INPUT = 200
_LONGEST_NAME = 30


@dataclass
class _Input:
    """A line that is being typed."""

    label: str
    text: str
    changed: Callable[[str], None]
    entered: Callable[[str], None]


class Screen:
    def __init__(self, threads: Threads, status: Status) -> None:
        self.is_done = False
        self.unanswered: list[tuple[Action, Target]] = []
        self._threads = threads
        self._help = TextPage(_HELP, help_lines())
        firsts: list[View] = [Overview(status), Jobs(), Tasks(), Workers(), Queues()]
        self._stacks = [[view] for view in firsts]  # of each tab: what was opened from what
        self._tab = 0
        self._input: _Input | None = None
        self._question: tuple[Action, Target] | None = None  # fixed when it is asked
        self._messages: list[tuple[Styled, float]] = []

    @property
    def _view(self) -> View:
        return self._stacks[self._tab][-1]

    def start(self) -> None:
        self._view.show(self._threads)

    def stop(self) -> None:
        self._view.hide()

    def press(self, key: str) -> None:
        """Takes a character, or the name of another key."""
        shown, now = self._view, time.monotonic()
        self._messages = [each for each in self._messages if now - each[1] < _TIME_TO_READ]
        if self._question:
            question, self._question = self._question, None
            if key in ("y", "Y"):
                self._carry_out(*question)
        elif self._input:
            self._edit(self._input, key)
        else:
            self._command(key)
        if self._view is not shown:
            shown.hide()
            self._view.show(self._threads)

    def paste(self, text: str) -> None:
        """Pasted text is never taken for commands."""
        if self._input:
            self._type(self._input, self._input.text + " ".join(text.split()))

    def _command(self, key: str) -> None:
        view, stack = self._view, self._stacks[self._tab]
        if key in _DIGITS:
            if _DIGITS[key] == self._tab:
                del stack[1:]
            self._tab = _DIGITS[key]
        elif key == "?":
            if view is self._help:
                stack.pop()
            else:
                stack.append(self._help)
        elif key in ACTIONS and (target := view.target()):
            self._question = ACTIONS[key], target
        elif isinstance(view, Listing) and self._listing_command(view, key):
            pass
        elif key in ("escape", "backspace", "q", "Q"):
            del stack[max(len(stack) - 1, 1) :]
        elif opened := view.press(key):
            stack.append(opened)

    def _listing_command(self, view: Listing[object], key: str) -> bool:
        if key in ("/", ":") and isinstance(view, Overview):  # it has only some of the jobs
            self._tab = _JOBS_TAB
            del self._stacks[_JOBS_TAB][1:]
            self._command(key)
        elif key == "/":
            self._input = _Input("Filter: ", view.filter, view.set_filter, view.set_filter)
        elif key == ":" and view.key_for(0) is not None:
            self._input = _Input("Go to number: ", "", lambda _: None, partial(self._go_to, view))
        elif key == "escape" and view.filter:
            view.set_filter("")
        elif key in TURNS:
            self._tab = (self._tab + TURNS[key]) % len(_TABS)
        elif key in ("q", "Q"):
            self.is_done = True
        else:
            return False
        return True

    def _go_to(self, view: Listing[object], text: str) -> None:
        if text.strip().isdecimal():
            view.go_to_id(int(text))
        elif text.strip():
            self._tell(f"'{text}' is not a whole number.", RED)

    def _edit(self, line: _Input, key: str) -> None:
        if key == "enter":
            self._input = None
            line.entered(line.text)
        elif key == "escape":
            self._input = None
            line.changed("")
        elif key == "backspace":
            self._type(line, line.text[:-1])
        elif key in ("c-u", "c-w"):
            self._type(line, "".join(line.text.rstrip().rpartition(" ")[:2]) * (key == "c-w"))
        elif len(key) == 1:
            self._type(line, line.text + key)
        elif motion(key, 1):
            self._view.press(key)

    def _type(self, line: _Input, text: str) -> None:
        line.text = text[:_LONGEST_INPUT]
        line.changed(line.text)

    def _carry_out(self, action: Action, target: Target) -> None:
        def finish(text: str, style: str) -> None:
            self.unanswered.remove((action, target))
            self._tell(text, style)
            for feed in self._view.feeds:
                feed.refresh()

        def work(channel: Channel) -> None:
            try:
                told = action.run(channel, target), BOLD
            except PilotError as error:
                told = f"Could not {action.verb} {target.label}. {error}", RED
            self._threads.post(partial(finish, *told))

        self.unanswered.append((action, target))
        self._threads.start(work)

    def _tell(self, text: str, style: str) -> None:
        """A later success does not hide a refusal."""
        refusals = [each for each in self._messages if each[0].style == RED]
        self._messages = [*refusals[-1:], (Styled(text, style), time.monotonic())]

    def lines(self, width: int, height: int) -> list[Line]:
        """Exactly `height` lines, none wider than `width`."""
        bottom = self._bottom(width)[:height]
        notices = self._notices(width)[: min(max(height // 3, 1), height - len(bottom))]
        room = height - len(bottom) - len(notices)
        body = [self._tab_line(width)] * (room >= 4)
        body += self._view.lines(width, room - len(body)) if room else []
        body = (body + [[]] * room)[:room]
        return [cropped(line, width) for line in (*body, *notices, *bottom)]

    def _tab_line(self, width: int) -> Line:
        is_wide = width >= sum(len(name) + 4 for name in _TABS)
        line = [
            Styled(f" {digit} {_TABS[tab]} ", SELECTED * (tab == self._tab))
            if is_wide or tab == self._tab
            else Styled(f" {digit} ")
            for digit, tab in _DIGITS.items()
        ]
        age = next(filter(None, (feed.age() for feed in self._view.feeds)), None)
        return [*line, Styled(f"  as of {age} ago" if age else "", YELLOW)]

    def _notices(self, width: int) -> list[Line]:
        trouble = next(filter(None, (feed.trouble() for feed in self._view.feeds)), None)
        notices = [message for message, _ in reversed(self._messages)]
        notices += (
            Styled(f"Waiting for the server to {action.verb} {target.label}.", YELLOW)
            for action, target in self.unanswered
        )
        notices += [Styled(trouble, RED)] if trouble else []
        return [row for notice in notices for row in rows_of([notice], width)]

    def _bottom(self, width: int) -> list[Line]:
        if self._question:
            action, target = self._question
            name = cropped([Styled(printable(target.name))], _LONGEST_NAME)[0].text
            text = f"{action.verb.capitalize()} {target.label} ({name}: {target.standing})? y/n"
            return rows_of([Styled(text, SELECTED)], width)
        if self._input:
            typed = [Styled(self._input.label, BOLD), Styled(self._input.text)]
            return rows_of([*typed, Styled(" ", SELECTED)], width)[-2:]
        return [_hint_line(self._hints(), width)]

    def _hints(self) -> list[Hint]:
        view = self._view
        if not isinstance(view, Listing):
            return [("Esc", "goes back"), ("?", "help"), *view.hints()]
        back = [("Esc", "goes back")] * (len(self._stacks[self._tab]) > 1)
        back = [("Esc", "clears")] if view.filter else back
        return [("q", "quits"), ("?", "help"), *back, *view.hints(), ("Tab", "next view")]


def _hint_line(hints: list[Hint], width: int) -> Line:
    """As many as fit."""
    line: Line = []
    for key, text in hints:
        width -= width_of(f"{key} {text}  ")
        if width < -2:
            break
        line += [Styled("  " * bool(line)), Styled(key, BOLD), Styled(f" {text}", DIM)]
    return line
