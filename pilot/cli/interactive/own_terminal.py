"""The caller's terminal, on standard input."""

import contextlib
import os
import termios
import tty

from pilot.protocol.interactive import STDERR, STDIN, STDOUT, Resize, Terminal

_VARIABLES = ("TERM", "COLORTERM")
# What a full-screen program undoes as it leaves: the second screen, the hidden cursor, mouse
# reports, bracketed paste, other codes for the arrows and the keypad, and colours.
_RESET = (
    b"\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l"
    b"\x1b[?1l\x1b>\x1b[m"
)


def is_ours() -> bool:
    """Whether standard input is a terminal, and this process is not in its background."""
    try:
        return os.tcgetpgrp(STDIN) == os.getpgrp()
    except OSError:  # also if it is not the controlling one
        return os.isatty(STDIN)


class OwnTerminal:
    def __init__(self, has_stderr: bool) -> None:
        """`has_stderr` says whether the command's stderr is to be its terminal too."""
        self._has_stderr = has_stderr
        self._modes = termios.tcgetattr(STDIN)
        self._is_raw = False

    def size(self) -> Resize:
        with contextlib.suppress(OSError):
            found = os.get_terminal_size(STDIN)
            return Resize(found.lines, found.columns)
        return Resize(0, 0)

    def described(self) -> Terminal:
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        return Terminal(self.size(), self._modes[6][termios.VERASE], variables, self._has_stderr)

    def make_raw(self) -> None:
        """Every key then goes to the command. What was typed ahead is kept."""
        self._is_raw = True
        with contextlib.suppress(termios.error):
            tty.setraw(STDIN, termios.TCSANOW)

    def restore(self) -> None:
        if self._is_raw:
            self._is_raw = False
            with contextlib.suppress(termios.error):  # it has hung up
                termios.tcsetattr(STDIN, termios.TCSANOW, self._modes)

    def reset_screen(self) -> None:
        """After a command that was cut short."""
        with contextlib.suppress(OSError):
            if os.isatty(STDOUT) and os.environ.get("TERM", "dumb") != "dumb":
                os.write(STDOUT, _RESET)
            if os.isatty(STDERR):
                os.write(STDERR, b"\r\n")
