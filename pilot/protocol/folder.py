"""The layout of `$PQ_DIR`, and private files written whole or not at all."""

import contextlib
import os

from pilot.model.errors import Refused


class Folder:
    # Plain strings: pathlib would cost every command a few milliseconds.
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = os.fspath(path or os.environ.get("PQ_DIR") or "~/.pq")
        self.path = os.path.abspath(os.path.expanduser(chosen))
        self.queue_file = f"{self.path}/queues.yaml"
        self.keys = f"{self.path}/keys.json"
        self.address = f"{self.path}/server.json"
        self.claims = f"{self.path}/claims"
        self.farewells = f"{self.path}/farewells"
        self.receipt = f"{self.path}/receipt"
        self.reserve = f"{self.path}/reserve"
        self.values = f"{self.path}/values"
        self.log = f"{self.path}/server.log"

    def create(self) -> None:
        """Make the folder if need be, and close it to other users."""
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            found = os.stat(self.path)
            if found.st_uid != os.geteuid():
                raise Refused(f"{self.path} belongs to another user. Set PQ_DIR to your own.")
            if found.st_mode & 0o077:
                os.chmod(self.path, 0o700)
            for inner in (self.claims, self.farewells):
                os.makedirs(inner, 0o700, exist_ok=True)
        except OSError as error:
            raise Refused(
                f"Cannot use {self.path}: {error.strerror}. Set PQ_DIR to a folder you can write."
            ) from None


def draft_path(folder: str) -> str:
    """A new name in `folder`, for a file that does not count yet."""
    return f"{folder}/.draft-{os.urandom(8).hex()}"


def write_private(path: str, data: bytes, *, replace: bool = True) -> None:
    """Without `replace`, raises `FileExistsError` if another process was first, also on NFS."""
    folder = os.path.dirname(path)
    draft = draft_path(folder)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            os.replace(draft, path)
        else:
            _link(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    sync_folder(folder)


def _link(draft: str, path: str) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        # NFS reports this for a repeated request whose first copy succeeded.
        if os.stat(draft).st_nlink != 2:
            raise


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
