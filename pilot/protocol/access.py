"""Keys and addresses: all that a peer needs to reach the server."""

import json
import os
from typing import NamedTuple

from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.text import decode_text
from pilot.protocol.claims import standing_claim
from pilot.protocol.folder import Folder

_KEY_LENGTH = 40  # in Z85


class Access(NamedTuple):
    """The secret that admits a peer. Its keys last as long as the folder; the rest may change."""

    server_public: str
    client_public: str
    client_secret: str
    host: str
    addresses: tuple[str, ...]  # loopback first, if the server listens there
    port: int
    epoch: int

    def to_text(self) -> str:
        return json.dumps(self._asdict(), indent=2) + "\n"

    def reachable_addresses(self) -> tuple[str, ...]:
        """Loopback is tried only on the server's own host, or when there is nothing else."""
        if self.host == os.uname().nodename:
            return self.addresses
        return tuple(a for a in self.addresses if not is_loopback(a)) or self.addresses


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def read_access_file(path: str) -> Access:
    try:
        with open(path, "rb") as file:
            return parse_access(file.read(), path)
    except OSError as error:
        raise Refused(f"Cannot read the access file {path}: {error.strerror}.") from None


def parse_access(data: bytes, source: str) -> Access:
    try:
        fields = json.loads(decode_text(data))
        access = Access(*(fields[name] for name in Access._fields))
        if not _is_whole(access):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Refused(
            f"{source} is not an access file. Make one with `pq server access > FILE`."
        ) from None
    return access._replace(addresses=tuple(access.addresses))


def _is_whole(access: Access) -> bool:
    keys = (access.server_public, access.client_public, access.client_secret)
    return (
        all(isinstance(key, str) and len(key) == _KEY_LENGTH for key in keys)
        and isinstance(access.host, str)
        and isinstance(access.addresses, list | tuple)
        and bool(access.addresses)
        and all(isinstance(address, str) for address in access.addresses)
        and isinstance(access.port, int)
        and isinstance(access.epoch, int)
    )


class NoServer(ServerUnavailable):
    """There is certainly no server, so one may be started."""


class ServerStarting(ServerUnavailable):
    """A server has claimed the folder, and does not listen yet."""


def find_server(folder: Folder) -> Access:
    """How to reach the folder's server, which may or may not answer."""
    try:
        claim = standing_claim(folder)
    except OSError as error:
        raise Refused(f"Cannot read {folder.path}: {error.strerror}. Check PQ_DIR.") from None
    if claim is None:
        raise NoServer(f"No server runs for {folder.path}. Start one with `pq server start`.")
    if os.path.exists(folder.address):
        access = read_access_file(folder.address)
        if access.epoch >= claim.epoch:
            return access
    raise ServerStarting(
        f"A server on {claim.host} has claimed {folder.path} but does not listen. If it is gone "
        "for good, replace it with `pq server start --takeover`."
    )
