"""The worker's own messages."""

import contextlib
import os
import time


def log(text: str) -> None:
    """Prints a line to stderr in one write, so that nodes which share a log do not mix lines."""
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} pq worker on {os.uname().nodename}: {text}\n"
    with contextlib.suppress(OSError):  # a closed terminal must not end tasks
        os.write(2, line.encode(errors="backslashreplace"))
