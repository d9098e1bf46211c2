"""The way from a far host back to the server: a port of the relay, kept open through breaks."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from autoalloc.backends.base import BackendError
from autoalloc.backends.ssh.connection import SshConnection
from autoalloc.backends.ssh.link import Entrance

_log = logging.getLogger(__name__)

_LONGEST_PAUSE = 10.0


class Tunnel:
    """A tunnel to one host. Between `open` and `close`, it is rebuilt whenever it breaks."""

    def __init__(
        self,
        connection: SshConnection,
        everywhere: bool,
        server: tuple[str, int],
        last_port: Callable[[], Awaitable[int]],
        on_built: Callable[[Entrance], Awaitable[None]],
    ) -> None:
        self._connection = connection
        self._everywhere = everywhere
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
                port = await self._last_port()
                link = await self._connection.connect()
                async with link.listening(self._everywhere, port, self._server) as entrance:
                    await self._on_built(entrance)
                    assert self._attempt is not None
                    self._attempt.set_result(entrance)
                    failures = 0
                    await link.has_ended.wait()
                raise BackendError(f"The tunnel to {self._connection.name} broke.")
            except BackendError as error:
                failure = error
            if failures < 2:
                _log.warning("%s", failure)
            self._fail(failure)
            self._hurry.clear()
            pause = min(0.5 * 2 ** min(failures, 10), _LONGEST_PAUSE)
            failures += 1
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), pause)
