"""Puts a `Screen` on the terminal, through prompt_toolkit.

IPython keeps that library well tried over ssh and in plain terminals. It supports Python 3.10,
which urwid has dropped, and it loads faster than Textual, with one dependency in place of eight.
"""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable
from typing import Any

from prompt_toolkit import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.input import Input, create_input, create_pipe_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import Layout, UIContent, UIControl, Window
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output

from pilot.cli.render import table
from pilot.cli.render.terminal import has_colour, note, terminal_size
from pilot.cli.top.feed import Threads
from pilot.cli.top.screen import Screen
from pilot.cli.top.view import SELECTED
from pilot.protocol.folder import Folder
from pilot.protocol.views import Status

_STYLES = {
    table.BOLD: "bold",
    table.DIM: "dim",
    table.RED: "ansired",
    table.GREEN: "ansigreen",
    table.YELLOW: "ansiyellow",
    table.CYAN: "ansicyan",
    SELECTED: "reverse",
}
_KEY_NAMES = {"c-m": "enter", "c-j": "enter", "c-i": "tab", "c-h": "backspace"}
_NOT_KEYS = (Keys.Any, Keys.CPRResponse, Keys.Ignore, Keys.Vt100MouseEvent)
_ESCAPE_WAIT = 0.1  # seconds, for the rest of a key's sequence


def run(folder: Folder, status: Status) -> None:
    """Until the user quits, or a signal ends it."""
    with contextlib.ExitStack() as stack:
        keyboard = (
            create_input() if sys.stdin.isatty() else stack.enter_context(create_pipe_input())
        )
        app = _App(folder, status, keyboard)
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            asyncio.run(app.run())
    for action, target in app.screen.unanswered:
        note(f"The server had not answered the {action.verb} of {target.label}. See `pq jobs`.")


class _App(UIControl):
    def __init__(self, folder: Folder, status: Status, keyboard: Input) -> None:
        self.screen = Screen(Threads(folder, self._post), status)
        self._styles = _STYLES if has_colour(sys.stdout) else {SELECTED: _STYLES[SELECTED]}
        keys = KeyBindings()
        for key in Keys:  # each by name, since the library's own bindings would beat `Any`
            if key not in _NOT_KEYS:
                keys.add(key, eager=True)(self._press)
        keys.add(Keys.Any)(self._press)
        self._app = Application[None](
            Layout(Window(self, always_hide_cursor=True)),
            key_bindings=keys,
            full_screen=True,
            color_depth=ColorDepth.DEPTH_4_BIT,
            refresh_interval=1.0,  # for the notes that tell how long something has taken
            max_render_postpone_time=0.01,
            input=keyboard,
            output=Vt100_Output(sys.stdout, _size, enable_cpr=False),
        )
        self._app.ttimeoutlen = _ESCAPE_WAIT

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self._fail)
        self._loop.add_signal_handler(signal.SIGTERM, self._quit)
        try:
            await self._app.run_async(self.screen.start, set_exception_handler=False)
        finally:
            self.screen.stop()

    def create_content(self, width: int, height: int) -> UIContent:
        lines = self.screen.lines(width, height)

        def fragments(number: int) -> StyleAndTextTuples:
            return [
                (self._styles.get(style, ""), _encodable(text)) for text, style in lines[number]
            ]

        return UIContent(fragments, len(lines), show_cursor=False)

    def _press(self, event: KeyPressEvent) -> None:
        key = event.key_sequence[0].key
        if key in (Keys.ControlC, Keys.SIGINT):
            self._quit()
        elif key == Keys.ControlZ:
            self._app.suspend_to_background()
        elif key == Keys.ControlL:
            self._app.renderer.clear()
        elif key == Keys.BracketedPaste:
            self.screen.paste(event.data)
        else:
            name = key.value if isinstance(key, Keys) else key
            self.screen.press(_KEY_NAMES.get(name, name))
        if self.screen.is_done:
            self._quit()

    def _post(self, function: Callable[[], None]) -> None:
        def call() -> None:
            function()
            self._app.invalidate()

        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(call)

    def _quit(self, error: BaseException | None = None) -> None:
        if self._app.future and not self._app.future.done():
            self._app.exit(exception=error) if error else self._app.exit()

    def _fail(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A bug ends the program, so that its traceback lands on a restored terminal."""
        self._quit(context.get("exception") or RuntimeError(context["message"]))


def _size() -> Size:
    columns, lines = terminal_size(sys.stdout)
    return Size(lines, columns)


def _encodable(text: str) -> str:
    """What the terminal's encoding lacks becomes question marks that take the same room."""
    if text.isascii() or table.can_draw():
        return text
    return "".join(
        each if each.encode(sys.stdout.encoding, "ignore") else "?" * table.width_of(each)
        for each in text
    )
