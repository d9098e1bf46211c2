"""The way from a far host back to the server: a forwarded port, and `relay.py` in front of it."""

import asyncio
import contextlib
import json
import logging
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import asyncssh

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import COMMAND_TIMEOUT
from autoalloc.backends.ssh import relay
from autoalloc.backends.ssh.connection import SshConnection, after_mark
from autoalloc.backends.ssh.login import Denied, cause

_log = logging.getLogger(__name__)

_RELAY_SOURCE = Path(relay.__file__).read_text()  # now, as an upgrade may replace the file
_HEARTBEAT = relay.SILENCE / 5
_LONGEST_PAUSE = 10.0
_PAUSE_IF_DENIED = 300.0  # hosts ban an address after a few failed logins

# The source travels in a variable, so that `ps` shows administrators a short, telling line.
_START_RELAY = """\
for python in /usr/bin/python3 /usr/libexec/platform-python python3 "$1"; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null </dev/null &&
        PQ_RELAY=$input exec "$python" -Ic 'import os; exec(os.environ["PQ_RELAY"])' "${@:2}"
done
echo "python3 is missing" >&2
"""


class Entrance(NamedTuple):
    """The addresses and port on the far host to which workers connect."""

    addresses: list[str]
    port: int


class Tunnel:
    """A tunnel to one host. Between `open` and `close`, it is rebuilt whenever it breaks."""

    def __init__(
        self,
        connection: SshConnection,
        listen_on: str,
        server: tuple[str, int],
        last_port: Callable[[], Awaitable[int]],
        on_built: Callable[[Entrance], Awaitable[None]],
    ) -> None:
        self._connection = connection
        self._listen_on = listen_on
        self._server = server
        self._last_port = last_port
        self._on_built = on_built
        self._keeper: asyncio.Task[None] | None = None
        self._attempt: asyncio.Future[Entrance | BackendError] | None = None
        self._hurry = asyncio.Event()

    def open(self) -> None:
        if self._keeper is None:
            self._attempt = asyncio.get_running_loop().create_future()
            self._keeper = asyncio.create_task(self._keep())

    @property
    def current(self) -> Entrance | None:
        """The entrance, if the tunnel is up at this moment."""
        result = self._attempt.result() if self._attempt and self._attempt.done() else None
        return result if isinstance(result, Entrance) else None

    async def entrance(self) -> Entrance:
        """Opens the tunnel and returns its entrance. If it is down, tries once more first."""
        self.open()
        assert self._attempt is not None
        self._hurry.set()
        result = await asyncio.shield(self._attempt)
        if isinstance(result, BackendError):
            raise result
        return result

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
            self._keeper = None
            self._fail(BackendError(f"The tunnel to {self._connection.name} was closed."))

    def _fail(self, error: BackendError) -> None:
        if self._attempt is not None and not self._attempt.done():
            self._attempt.set_result(error)
        self._attempt = asyncio.get_running_loop().create_future()

    async def _keep(self) -> None:
        failures = 0
        while True:
            try:
                with contextlib.ExitStack() as parts:
                    process = await asyncio.wait_for(self._build(parts), COMMAND_TIMEOUT)
                    failures = 0
                    await _beat(process)
                raise BackendError(f"The tunnel to {self._connection.name} broke.")
            except BackendError as error:
                failure = error
            except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
                failure = BackendError(f"No tunnel to {self._connection.name}: {cause(error)}")
            if failures < 2:
                _log.warning("%s", failure)
            self._fail(failure)
            self._hurry.clear()
            pause = min(0.5 * 2 ** min(failures, 10), _LONGEST_PAUSE)
            failures += 1
            with contextlib.suppress(asyncio.TimeoutError):
                denied = isinstance(failure, Denied)
                await asyncio.wait_for(self._hurry.wait(), _PAUSE_IF_DENIED if denied else pause)

    async def _build(self, parts: contextlib.ExitStack) -> asyncssh.SSHClientProcess[bytes]:
        ssh = await self._connection.connect()
        try:
            forward = await ssh.forward_remote_port("127.0.0.1", 0, *self._server)
        except asyncssh.ChannelListenError:
            if ssh.is_closed():
                raise OSError("the connection broke") from None
            raise Denied(
                f"{self._connection.name} does not allow port forwarding "
                "(sshd's AllowTcpForwarding), through which workers reach the server. "
                "Run the server there instead."
            ) from None
        parts.callback(forward.close)
        arguments = [sys.executable, forward.get_port(), await self._last_port(), self._listen_on]
        process = await self._connection.start(_START_RELAY, [*map(str, arguments)], _RELAY_SOURCE)
        parts.callback(process.close)
        entrance = await self._read_entrance(process)
        await self._on_built(entrance)
        assert self._attempt is not None
        self._attempt.set_result(entrance)
        return process

    async def _read_entrance(self, process: asyncssh.SSHClientProcess[bytes]) -> Entrance:
        while line := await process.stdout.readline():
            with contextlib.suppress(ValueError, TypeError):  # from a start-up file
                return Entrance(**json.loads(line))
        said = after_mark((await process.stderr.read()).decode(errors="replace")).strip()
        raise BackendError(
            f"Cannot start the relay on {self._connection.name}: {said or 'no answer'}"
        )


async def _beat(process: asyncssh.SSHClientProcess[bytes]) -> None:
    """Sends the relay heartbeats, until it or the connection ends."""
    ended = asyncio.ensure_future(process.channel.wait_closed())
    try:
        while not ended.done():
            process.stdin.write(b"\n")
            await asyncio.wait([ended], timeout=_HEARTBEAT)
    finally:
        ended.cancel()
