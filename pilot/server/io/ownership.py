"""One server per folder: claiming it, opening its store, and noticing a successor.

A successor claims first and copies the store afterwards; a server commits first and looks for a
successor afterwards. So whatever a server has acknowledged is in the successor's copy.
"""

import contextlib
import errno
import json
import os
import time
from typing import NamedTuple

import zmq

from pilot.model.errors import Refused
from pilot.protocol.access import Access, read_access_file
from pilot.protocol.claims import Claim, claim_path, is_over, latest_claim, read_claim, release_path
from pilot.protocol.folder import Folder, write_private
from pilot.server.store import files
from pilot.server.store.receipt import Receipt, check_log

_KEY_NAMES = ("server_public", "server_secret", "client_public", "client_secret")
_DELETION_PATIENCE = 3.0  # seconds; `rm -r` may reach the claims before the store
_DELETION_MOMENT = 1.0


class _OpenStore(NamedTuple):
    path: str  # without symbolic links
    inode: int
    device: int  # of its folder


class Ownership:
    def __init__(self, folder: Folder, claim: Claim) -> None:
        self.folder = folder
        self.claim = claim
        self._text = json.dumps(claim._asdict()).encode()
        self._store: _OpenStore | None = None
        self._was_deleted = False  # the store, which was then written anew

    @classmethod
    def take(cls, folder: Folder, takeover: bool) -> "Ownership | None":
        """None if another server holds the folder, or has just been quicker."""
        latest = latest_claim(folder)
        if latest and not takeover and not is_over(folder, latest):
            return None
        # Workers ignore an epoch below one that they have seen. The address file remembers the
        # last one, in case the claims were deleted.
        last = last_address(folder)
        claim = Claim.of_this_process(
            max(latest.epoch if latest else 0, last.epoch if last else 0) + 1
        )
        if latest_claim(folder) != latest:
            return None
        ownership = cls(folder, claim)
        try:
            write_private(claim_path(folder, claim.epoch), ownership._text, replace=False)
        except FileExistsError:
            return None
        return None if ownership.is_superseded() else ownership

    def is_superseded(self) -> bool:
        """True if another server has the folder, or it is gone. Waits out file system errors."""
        while True:
            try:
                names = os.listdir(self.folder.claims)
                # A folder that was deleted and made anew may have a claim of the same epoch.
                is_ours = self._has_own_claim()
            except (FileNotFoundError, NotADirectoryError):
                return True
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    return self._looks_superseded()
                time.sleep(1)
            else:
                epochs = (int(name) for name in names if name.isdigit())
                return not is_ours or max(epochs, default=0) != self.claim.epoch

    def _has_own_claim(self) -> bool:
        """Every commit waits for this, so it parses nothing unless the bytes differ."""
        descriptor = os.open(claim_path(self.folder, self.claim.epoch), os.O_RDONLY)
        try:
            text = os.read(descriptor, len(self._text) + 1)
        finally:
            os.close(descriptor)
        return text == self._text or read_claim(self.folder, self.claim.epoch) == self.claim

    def _looks_superseded(self) -> bool:
        """Needs no descriptor. A successor claims the next epoch, and then removes this claim."""
        ours, following = (claim_path(self.folder, self.claim.epoch + n) for n in (0, 1))
        return os.path.exists(following) or not os.path.exists(ours)

    def store_path(self, given: Receipt) -> str | None:
        """A store that no earlier server can still write to; None if this one is superseded."""
        earlier = [
            epoch
            for epoch in map(int, filter(str.isdigit, os.listdir(self.folder.claims)))
            if epoch < self.claim.epoch
        ]
        claims = filter(None, (read_claim(self.folder, epoch) for epoch in earlier))
        is_contested = any(not is_over(self.folder, claim) for claim in claims)
        while not self.is_superseded():
            path = files.to_start_on(self.folder)
            try:
                if path is None:
                    path = files.create(self.folder)
                elif is_contested:
                    path = files.move_to_copy(self.folder, path, given)
                else:
                    check_log(path, given)
            except FileExistsError:
                continue
            for epoch in earlier:
                for old in (claim_path(self.folder, epoch), release_path(self.folder, epoch)):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(old)
            self.note_store(path)
            return path
        return None

    def note_store(self, path: str) -> None:
        self._was_deleted = self._store is not None
        device = os.stat(self.folder.path).st_dev
        self._store = _OpenStore(os.path.realpath(path), os.stat(path).st_ino, device)

    def outlasts_deletion(self) -> bool:
        """Whether the folder is still this server's once `rm -r` would have done its work."""
        deadline = time.monotonic() + _DELETION_MOMENT
        while not self.is_superseded():
            if time.monotonic() >= deadline:
                return True
            time.sleep(0.1)
        return False

    def is_store_deleted(self) -> bool:
        """For a superseded server: whether its store is gone, so that no server can go on with it.

        In doubt it is False, since the answer decides whether allocations are canceled.
        """
        assert self._store
        deadline = time.monotonic() + _DELETION_PATIENCE
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                # A slow `rm -r` passes over a store that was written after it had begun.
                is_gone = _is_deleted(self._store) or (
                    self._was_deleted and not os.path.exists(self.folder.keys)
                )
                latest = latest_claim(self.folder)  # second, as a successor claims before it copies
                if latest and latest.epoch > self.claim.epoch:
                    break
                if is_gone:
                    return True
                time.sleep(0.1)
        return False

    def publish(self, access: Access) -> None:
        write_private(self.folder.address, access.to_text().encode())

    def release(self) -> None:
        """Gives up the claim, by making an empty file: even a full disk tends to allow that."""
        with contextlib.suppress(OSError):
            os.close(os.open(release_path(self.folder, self.claim.epoch), os.O_CREAT, 0o600))


def read_keys(folder: Folder) -> dict[str, str]:
    """The folder's two key pairs, which are made at the first start."""
    path = folder.keys
    if not os.path.exists(path):
        fresh = (key.decode() for _ in range(2) for key in zmq.curve_keypair())
        with contextlib.suppress(FileExistsError):
            text = json.dumps(dict(zip(_KEY_NAMES, fresh, strict=True)))
            write_private(path, text.encode(), replace=False)
    try:
        with open(path, "rb") as file:
            stored = json.load(file)
        keys = {name: stored[name] for name in _KEY_NAMES}
        for side in ("server", "client"):
            secret, public = keys[f"{side}_secret"], keys[f"{side}_public"]
            if len(secret) != 40 or zmq.curve_public(secret.encode()).decode() != public:
                raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, zmq.ZMQError):
        raise Refused(
            f"{path} is damaged. Delete it to get new keys; access files must be made anew."
        ) from None
    return keys


def last_address(folder: Folder) -> Access | None:
    try:
        return read_access_file(folder.address)
    except Refused:
        return None


def _is_deleted(store: _OpenStore) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.stat(store.path).st_ino != store.inode
    place = store.path
    while not os.path.exists(place):
        place = os.path.dirname(place)
    return os.stat(place).st_dev == store.device  # or else its file system is only unmounted
