"""The worker's own messages."""

import contextlib
import os
import time


def log(text: str) -> None:
    """One write, so that the lines of nodes which share a file do not mix."""
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} pq worker on {os.uname().nodename}: {text}\n"
    with contextlib.suppress(OSError):  # a closed terminal must not end tasks
        os.write(2, line.encode(errors="backslashreplace"))
