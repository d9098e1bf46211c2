"""A worker's own folder on its node, for host files, the launch agent and `--tmpdir`."""

import contextlib
import errno
import glob
import os
import re
import shutil
import tempfile

from pilot.model.errors import Refused
from pilot.model.units import parse_size

# Launchers split paths at spaces, colons and commas, and a socket's path holds 107 bytes.
_PLAIN = re.compile(r"[\w./+-]{1,60}", re.ASCII)
_PLACES_FOR_A_LINK = ("/tmp", "/dev/shm", "/var/tmp")
_NETWORKED = re.compile(r"nfs\d?|lustre|gpfs|beegfs|ceph|panfs|wekafs|dvs|cifs|smb3|9p|fuse(\..*)?")
_LOCAL_PART = "local"
_CACHE_VARIABLE = "PQ_VALUE_CACHE"


def make_scratch(name: str = "") -> str:
    """Makes the folder in `$TMPDIR`. Returns its path, or a link to it if the path is not plain."""
    folder = os.path.abspath(tempfile.mkdtemp(prefix=f"pq-{name}"))
    if not _PLAIN.fullmatch(folder):
        for place in _PLACES_FOR_A_LINK:
            link = f"{place}/pq-{name}{os.urandom(6).hex()}"
            with contextlib.suppress(OSError):
                os.symlink(folder, link)
                return link
    return folder


class OwnFolder:
    """A /tmp cleaner may remove the scratch folder, and then anyone may take its name."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._owner = self._present_owner()

    def restore(self) -> None:
        """Makes it again if it is gone. Raises `OSError` if it is no longer ours."""
        if not os.path.isdir(self.path):
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.realpath(self.path), 0o700)
        if self._present_owner() != self._owner:
            raise OSError(errno.EPERM, "its folder now belongs to another user")

    def _present_owner(self) -> tuple[int, int]:
        return os.lstat(self.path).st_uid, os.stat(self.path).st_uid


def room_for_values(scratch: str, mem: int) -> int:
    """The bound of the worker's cache of values. In a tmpfs they take the tasks' memory."""
    if given := os.environ.get(_CACHE_VARIABLE):
        try:
            return parse_size(given)
        except Refused as error:
            raise Refused(f"{_CACHE_VARIABLE}: {error}") from None
    room = shutil.disk_usage(scratch).free // 4
    return min(room, mem // 10) if "tmpfs" in _kinds(scratch) else room


def make_local_folder(scratch: str) -> str:
    """A folder for what the worker's loop reads, which is on this node even if `scratch` is not."""
    path = f"{scratch}/{_LOCAL_PART}"
    for place in _PLACES_FOR_A_LINK if _is_networked(scratch) else ():
        with contextlib.suppress(OSError):
            if not _is_networked(place):
                folder = tempfile.mkdtemp(prefix="pq-", dir=place)
                os.symlink(folder, path)
                return folder
    os.mkdir(path)
    return path


def _is_networked(folder: str) -> bool:
    return any(map(_NETWORKED.fullmatch, _kinds(folder)))


def _kinds(folder: str) -> list[str]:
    """The types of the mounts of its file system."""
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as file:
        return [line.partition(" - ")[2].split()[0] for line in file if line.split()[2] == number]


def remove_scratches(name: str) -> None:
    """Removes all that `make_scratch` has made with this name."""
    for place in {tempfile.gettempdir(), *_PLACES_FOR_A_LINK}:
        for path in glob.glob(f"{glob.escape(place)}/pq-{name}*"):
            remove_scratch(path)


def remove_scratch(path: str) -> None:
    with contextlib.suppress(OSError):
        if os.lstat(path).st_uid == os.geteuid():  # once it is removed, anyone may take its name
            if os.path.islink(local := f"{path}/{_LOCAL_PART}"):
                remove_scratch(os.readlink(local))
            remove_tree(os.path.realpath(path))
            os.unlink(path)


def remove_tree(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if not os.path.isdir(path) or os.path.islink(path):
        return
    # The task has made some of it read-only.
    with contextlib.suppress(OSError):
        os.chmod(path, 0o700)
    for folder, inner, _ in os.walk(path):
        for name in inner:
            if not os.path.islink(f"{folder}/{name}"):
                with contextlib.suppress(OSError):
                    os.chmod(f"{folder}/{name}", 0o700)
    shutil.rmtree(path, ignore_errors=True)
