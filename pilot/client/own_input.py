"""What pq's own descriptors hold for a task, which a worker could not read there."""

import os
import re
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.units import format_size

T = TypeVar("T")

STANDARD = "-"
_STANDARD_NAMES = (STANDARD, "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
_OTHER_NAMES = re.compile(r"/dev/(tty|fd/\d+)|/proc/self/fd/\d+")  # as `<(command)` gives
_READS_COMMANDS = re.compile(r"(ba|da|k|z|t?c)?sh|i?python[\d.]*|R|julia")


def is_standard(path: object) -> bool:
    return path in _STANDARD_NAMES


def is_own(path: str) -> bool:
    """Whether `path` names a descriptor of this process, and so something else on a worker."""
    return is_standard(path) or bool(_OTHER_NAMES.fullmatch(path))


class OwnInput:
    """Gives each descriptor to one purpose, since a second reader would find it empty."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[str, Any]] = {}
        self._has_noted = False

    def read(self, purpose: str, path: str) -> bytes:
        data = self.read_with(purpose, path, lambda file: file.read(limits.INPUT_BYTES + 1))
        if len(data) > limits.INPUT_BYTES:
            most = format_size(limits.INPUT_BYTES)
            raise Refused(f"The input for {purpose} is over the limit of {most}.")
        return data

    def read_with(self, purpose: str, path: str, reader: Callable[[BinaryIO], T]) -> T:
        name = STANDARD if is_standard(path) else path
        if name not in self._read:
            self._read[name] = purpose, _read_once(purpose, name, reader)
        data: T
        first, data = self._read[name]
        if first != purpose:
            shown = "Standard input" if name == STANDARD else name
            raise Refused(f"{shown} is needed twice, for {first} and for {purpose}. Name a file.")
        return data

    def unread_note(self, words: Sequence[str] = ()) -> str | None:
        """At most one. It reads nothing, since a loop around pq may be reading the same input."""
        if self._has_noted or STANDARD in self._read:
            return None
        text = _why_input_is_missed(words)
        self._has_noted = text is not None
        return text


def _read_once(purpose: str, path: str, reader: Callable[[BinaryIO], T]) -> T:
    try:
        if path == STANDARD:
            return reader(sys.stdin.buffer)
        with open(path, "rb") as file:
            return reader(file)
    except (OSError, ValueError, AttributeError):
        raise Refused(f"The input for {purpose} cannot be read.") from None


def _why_input_is_missed(words: Sequence[str]) -> str | None:
    if has_data():
        return "The task does not get what waits on pq's standard input. For that, add `--stdin -`."
    if len(words) == 1 and _READS_COMMANDS.fullmatch(os.path.basename(words[0])):
        return f"A task's standard input is empty, so {words[0]} has nothing to do. See --stdin."
    return None


def has_data() -> bool:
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
