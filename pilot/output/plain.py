"""Opens a task's own output file for an attempt."""

import contextlib
import os
import select
import stat
from collections.abc import Callable
from enum import IntEnum

# Without O_NONBLOCK, a named pipe that nobody reads would hold up the worker.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


class Mode(IntEnum):
    FRESH = 0
    APPEND = 1
    # Append to a copy that takes the file's place. Whoever still writes to the original, such as
    # an attempt on a worker that was cut off, then writes to a file without a name.
    FENCE = 2


def mode_for(
    pattern: str, shared: bool, attempt: int, overlap: bool, open_mode: str | None = None
) -> Mode:
    """`open_mode` is a batch script's wish for every attempt."""
    if open_mode == "truncate":
        return Mode.FRESH
    if shared or open_mode == "append":
        return Mode.APPEND
    if attempt == 1 or "{attempt}" in pattern:
        return Mode.FRESH
    return Mode.FENCE if overlap else Mode.APPEND


def open_plain(
    path: str, mode: Mode, umask: int = 0, check: Callable[[str], object] = lambda _: None
) -> int:
    """Opens `path` for appending, and returns the descriptor. Missing folders are made.

    `umask` applies to a new file on top of this process's own. `check` is called before each
    step, and may raise: an attempt that was given up while it hung must not empty a later one's.
    """
    if mode == Mode.FENCE:
        _replace_by_copy(os.path.realpath(path), check)
    check(path)
    try:
        descriptor = os.open(path, _FLAGS, 0o666 & ~umask)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, _FLAGS, 0o666 & ~umask)
    try:
        check(path)
        found = os.fstat(descriptor)
        if mode == Mode.FRESH and found.st_size and stat.S_ISREG(found.st_mode):
            os.ftruncate(descriptor, 0)
        os.set_blocking(descriptor, True)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def reopen_plain(path: str, known: os.stat_result) -> int | None:
    """None if another file has taken the place of the `known` one, such as a later attempt's."""
    descriptor = os.open(path, _FLAGS & ~os.O_CREAT)
    if not os.path.samestat(os.fstat(descriptor), known):
        os.close(descriptor)
        return None
    os.set_blocking(descriptor, True)
    return descriptor


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _replace_by_copy(path: str, check: Callable[[str], object]) -> None:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return
    if not stat.S_ISREG(found.st_mode):
        return
    draft = f"{os.path.dirname(path)}/.pq-{os.urandom(8).hex()}"
    try:
        with open(path, "rb") as old, open(draft, "xb") as new:
            os.fchmod(new.fileno(), stat.S_IMODE(found.st_mode))
            left = os.fstat(old.fileno()).st_size  # it may go on growing
            while left and (block := old.read(min(left, 1 << 20))):
                left -= new.write(block)
                check(path)
        check(path)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
