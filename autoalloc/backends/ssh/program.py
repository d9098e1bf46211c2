"""Logs in through the ssh program, or whatever `ssh_command` names.

It uses the user's ControlMaster if one lives, but never becomes one, and asks it for nothing but
a session: no forwarding is left there when pq is killed.
"""

import asyncio
import contextlib
import os
import re
import shlex
import signal
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from autoalloc.backends.base import BackendError
from autoalloc.backends.ssh.settings import OWN_FAILURE, Destination, Settings, ask_settings
from autoalloc.backends.ssh.transport import (
    COMMAND,
    LOGIN_TIMEOUT,
    MOST_JUMPS,
    NO_PROMPTS,
    Denied,
    NoAcceptedKey,
    Receiver,
    Session,
    UnknownKey,
)

_OPTIONS = (
    "BatchMode=yes",
    "ControlMaster=no",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "Tunnel=no",
    "PermitLocalCommand=no",
    "RequestTTY=no",
    "LogLevel=ERROR",
    f"ConnectTimeout={LOGIN_TIMEOUT:.0f}",
)
# Given only to an ssh that shows that it knows them.
_NEWER_OPTIONS = (
    "RemoteCommand=none",
    "SessionType=default",
    "StdinNull=no",
    "ForkAfterAuthentication=no",
)
_UNKNOWN_KEY = re.compile("Host key verification failed|HOST IDENTIFICATION HAS CHANGED")
_NOT_ACCEPTED = re.compile(r"Permission denied \(|Too many authentication failures")
_MISCONFIGURED = re.compile("Bad configuration|bad configuration|Bad owner or|Unable to negotiate")
_LAST_WORDS = 0.2  # seconds for output that is still in the pipes


async def program_for(name: str, words: Sequence[str], settings: Settings | None) -> "Program":
    """A program that may not be OpenSSH gets only the port, the host and the command."""
    masters: list[str] = []
    is_ssh = settings or list(words) == ["ssh"]
    options = await _options(words, settings, masters, MOST_JUMPS) if is_ssh else []
    return Program(name, words, options, masters)


async def _options(
    words: Sequence[str], settings: Settings | None, masters: list[str], jumps_left: int
) -> list[str]:
    """Adds the control sockets of the host and its jump hosts to `masters`."""
    options = list(_OPTIONS)
    if settings:
        options += [o for o in _NEWER_OPTIONS if settings.has(o.partition("=")[0].lower())]
        masters += filter(None, [settings.master])
    if settings and settings.hops and os.path.basename(words[0]) == "ssh":
        # ssh gives a jump host none of the options: it would try empty passwords there, or become
        # a master. So the jump is spelled out, and the socket too, as its name may depend on that.
        if not jumps_left:
            raise ValueError("ProxyJump leads in a circle")
        *before, last = settings.hops
        plain, hop = [words[0], *_config_file(words)], Destination.parse(last)
        its = await ask_settings([*plain, *(["-J", ",".join(before)] if before else [])], hop)
        jump = [*plain, *await _options(plain, its, masters, jumps_left - 1)]
        jump += ["-W", f"[{settings.get('hostname')}]:{settings.get('port')}", *hop.arguments]
        options.append(f"ProxyCommand={shlex.join(jump)}".replace("%", "%%"))
        if settings.master:
            options.append(f'ControlPath="{settings.master}"'.replace("%", "%%"))
    return [word for option in options for word in ("-o", option)]


def _config_file(words: Sequence[str]) -> list[str]:
    """The one option that ssh passes on to a jump host."""
    joined = (f"-F{after}" if word == "-F" else word for word, after in pairwise([*words, ""]))
    return [word for word in joined if word.startswith("-F")]


class Program:
    def __init__(
        self, name: str, words: Sequence[str], options: Sequence[str], masters: Sequence[str]
    ) -> None:
        self._name, self._masters = name, masters
        self._words, self._options = words, options
        self._arguments = Destination.parse(name).arguments

    async def start(self, receiver: Receiver) -> Session:
        try:
            _, session = await asyncio.get_running_loop().subprocess_exec(
                lambda: _Process(receiver),
                *self._words, *self._options, *self._arguments, COMMAND,
                env=os.environ | NO_PROMPTS, start_new_session=True,
            )  # fmt: skip
        except OSError as error:
            is_lasting = isinstance(error, FileNotFoundError | PermissionError)
            raise (Denied if is_lasting else BackendError)(
                f"Cannot run {self._words[0]} to reach {self._name}: {error.strerror}. "
                "Check the queue's ssh_command."
            ) from None
        return session

    def explain(self, code: int | None, said: str) -> BackendError | None:
        if code != OWN_FAILURE:
            return None
        words = " ".join(said.strip().splitlines()[-3:]) or f"exit code {code}"
        if _UNKNOWN_KEY.search(said):
            return UnknownKey(self._name)
        if _NOT_ACCEPTED.search(said):
            denied = self._needs_master(words) if self._masters else NoAcceptedKey(self._name)
            denied.masters = self._masters
            return denied
        if _MISCONFIGURED.search(said):
            return Denied(f"Cannot log in to {self._name}: {words}")
        return BackendError(f"Cannot reach {self._name} over SSH: {words}")

    def close(self) -> None:
        """Each session is a login of its own."""

    def _needs_master(self, words: str) -> Denied:
        login = shlex.join([*self._words, *self._arguments])
        return Denied(
            f"{self._name} does not let pq in without a prompt, and no ControlMaster connection "
            f"to it is usable. Log in again with `{login}` on {os.uname().nodename}, and keep "
            f"that connection open; pq then carries on. ssh said: {words}"
        )


class _Process(asyncio.SubprocessProtocol):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self._receiver.received if fd == 1 else self._receiver.received_stderr)(data)

    def process_exited(self) -> None:
        # A master or a proxy may hold the pipes open, so their end is not awaited.
        code = self._process.get_returncode()
        asyncio.get_running_loop().call_later(_LAST_WORDS, self._receiver.ended, code)

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def close(self) -> None:
        if self._process.get_returncode() is None:
            with contextlib.suppress(OSError):  # the group holds only this ssh and its proxies
                os.killpg(self._process.get_pid(), signal.SIGTERM)
        self._process.close()
