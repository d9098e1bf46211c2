"""What the tests of the command line share."""

import contextlib
import fcntl
import os
import re
import select
import struct
import termios

from tests.support import until

HOSTILE = "a'b\"c $(touch pwned) `touch pwned` [red]<script>x</script> \x1b[31m\nnext"


def gated(gate, then="true"):
    """A command that runs until the file `gate` exists."""
    return ("sh", "-c", f"while [ ! -e {gate} ]; do sleep 0.05; done; {then}")


def counts(pq, job):
    return pq.json("jobs", job)[0]["tasks"]


def until_counts(pq, job, **wanted):
    until(lambda: wanted.items() <= counts(pq, job).items(), what=f"job {job} with {wanted}")


def most_at_once(lines):
    """From lines of `+` for a start and `-` for an end."""
    running = most = 0
    for line in lines:
        running += 1 if line == "+" else -1
        most = max(most, running)
    return most


def without_escapes(text):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


class Terminal:
    """Runs `pq ARGS` on a pseudo-terminal."""

    def __init__(self, pq, *args, columns=100, lines=30, env=None):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        env = {"TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1"} | (env or {})
        self.process = pq.spawn(*args, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)
        self._seen = b""

    @property
    def text(self):
        with contextlib.suppress(OSError):  # the other side has closed
            while select.select([self._master], [], [], 0)[0]:
                self._seen += os.read(self._master, 1 << 16)
        return self._seen.decode(errors="replace")

    def expect(self, pattern):
        until(lambda: re.search(pattern, without_escapes(self.text)), what=pattern)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def finish(self, code=0):
        """All that was shown."""
        until(lambda: self.text is not None and self.process.poll() is not None, what="its end")
        text = self.text
        os.close(self._master)
        assert self.process.returncode == code, text
        return text
