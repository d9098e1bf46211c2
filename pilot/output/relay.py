"""The server's end of the relay: it writes output for workers that cannot do so themselves.

It keeps no state, and every request may be repeated, so a restart loses nothing.
"""

import os
from typing import Any, NamedTuple

from pilot.model.errors import Refused
from pilot.output.plain import Mode, open_plain, write_all
from pilot.protocol.schema import Malformed, read

LOOK, OPEN, WRITE = "look", "open", "write"
ANYWHERE = -1  # as the offset in a file that several tasks append to


class FileOperation(NamedTuple):
    action: str
    path: str
    mode: int = 0  # to open
    inode: int = 0  # to write: what opening answered, or 0 for any
    offset: int = 0
    data: bytes = b""
    umask: int = 0  # to open


def receive(value: Any) -> list[Any]:
    """Performs a worker's `FileOperation`s. The answer to each is an error in words, or else

    - to look: the folder's `fingerprint`;
    - to open: the file's inode and size;
    - to write: None.
    """
    try:
        return [_answer(request) for request in read(tuple[FileOperation, ...], value)]
    except (Malformed, ValueError) as error:
        raise Refused(f"Not a worker's output: {error}.") from None


def paths(value: Any) -> frozenset[str]:
    """Those that `receive` would touch."""
    try:
        return frozenset(request.path for request in read(tuple[FileOperation, ...], value))
    except (Malformed, ValueError):
        return frozenset()


def fingerprint(folder: str) -> tuple[int, int] | None:
    """A value that is equal on two hosts only if they share the folder. None if it is missing."""
    try:
        found = os.stat(folder)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def _answer(request: FileOperation) -> object:
    try:
        if request.action == LOOK:
            return fingerprint(request.path)
        if request.action == OPEN:
            return _open(request)
        if request.action == WRITE:
            _write(request)
            return None
    except OSError as error:
        return error.strerror or str(error)
    raise Malformed(f"unknown action {request.action!r}")


def _open(request: FileOperation) -> tuple[int, int]:
    descriptor = open_plain(request.path, Mode(request.mode), request.umask)
    try:
        found = os.fstat(descriptor)
        return found.st_ino, found.st_size
    finally:
        os.close(descriptor)


def _write(request: FileOperation) -> None:
    descriptor = open_plain(request.path, Mode.APPEND)
    try:
        found = os.fstat(descriptor)
        if request.offset == ANYWHERE:
            write_all(descriptor, request.data)
        elif request.inode in (0, found.st_ino) and found.st_size >= request.offset:
            write_all(descriptor, request.data[found.st_size - request.offset :])
        # Otherwise a later attempt has replaced the file, and this output is dropped.
    finally:
        os.close(descriptor)
