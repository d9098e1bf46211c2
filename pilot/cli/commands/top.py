"""`pq top`."""

import contextlib
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pilot.cli.base import command
from pilot.cli.commands.status import print_overview
from pilot.cli.connection import connect
from pilot.cli.render.overview import overview
from pilot.cli.render.table import DIM, RED, Line, Styled, cropped, painted
from pilot.cli.render.terminal import has_colour, is_terminal, printable, terminal_size
from pilot.model.errors import ServerUnavailable
from pilot.protocol.views import Status

if TYPE_CHECKING:
    from pilot.client.channel import Channel

_INTERVAL = 1.0
_ENTER = "\x1b[?1049h\x1b[?25l"  # the alternate screen, without a cursor
_LEAVE = "\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"


@command("pq top")
def top() -> None:
    """Show the status screen, live; q quits.

    Without a terminal, it prints the screen once.
    """
    channel = connect()
    view = channel.api.status()
    if not is_terminal(sys.stdout):
        print_overview(view)
        return
    with contextlib.suppress(KeyboardInterrupt), _whole_screen(), _single_keys():
        _keep_fresh(channel, view)


def _keep_fresh(channel: "Channel", view: Status) -> None:
    footer = hint = Styled("q quits", DIM)
    while True:
        width, height = terminal_size(sys.stdout)
        lines = overview(view, height - 1, width)[: height - 1]
        _paint([*lines, *[[]] * (height - 1 - len(lines)), cropped([footer], width - 1)])
        if _user_quits():
            return
        try:
            view, footer = channel.api.status(), hint
        except ServerUnavailable as error:
            footer = Styled(printable(f"Out of date. {error}"), RED)


def _paint(lines: list[Line]) -> None:
    colour = has_colour(sys.stdout)
    screen = "\n".join(_CLEAR_LINE + painted(line, colour) for line in lines)
    print(_HOME + screen + _CLEAR_BELOW, end="", flush=True)


def _user_quits() -> bool:
    keyboard = [0] if os.isatty(0) else []
    if not select.select(keyboard, [], [], _INTERVAL)[0]:
        return False
    keys = os.read(0, 64)
    return not keys or b"q" in keys.lower()


@contextlib.contextmanager
def _whole_screen() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the screen is restored
    try:
        print(_ENTER, end="")
        yield
    finally:
        print(_LEAVE, end="", flush=True)


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)
