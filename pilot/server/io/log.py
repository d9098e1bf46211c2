"""The server's log, on standard error. Neither a full disk nor a flood of one line harms it."""

import contextlib
import os
import time
import traceback

_QUIET = 60.0  # seconds in which a line is not repeated
_MOST_LINES = 100  # in that time
_recent: dict[str, float] = {}


def log(text: str) -> None:
    now = time.monotonic()
    for old in [line for line, when in list(_recent.items()) if now - when > _QUIET]:
        _recent.pop(old, None)
    if text not in _recent and len(_recent) < _MOST_LINES:
        _recent[text] = now
        with contextlib.suppress(OSError):
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
            os.write(2, line.encode(errors="backslashreplace"))


def log_exception(error: BaseException) -> None:
    log("A fault in pq:\n" + "".join(traceback.format_exception(error)).rstrip())
