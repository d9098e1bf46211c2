"""A pseudo-terminal whose screen can be read, for `pq top`."""

import fcntl
import os
import re
import select
import signal
import struct
import termios
import time

import pyte

UP, DOWN, HOME, END = "\x1b[A", "\x1b[B", "\x1b[H", "\x1b[F"
PAGE_UP, PAGE_DOWN, ENTER, ESCAPE = "\x1b[5~", "\x1b[6~", "\r", "\x1b"


class _Screen(pyte.Screen):
    def select_graphic_rendition(self, *codes):
        """pyte knows no dim text, so that is kept as italics."""
        super().select_graphic_rendition(*(3 if code == 2 else code for code in codes))


class Top:
    def __init__(self, pq, columns=100, lines=30, env=None, **options):
        self._master, self._slave = os.openpty()
        self.screen = _Screen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""
        self._set_size(columns, lines)
        self._modes = termios.tcgetattr(self._slave)
        env = {"TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1"} | (env or {})
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._slave)
        self.process = pq.spawn("top", env=env, **streams | options)

    def read(self, timeout=0):
        while select.select([self._master], [], [], timeout)[0]:
            data, timeout = os.read(self._master, 1 << 16), 0
            self.raw += data
            self._stream.feed(data)

    @property
    def text(self):
        self.read()
        rows = (self.screen.buffer[row] for row in range(self.screen.lines))
        cells = range(self.screen.columns)
        return "\n".join("".join(row[cell].data for cell in cells).rstrip() for row in rows)

    def expect(self, pattern, absent=None):
        """Waits until the screen matches `pattern`, and not `absent`."""
        deadline = time.monotonic() + 60
        while True:
            text = self.text
            found = re.search(pattern, text, re.MULTILINE)
            if found and not (absent and re.search(absent, text, re.MULTILINE)):
                return found
            assert self.process.poll() is None, self.raw[-3000:].decode(errors="replace")
            assert time.monotonic() < deadline, f"no {pattern!r} in:\n{text}"
            self.read(0.1)

    def press(self, keys, then=None, absent=None):
        os.write(self._master, keys.encode())
        return self.expect(then, absent) if then else None

    def resize(self, columns, lines):
        self.read()
        self.screen.resize(lines, columns)
        self._set_size(columns, lines)
        self.process.send_signal(signal.SIGWINCH)

    def _set_size(self, columns, lines):
        fcntl.ioctl(self._slave, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def finish(self, keys="\x03"):
        """Checks that it ends well, and leaves the terminal as it was."""
        self.press(keys)
        deadline = time.monotonic() + 60
        while self.process.poll() is None:
            assert time.monotonic() < deadline, self.text
            self.read(0.02)
        self.read()
        modes = termios.tcgetattr(self._slave)
        os.close(self._master)
        os.close(self._slave)
        assert self.process.returncode == 0, self.raw[-3000:]
        assert b"Traceback" not in self.raw
        assert modes == self._modes
        assert self.raw.rfind(b"\x1b[?1049l") > self.raw.rfind(b"\x1b[?1049h") >= 0
        assert not self.screen.cursor.hidden
