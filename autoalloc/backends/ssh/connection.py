"""The way to one host, over which bash scripts run. It logs in on demand."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import Sequence
from typing import NamedTuple

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import COMMAND_TIMEOUT, Completed
from autoalloc.backends.ssh.link import Link
from autoalloc.backends.ssh.login import log_in
from autoalloc.backends.ssh.transport import Denied

_MOST_SCRIPTS = 6  # at once, to spare the login node
# Hosts ban an address after a few failed logins. A new master ends the pause, so it can be long.
_PAUSE_IF_DENIED, _PAUSE_FOR_A_MASTER = 60.0, 600.0


class _Refusal(NamedTuple):
    error: Denied
    until: float
    sockets: set[tuple[int, int]]


class SshConnection:
    def __init__(self, name: str, ssh_command: str | None = None) -> None:
        self.name = name
        self._ssh_command = ssh_command
        self._link: Link | None = None
        self._login: asyncio.Task[Link] | None = None
        self._refusal: _Refusal | None = None
        self._scripts = asyncio.Semaphore(_MOST_SCRIPTS)

    async def connect(self) -> Link:
        """The live link. Callers share one login, so a dead host times out only once."""
        if self._link is not None and not self._link.has_ended.is_set():
            return self._link
        if self._login is None or self._login.done():
            self._login = asyncio.create_task(self._log_in())
            self._login.add_done_callback(lambda login: login.cancelled() or login.exception())
        return await asyncio.shield(self._login)

    def forget_refusal(self) -> None:
        """Lets the next use log in at once, as the user may have put things right."""
        self._refusal = None

    async def run(
        self,
        script: str,
        arguments: Sequence[str] = (),
        stdin: str = "",
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        """Runs a bash script, which finds `stdin` in `$input`."""
        async with self._scripts:
            return await (await self.connect()).run(script, arguments, stdin, timeout)

    async def output(self, script: str, arguments: Sequence[str] = (), stdin: str = "") -> str:
        """What the script printed; `BackendError` if it failed."""
        done = await self.run(script, arguments, stdin)
        if done.code:
            raise BackendError(f"On {self.name}: {done.message}")
        return done.stdout

    def describe(self) -> list[str]:
        """The words that would run a command there."""
        try:
            return [*shlex.split(self._ssh_command or "ssh"), self.name]
        except ValueError:
            return [str(self._ssh_command), self.name]

    def close(self) -> None:
        if self._login is not None:
            self._login.cancel()
        if self._link is not None:
            self._link.close()
            self._link = None

    async def _log_in(self) -> Link:
        if self._refusal:
            error, until, sockets = self._refusal
            if time.monotonic() < until and _sockets(error.masters) <= sockets:
                raise error.with_traceback(None)
        earlier = self._link.transport if self._link else None
        self._link = self._refusal = None
        began = time.time_ns()
        try:
            self._link = await log_in(self.name, self._ssh_command, earlier)
        except Denied as denied:
            pause = _PAUSE_FOR_A_MASTER if denied.masters else _PAUSE_IF_DENIED
            tried = {socket for socket in _sockets(denied.masters) if socket[1] < began}
            self._refusal = _Refusal(denied, time.monotonic() + pause, tried)
            raise
        return self._link


def _sockets(paths: Sequence[str]) -> set[tuple[int, int]]:
    """The inode and the date of each that exists."""
    found = set()
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found.add((status.st_ino, status.st_mtime_ns))
    return found
