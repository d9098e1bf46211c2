"""Values in pieces through the server, for hosts that lack its folder.

The server keeps no state between two operations, and each is safe to repeat. So a transfer goes on
where it was after a restart. `receive` is the server's end. At the other, a `Transfer` yields
operations, and is sent their answers or thrown their refusals.
"""

import contextlib
import errno
import os
import re
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from pilot.model.errors import Refused
from pilot.protocol.calls import StoredValue
from pilot.protocol.folder import sync_folder
from pilot.protocol.schema import Malformed, read
from pilot.values import files
from pilot.values.files import PIECE_BYTES, Progress

T = TypeVar("T")

READ, LOOK = _OF_VALUES = "read", "look"
WRITE, FINISH, PROBE, DISCARD = _OF_DRAFTS = "write", "finish", "probe", "discard"

_NAME = re.compile(r"\w[\w-]{0,127}", re.ASCII)
_MOST_UPLOADS = 3  # a crash of the server's host can lose pieces that were not yet synced


class Operation(NamedTuple):
    """Its answer is an errno or 0, and then a piece, a path, or whether the value is there."""

    kind: str
    value: StoredValue
    offset: int = 0
    upload: str = ""  # a name for the draft
    data: bytes = b""


Transfer = Generator[Operation, Any, T]


class ServerFileError(OSError):
    """What the server met in its own folder."""


def receive(root: str, operation: Any) -> tuple[int, bytes | bool]:
    try:
        asked = read(Operation, operation)
    except Malformed as error:
        raise Refused(f"A relayed value is malformed: {error}.") from None
    value = asked.value
    if not _NAME.fullmatch(value.lease) or len(value.digest) != files.DIGEST_BYTES:
        raise Refused("A relayed value has no valid lease or hash.")
    end = asked.offset + len(asked.data)
    if not 0 <= asked.offset <= end <= value.size < 2**62:
        raise Refused("A piece lies outside its relayed value.")
    is_of_draft = asked.kind in _OF_DRAFTS and _NAME.fullmatch(asked.upload)
    if not (is_of_draft or asked.kind in _OF_VALUES):
        raise Refused("A relayed value has no valid operation.")
    try:
        return 0, _carry_out(root, asked)
    except OSError as error:
        return error.errno or errno.EIO, False


def _carry_out(root: str, asked: Operation) -> bytes | bool:
    value = asked.value
    if asked.kind == READ:
        with open(files.path_of(root, value), "rb") as file:
            file.seek(asked.offset)
            return file.read(PIECE_BYTES)
    if asked.kind == LOOK:
        return files.is_there(root, value)
    folder = files.make_folder(root, value.lease)
    draft = f"{folder}/.draft-{asked.upload}"
    if asked.kind == PROBE:
        files.write_at(draft, 0, b"")
        return os.fsencode(root)
    try:
        if asked.kind == DISCARD or files.is_there(root, value):
            files.remove(draft)
        elif asked.kind == WRITE:
            files.write_at(draft, asked.offset, asked.data)
            return False
        else:
            files.check(draft, value)
            files.commit(draft, root, value)
    except OSError as error:
        files.remove(draft)
        if not isinstance(error, files.Damaged | FileNotFoundError):
            raise
        return False
    sync_folder(folder)
    return True


def shared_root(lease: str, progress: Progress) -> Transfer[str | None]:
    """The server's folder of values, if this host sees a new file there, and as its own."""
    value, name = StoredValue(lease, bytes(files.DIGEST_BYTES), 0), os.urandom(8).hex()
    root = os.fsdecode((yield from _ask(Operation(PROBE, value, 0, name))))
    progress(draft := f"{root}/{lease}/.draft-{name}")
    with contextlib.suppress(OSError):
        if os.stat(draft).st_uid == os.geteuid():
            os.unlink(draft)
            return root
    yield from _ask(Operation(DISCARD, value, 0, name))
    return None


def download(value: StoredValue, path: str, progress: Progress) -> Transfer[None]:
    """The caller removes the file if this fails."""
    for offset in range(0, value.size, PIECE_BYTES):
        piece = yield from _ask(Operation(READ, value, offset))
        progress(path)
        files.write_at(path, offset, piece)
    files.check(path, value, progress)


def upload(lease: str, path: str, progress: Progress) -> Transfer[StoredValue]:
    value = files.identify(lease, files.pieces_of(path, progress))
    if (yield from _ask(Operation(LOOK, value))):
        return value
    for _ in range(_MOST_UPLOADS):
        name = os.urandom(8).hex()
        for offset in range(0, value.size, PIECE_BYTES):
            progress(path)
            with open(path, "rb") as file:
                piece = os.pread(file.fileno(), PIECE_BYTES, offset)
            if (yield from _ask(Operation(WRITE, value, offset, name, piece))):
                return value
        if (yield from _ask(Operation(FINISH, value, 0, name))):
            return value
    raise files.Damaged(path)


def _ask(operation: Operation) -> Transfer[Any]:
    number, answer = yield operation
    if number:
        raise ServerFileError(number, os.strerror(number))
    return answer
