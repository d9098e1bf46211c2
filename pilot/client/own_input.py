"""Notices input that is meant for a task, and that pq would drop."""

import os
import re
import stat
import sys
from collections.abc import Sequence

_READS_COMMANDS = re.compile(r"(ba|da|k|z|t?c)?sh|i?python[\d.]*|R|julia")


def unread_input_note(words: Sequence[str]) -> str | None:
    """Reads nothing, since a loop around pq may be reading the same input."""
    if _has_data():
        return "The task does not get what waits on pq's standard input. For that, add `--stdin -`."
    if len(words) == 1 and _READS_COMMANDS.fullmatch(os.path.basename(words[0])):
        return f"A task's standard input is empty, so {words[0]} has nothing to do. See --stdin."
    return None


def _has_data() -> bool:
    try:
        found = os.fstat(0)
        if stat.S_ISREG(found.st_mode):
            return os.lseek(0, 0, os.SEEK_CUR) < found.st_size
        return not stat.S_ISCHR(found.st_mode) and _waiting_bytes() > 0
    except OSError:
        return False


def _waiting_bytes() -> int:
    """Of a pipe or socket. The imports are late, since most submits have a terminal."""
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
