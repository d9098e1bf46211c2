"""Reserves a TCP port for one task, as its `MASTER_PORT`."""

import errno
import random
import socket

# Below the kernel's ephemeral range, so that no outgoing connection takes the port meanwhile.
_RANGE = range(20_000, 29_500)
_TRIES = 100


class Port:
    """A free port. An abstract socket named after it keeps this host's other workers off it."""

    def __init__(self) -> None:
        for _ in range(_TRIES):
            self.number = random.choice(_RANGE)
            self._claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            try:
                self._claim.bind(f"\0pq-port-{self.number}")
                with socket.socket() as probe:
                    probe.bind(("", self.number))
                return
            except OSError:
                self._claim.close()
        raise OSError(errno.EADDRINUSE, "no port is free")

    def release(self) -> None:
        self._claim.close()
