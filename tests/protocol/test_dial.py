"""Finding the server among its addresses."""

import contextlib

from pilot.protocol import connection
from pilot.protocol.access import find_server
from pilot.protocol.folder import Folder


def test_more_addresses_than_sockets_are_no_obstacle(pq, monkeypatch):
    pq("server", "start")
    access = find_server(Folder(pq.dir))
    others = (f"127.1.{number // 250}.{number % 250 + 1}" for number in range(2000))
    access = access._replace(addresses=("127.0.0.2", "127.0.0.1", *others))
    monkeypatch.setattr(connection, "is_loopback", lambda _: False)  # as from another host
    monkeypatch.setattr(connection, "_HEAD_START", 60)
    with contextlib.closing(connection.dial(access, 60)) as link:
        assert link.info["version"]
