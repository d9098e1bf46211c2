"""Which queue file a folder's server uses."""

import os
import stat
import threading
from collections.abc import Callable
from typing import TypeVar

from pilot.model import limits
from pilot.model.config import Config
from pilot.model.errors import Refused
from pilot.model.text import decode_text
from pilot.protocol.folder import Folder, write_private
from pilot.queuefile.implicit import implicit_config
from pilot.queuefile.parse import parse_config

T = TypeVar("T")

_READ_PATIENCE = 10.0
_LOOK_PATIENCE = 0.5  # a server's loop waits this long
_POINTER = "queue-file-path"
_KEPT_TEXT = "loaded-queues.yaml"


def read_queue_file(path: str, awaits_pipe: bool = True) -> str:
    """Gives up on a file that hangs. With `awaits_pipe`, a pipe may take any time."""
    try:
        if awaits_pipe and not stat.S_ISREG(_promptly(os.stat, path).st_mode):
            return _read(path)
        return _promptly(_read, path)
    except FileNotFoundError:
        raise Refused(f"There is no queue file {path}. Name one, or run `pq init`.") from None
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. Name a readable file.") from None


def _read(path: str) -> str:
    with open(path, "rb") as file:
        # Enough for `parse_config` to see that it is too long, in any encoding.
        return decode_text(file.read(4 * limits.QUEUE_FILE_BYTES + 8))


def _promptly(use: Callable[[str], T], path: str, seconds: float = _READ_PATIENCE) -> T:
    """`use(path)`, or `Refused` if that hangs. Its thread is then left behind."""
    values: list[T] = []
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            values.append(use(path))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no thread is to be had
        return use(path)
    thread.join(seconds)
    if errors:
        raise errors[0]
    if not values:
        raise Refused(
            f"The queue file {path} gave no answer within {seconds:g}s. Check its file system, "
            "or name another with `pq alloc load FILE`."
        )
    return values[0]


def queue_file_path(folder: Folder) -> str:
    """The path of the file last loaded, else of `queues.yaml`. It may not exist."""
    try:
        with open(f"{folder.path}/{_POINTER}", "rb") as file:
            return os.path.join(folder.path, os.fsdecode(file.read()))
    except (FileNotFoundError, NotADirectoryError):
        return folder.queue_file


def remember(folder: Folder, text: str, path: str | None) -> None:
    """Makes later servers use this queue file. Text without a lasting file is saved first."""
    if path is None or not _lasts(path):
        path = f"{folder.path}/{_KEPT_TEXT}"
        write_private(path, text.encode())
    # Relative within the folder, so that the folder can be moved.
    path = os.path.abspath(path).removeprefix(f"{folder.path}/")
    write_private(f"{folder.path}/{_POINTER}", os.fsencode(path))


def _lasts(path: str) -> bool:
    """True for a regular file. False for a pipe, such as /dev/stdin or the shell's `<(...)`."""
    if path.startswith(("/dev/fd", "/dev/std")):
        return False
    try:
        return stat.S_ISREG(_promptly(os.stat, path, _LOOK_PATIENCE).st_mode)
    except Refused:  # only a file system hangs
        return True
    except OSError:
        return False


def load_config(folder: Folder) -> Config:
    path = queue_file_path(folder)
    if _promptly(os.path.lexists, path):
        return parse_config(read_queue_file(path, awaits_pipe=False), path)
    if path == folder.queue_file:
        return implicit_config()
    raise Refused(
        f"The queue file last loaded, {path}, is gone. "
        "Put it back, or name another with `pq alloc load FILE`."
    )
