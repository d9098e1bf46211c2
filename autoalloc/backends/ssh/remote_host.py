"""A `Host` that is reached over SSH, and shares no folder with the server."""

import asyncio
import contextlib
import hashlib
import json
import math
from collections.abc import Mapping, Sequence

from autoalloc.backends.base import BackendError, Home, Order
from autoalloc.backends.host import COMMAND_TIMEOUT, LOG_TAIL_BYTES, Completed, Place
from autoalloc.backends.ssh.connection import SshConnection
from autoalloc.backends.ssh.link import Entrance
from autoalloc.backends.ssh.login_shell import LoginShell
from autoalloc.backends.ssh.tunnel import Tunnel

_ACCESS = "access.json"
_SLOW_LOGIN = 15.0

_WHERE = """\
in_login_shell 'cd && printf "%s\\0" "$(uname -n)" && realpath -msz -- "${PQ_DIR:-.pq}/remote"'
"""

# Runs a command in a login shell, as sites put the batch commands on that one's PATH. `timeout`
# keeps it from taking effect long after the server has given up on it.
_RUN = """\
printf %s "$input" | in_login_shell '
    unset "${!SQUEUE_@}" "${!SCANCEL_@}" "${!PQ_@}"
    PATH=${PATH//pq-as-slurm/pq-as-slurm-off} # in case a login file has put the stand-ins first
    type -P -- "$2" >/dev/null || { echo "$2: command not found on $HOSTNAME" >&2; exit 127; }
    exec timeout -s KILL "$1" env "${@:3}"' "$@"
"""

_WRITE = """\
umask 077
for path; do
    mkdir -p -- "${path%/*}" && printf %s "$input" >"$path.$$" && mv -f -- "$path.$$" "$path" ||
        exit
done
"""
_READ = f'[[ ! -e $1 ]] || tail -c {LOG_TAIL_BYTES} -- "$1"'
_READ_FIRST = 'for path; do cat -- "$path" 2>/dev/null && break; done; true'


class RemoteHost:
    """Keeps a tunnel open, and access files current, for the orders that it serves."""

    def __init__(
        self, destination: str, home: Home, *, for_other_nodes: bool, ssh_command: str | None = None
    ) -> None:
        """`for_other_nodes` is true for a login node, whose workers run on other machines."""
        self.connection = SshConnection(destination, ssh_command)
        self.login_shell = LoginShell(self.connection)
        self.node_name: str | None = None  # what the host calls itself
        self._home = home
        self._base: str | None = None
        # Each machine of a pool gets a folder of its own, as they may share their home folders.
        digest = hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:8]
        self._suffix = "" if for_other_nodes else f".{digest}"
        self._served: dict[str, Order] = {}
        self._published: dict[str, Entrance] = {}
        self._publishing = asyncio.Lock()
        self._tunnel = Tunnel(
            self.connection, for_other_nodes, home.address, self._last_port, self._publish
        )

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        arguments = [str(math.ceil(timeout)), argv[0], *variables, *argv]
        return await self.login_shell.run(_RUN, arguments, stdin, timeout + _SLOW_LOGIN)

    def place(self, order: Order) -> Place:
        folder = f"{self._base or '~/.pq/remote'}/{order.token}{self._suffix}"
        return Place(folder, folder, self._home.pq_command, f"{folder}/{_ACCESS}")

    async def locate(self, order: Order) -> Place:
        """The order's real place. Unlike `place`, this asks the host if need be."""
        await self.introduce()
        return self.place(order)

    async def introduce(self) -> None:
        """Learns the host's name, and where pq may keep files there."""
        if self._base is None:
            done = await self.login_shell.run(_WHERE)
            name, base, *_ = *done.stdout.split("\0")[:-1], "", ""
            if done.code or not base.startswith("/"):
                raise BackendError(f"On {self.connection.name}: {done.message}")
            self.node_name, self._base = name, base

    async def prepare(self, order: Order) -> Place:
        self._served[order.token] = order
        await self._publish(await self._tunnel.entrance())
        return await self.locate(order)

    async def write(self, order: Order, name: str, text: str) -> None:
        await self.connection.output(_WRITE, [f"{(await self.locate(order)).folder}/{name}"], text)

    async def read(self, order: Order, name: str) -> str:
        return await self.connection.output(_READ, [f"{(await self.locate(order)).folder}/{name}"])

    async def remove(self, order: Order) -> None:
        self.release(order)
        await self.connection.output('rm -rf -- "$1"', [(await self.locate(order)).folder])

    async def close(self) -> None:
        self._tunnel.close()
        self.connection.close()

    async def serve(self, orders: Sequence[Order]) -> None:
        """Keeps the tunnel open for these orders, as after a restart. Does not wait for it."""
        for order in orders:
            self._served[order.token] = order
            self._tunnel.open()
        if entrance := self._tunnel.current:
            with contextlib.suppress(BackendError):
                await self._publish(entrance)

    def release(self, order: Order) -> None:
        """Stops serving an order, and closes the tunnel if it was the last."""
        self._served.pop(order.token, None)
        self._published.pop(order.token, None)
        if not self._served:
            self._tunnel.close()

    async def retire(self, order: Order) -> None:
        """Releases an order that has ended, and removes its access file. Its log stays."""
        self.release(order)
        async with self._publishing:
            with contextlib.suppress(BackendError):
                await self.connection.run('rm -f -- "$1"', await self._access_files([order]))

    async def _access_files(self, orders: Sequence[Order]) -> list[str]:
        return [f"{(await self.locate(order)).folder}/{_ACCESS}" for order in orders]

    async def _last_port(self) -> int:
        """The relay's earlier port, or 0. Workers reconnect soonest if it is used again."""
        files = await self._access_files([*self._served.values()])
        try:
            return int(json.loads(await self.connection.output(_READ_FIRST, files))["port"])
        except (ValueError, KeyError, TypeError):
            return 0

    async def _publish(self, entrance: Entrance) -> None:
        """Writes the tunnel's entrance into each access file that does not have it yet."""
        async with self._publishing:
            stale = [o for o in self._served.values() if self._published.get(o.token) != entrance]
            if stale:
                text = self._home.access(entrance.addresses, entrance.port)
                await self.connection.output(_WRITE, await self._access_files(stale), text)
                self._published |= {o.token: entrance for o in stale if o.token in self._served}
