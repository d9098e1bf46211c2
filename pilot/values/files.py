"""The files of stored values: their names and hashes, and how one comes to be whole or absent."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator

from blake3 import blake3

from pilot.model.limits import MIB
from pilot.protocol.calls import StoredValue
from pilot.protocol.folder import draft_path, sync_folder
from pilot.values.folders import leases_in
from pilot.values.pickles import make_private_folder, open_private

DIGEST_BYTES = 32
PIECE_BYTES = MIB

_WORTH_A_SEARCH = 8 * MIB
_MOST_SEARCHED = 200  # leases

Progress = Callable[[str], object]  # told a path before each step that may block


class Damaged(OSError):
    def __init__(self, path: str) -> None:
        super().__init__(errno.EBADMSG, "it is damaged", path)


def _unwatched(path: str) -> None:
    pass


def path_of(root: str, value: StoredValue) -> str:
    return f"{root}/{value.lease}/{value.digest.hex()}"


def identify(lease: str, chunks: Iterable[bytes | memoryview]) -> StoredValue:
    hasher, size = blake3(), 0
    for chunk in chunks:
        hasher.update(chunk)
        size += len(chunk)
    return StoredValue(lease, hasher.digest(), size)


def pieces_of(path: str, progress: Progress = _unwatched) -> Iterator[memoryview]:
    """Each piece is overwritten by the next."""
    buffer = memoryview(bytearray(PIECE_BYTES))
    progress(path)
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            yield buffer[:size]
            progress(path)


def check(path: str, value: StoredValue, progress: Progress = _unwatched) -> None:
    if identify(value.lease, pieces_of(path, progress)) != value:
        raise Damaged(path)


def is_there(root: str, value: StoredValue) -> bool:
    try:
        return os.stat(path_of(root, value)).st_size == value.size
    except FileNotFoundError:
        return False


def make_folder(root: str, lease: str) -> str:
    for folder in root, f"{root}/{lease}":
        if make_private_folder(folder):
            sync_folder(os.path.dirname(folder))
    return folder


def write_draft(folder: str, chunks: Iterable[bytes | memoryview]) -> str:
    """Returns its path. Nothing is left if it fails."""
    draft = draft_path(folder)
    try:
        with open(open_private(draft), "wb") as file:
            file.writelines(chunks)
    except BaseException:
        remove(draft)
        raise
    return draft


def write_at(path: str, offset: int, data: bytes) -> None:
    with open(open_private(path), "wb") as file:
        file.seek(offset)
        file.write(data)


def keep(draft: str, root: str, lease: str, progress: Progress) -> StoredValue:
    """Commits a draft that another process has written, unless the lease has that value."""
    value = identify(lease, pieces_of(draft, progress))
    if not is_there(root, value):
        commit(draft, root, value)
    return value


def commit(draft: str, root: str, value: StoredValue) -> None:
    """Makes a draft in the lease's folder the value's file. `sync_folder` must follow."""
    descriptor = os.open(draft, os.O_WRONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    if is_there(root, value):  # on NFS, replacing it would break the reads of other hosts
        os.unlink(draft)
    else:
        os.replace(draft, path_of(root, value))


def link(root: str, value: StoredValue, other_lease: str) -> bool:
    """Shares another lease's file with the value's lease. False if that cannot be done."""
    other = value._replace(lease=other_lease)
    try:
        if not is_there(root, other):
            return False
        with contextlib.suppress(FileExistsError):
            os.link(path_of(root, other), path_of(root, value))
        return is_there(root, value)
    except OSError:
        return False


def link_from_any(root: str, value: StoredValue, progress: Progress = _unwatched) -> bool:
    """Like `link`, from whichever lease has a sound copy of a value that is worth the search."""
    if value.size >= _WORTH_A_SEARCH:
        for lease in leases_in(root)[:_MOST_SEARCHED]:
            with contextlib.suppress(OSError):
                check(path_of(root, value._replace(lease=lease)), value, progress)
                return link(root, value, lease)
    return False


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
