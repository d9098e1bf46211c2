"""Which queue file a folder's server uses."""

import os
import stat

from pilot.model import limits
from pilot.model.config import Config
from pilot.model.errors import Refused
from pilot.model.text import decode_text
from pilot.protocol.folder import Folder, write_private
from pilot.queuefile.implicit import implicit_config
from pilot.queuefile.parse import parse_config

_POINTER = "queue-file-path"
_KEPT_TEXT = "loaded-queues.yaml"


def read_queue_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            # Enough for `parse_config` to see that it is too long, in any encoding.
            return decode_text(file.read(4 * limits.QUEUE_FILE_BYTES + 8))
    except FileNotFoundError:
        raise Refused(f"There is no queue file {path}. Name one, or run `pq init`.") from None
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. Name a readable file.") from None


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
    try:
        return stat.S_ISREG(os.stat(path).st_mode) and not path.startswith(("/dev/fd", "/dev/std"))
    except OSError:
        return False


def load_config(folder: Folder) -> Config:
    path = queue_file_path(folder)
    if os.path.lexists(path):
        return parse_config(read_queue_file(path), path)
    if path == folder.queue_file:
        return implicit_config()
    raise Refused(
        f"The queue file last loaded, {path}, is gone. "
        "Put it back, or name another with `pq alloc load FILE`."
    )
