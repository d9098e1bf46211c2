"""One SSH connection, made on demand, over which bash scripts run.

The account's own shell, which may be csh or fish, sees only the words `bash -s`. The script and
its input follow on stdin, so no value is ever read by that shell or shown by `ps`.
"""

import asyncio
import os
import shlex
from collections.abc import Sequence

import asyncssh

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import COMMAND_TIMEOUT, Completed, Unanswered
from autoalloc.backends.ssh.login import cause, log_in

_MOST_SESSIONS = 6  # sshd allows ten on a connection, and the relay has one
MARK = "-- pq's output follows --"  # start-up files may print anything before it

# Bash reads a braced group whole before running any of it, so a broken connection runs nothing.
_FRAME = """\
{{
LC_ALL=C IFS= read -r -N {length} input || exit
set -- {arguments}
in_login_shell() {{
    bash -lc 'exec 0<&3 3<&-; echo "$0"; echo "$0" >&2; '"$1" {mark} "${{@:2}}" 3<&0 </dev/null
}}
echo {mark}; echo {mark} >&2
{script}
exit
}}
"""


class SshConnection:
    def __init__(self, name: str) -> None:
        self.name = name
        self._connection: asyncssh.SSHClientConnection | None = None
        self._login: asyncio.Task[asyncssh.SSHClientConnection] | None = None
        self._sessions = asyncio.Semaphore(_MOST_SESSIONS)

    async def connect(self) -> asyncssh.SSHClientConnection:
        """The live connection. Callers share one login, so a dead host times out only once."""
        if self._connection is not None and not self._connection.is_closed():
            return self._connection
        if self._login is None or self._login.done():
            self._login = asyncio.create_task(self._log_in())
            self._login.add_done_callback(lambda login: login.cancelled() or login.exception())
        return await asyncio.shield(self._login)

    async def start(
        self, script: str, arguments: Sequence[str] = (), stdin: str = ""
    ) -> asyncssh.SSHClientProcess[bytes]:
        """Starts a script, which finds `stdin` in `$input`.

        It may use the function `in_login_shell SCRIPT ARG...`.
        """
        connection = await self.connect()
        try:
            process: asyncssh.SSHClientProcess[bytes] = await asyncio.wait_for(
                connection.create_process("bash -s", encoding=None), COMMAND_TIMEOUT
            )
            data = os.fsencode(stdin)
            frame = _FRAME.format(
                length=len(data),
                arguments=shlex.join(arguments),
                mark=shlex.quote(MARK),
                script=script,
            )
            process.stdin.write(os.fsencode(frame) + data)
        except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
            connection.abort()
            raise BackendError(f"Cannot run a command on {self.name}: {cause(error)}") from None
        return process

    async def run(
        self,
        script: str,
        arguments: Sequence[str] = (),
        stdin: str = "",
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        async with self._sessions:
            process = await self.start(script, arguments, stdin)
            try:
                process.stdin.write_eof()
                output = await asyncio.wait_for(process.communicate(), timeout)
            except asyncio.TimeoutError:
                raise Unanswered(f"{self.name} gave no answer within {timeout:g}s") from None
            except (asyncssh.Error, OSError) as error:
                raise Unanswered(f"The connection to {self.name} broke: {cause(error)}") from None
            finally:
                process.close()
        if process.returncode is None:
            raise Unanswered(f"The connection to {self.name} broke")
        stdout, stderr = (stream.decode(errors="replace") for stream in output)
        if MARK not in stdout:
            said = (stderr + stdout).strip() or f"exit code {process.returncode}"
            raise BackendError(f"{self.name} does not run bash for you: {said}")
        return Completed(process.returncode, after_mark(stdout), after_mark(stderr))

    async def output(self, script: str, arguments: Sequence[str] = (), stdin: str = "") -> str:
        """What the script printed; `BackendError` if it failed."""
        done = await self.run(script, arguments, stdin)
        if done.code:
            raise BackendError(f"On {self.name}: {done.message}")
        return done.stdout

    def close(self) -> None:
        if self._login is not None:
            self._login.cancel()
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    async def _log_in(self) -> asyncssh.SSHClientConnection:
        self._connection = await log_in(self.name)
        return self._connection


def after_mark(text: str) -> str:
    return text.rpartition(f"{MARK}\n")[2]
