"""A command on a controlling terminal of its own, as under a user's hands."""

import fcntl
import os
import re
import signal
import struct
import termios

from tests.cli.helpers import Terminal, without_escapes
from tests.support import until


class Console(Terminal):
    def __init__(self, pq, *args, env=None):
        self._master, self._slave = os.openpty()
        self.resize(30, 100)
        self._modes = termios.tcgetattr(self._slave)
        self._seen, self._checked = b"", 0
        self.process = pq.spawn(
            *args,
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            env={"TERM": "xterm", "SHELL": "/bin/bash"} | (env or {}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __str__(self):
        return f"the end of the command, which has shown {self.text[-2000:]!r}"

    @property
    def is_restored(self):
        return termios.tcgetattr(self._slave) == self._modes

    def resize(self, lines, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def expect(self, pattern):
        """The first match in what has been shown since the last."""

        def search():
            has_ended = self.process.poll() is not None
            found = re.compile(pattern).search(without_escapes(self.text), self._checked)
            assert found or not has_ended, self.text
            return found

        found = until(search, what=pattern)
        self._checked = found.end()
        return found

    def ask(self, code):
        """What this shell code prints. The marks are split, so that their echo does not match."""
        self.type(f'echo "<""<$({code})>"">"\r')
        return self.expect(r"(?s)<<(.*?)>>")[1].replace("\r", "")

    def start_in_foreground(self, code):
        """Returns its process id once it runs."""
        self.type(f"sh -c 'echo pid=$$.; exec {code}'\r")
        return int(self.expect(r"pid=(\d+)\.")[1])

    def hang_up(self):
        os.close(self._master)
        os.close(self._slave)
        assert self.process.wait(60) == 128 + signal.SIGHUP

    def finish(self, code=0):
        until(lambda: self.text is not None and self.process.poll() is not None, what=self)
        assert self.is_restored
        text = super().finish(code)
        os.close(self._slave)
        return text
