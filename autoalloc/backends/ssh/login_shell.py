"""Runs scripts with the environment of a login, whatever the account's login files do."""

import shlex
from collections.abc import Sequence

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import COMMAND_TIMEOUT, Completed, Unanswered
from autoalloc.backends.ssh.connection import SshConnection
from autoalloc.backends.ssh.link import after

_MARK = "-- the login files have run --"
_WITH_MARK = f"mark='{_MARK}'\n"

# Another shell may stand between, so the script is in a variable. Its input is opened anew,
# since login files must not read it, and tcsh closes what it inherits. After newgrp, only the
# inherited descriptor works.
_FUNCTION = """\
in_login_shell() {{
    local script=$1 arguments=
    shift
    (($#)) && LC_ALL=C printf -v arguments ' %q' "$@"
    [[ $mark ]] && script="echo '$mark' >&2; echo '$mark'; $script"
    script="unset PQ_LOGIN; exec 3<&-; set --$arguments; $script"
    script="{{ exec </proc/$BASHPID/fd/3; }} 2>/dev/null || exec <&3 || exit; $script"
    {{ PQ_LOGIN=$script {way}; }} 3<&0
    return
}}
"""
_CARRY_ON = """'eval "$PQ_LOGIN"'"""
_FOR_ANY_SHELL = "\n" * 8 + f"exec bash --norc -c {_CARRY_ON}"  # a file may read some lines
_WAYS = (
    f"bash -lc {_CARRY_ON} </dev/null",
    # A profile puts another shell in bash's place. That one reads its own files, then this line.
    f"bash -lc {_CARRY_ON} < <(echo {shlex.quote(_FOR_ANY_SHELL)})",
    # A profile exits, or starts something that is no shell. The site's own will have to do.
    f"bash --norc -c '[[ -r /etc/profile ]] && source /etc/profile; '{_CARRY_ON} </dev/null",
)


class LoginShell:
    def __init__(self, connection: SshConnection) -> None:
        self._connection = connection
        self._way: str | None = None

    async def function(self) -> str:
        """Defines `in_login_shell SCRIPT ARG...`, in the first way that works there."""
        if self._way is None:
            self._way = await self._find_way()
        return _FUNCTION.format(way=self._way)

    async def run(
        self,
        script: str,
        arguments: Sequence[str] = (),
        stdin: str = "",
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        """Runs a script that calls `in_login_shell`, and drops what the login files print."""
        text = _WITH_MARK + await self.function() + script
        done = await self._connection.run(text, arguments, stdin, timeout)
        if _MARK not in done.stdout:
            self._way = None  # the files have changed
            raise Unanswered(self._complaint(done))
        return Completed(done.code, after(_MARK, done.stdout), after(_MARK, done.stderr))

    async def _find_way(self) -> str:
        for way in _WAYS:
            try:
                done = await self._connection.run(
                    f"{_WITH_MARK}{_FUNCTION.format(way=way)}in_login_shell :"
                )
            except Unanswered as error:  # but the caller's command has not been started
                raise BackendError(str(error)) from None
            if _MARK in done.stdout:
                return way
        raise BackendError(self._complaint(done))

    def _complaint(self, done: Completed) -> str:
        return f"The login files on {self._connection.name} let no command run: {done.message}"
