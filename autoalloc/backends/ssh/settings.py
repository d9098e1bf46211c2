"""A host's settings, as the ssh program resolves them: `ssh -G`."""

import asyncio
import contextlib
import hashlib
import os
import pwd
import re
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from autoalloc.backends.ssh.transport import LOGIN_TIMEOUT, NO_PROMPTS

OWN_FAILURE = 255  # ssh's exit code when the fault is not the command's


class Destination(NamedTuple):
    user: str
    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Destination":
        """Reads `[user@]host[:port]`. Raises `ValueError`."""
        user, _, host = text.removeprefix("ssh://").rpartition("@")
        port = None
        if with_port := re.fullmatch(r"(\[.+\]|[^:]+):(\d+)", host):
            host, port = with_port[1], int(with_port[2])
        if port is not None and not 0 < port < 65536:
            raise ValueError(f"{port} is not a port")
        host = host.removeprefix("[").removesuffix("]")
        if host.startswith("-") or user.startswith("-"):
            raise ValueError("ssh would take that name for an option")
        return cls(user, host, port)

    @property
    def arguments(self) -> list[str]:
        port = ["-p", str(self.port)] if self.port else []
        return [*port, f"{self.user}@{self.host}" if self.user else self.host]


class Settings:
    """Keywords are in lower case."""

    def __init__(self, destination: Destination, text: str) -> None:
        self._destination = destination
        self._values: dict[str, list[str]] = {}
        for line in text.splitlines():
            keyword, _, value = line.partition(" ")
            self._values.setdefault(keyword, []).append(value)

    def has(self, keyword: str) -> bool:
        return keyword in self._values

    def all(self, keyword: str) -> list[str]:
        return [value for value in self._values.get(keyword, ()) if value != "none"]

    def get(self, keyword: str) -> str:
        return next(iter(self.all(keyword)), "")

    @property
    def hops(self) -> list[str]:
        return [hop for hop in self.expand(self.get("proxyjump")).split(",") if hop]

    @property
    def master(self) -> str | None:
        """Where a ControlMaster's socket would be. Older versions of ssh leave tokens in it."""
        path = self.get("controlpath")
        return self.expand(os.path.expanduser(path)) if path else None

    def expand(self, text: str) -> str:
        here, account = os.uname().nodename, pwd.getpwuid(os.getuid())
        tokens = {"h": self.get("hostname"), "p": self.get("port"), "r": self.get("user")}
        tokens["C"] = hashlib.sha1(os.fsencode(here + "".join(tokens.values()))).hexdigest()
        tokens |= {"n": self._destination.host, "l": here, "L": here.partition(".")[0], "%": "%"}
        tokens |= {"k": self.get("hostkeyalias") or self._destination.host}
        tokens |= {"d": account.pw_dir, "u": account.pw_name, "i": str(account.pw_uid)}
        return re.sub("%(.)", lambda found: tokens.get(found[1], found[0]), text)


async def ask_settings(program: Sequence[str], destination: Destination) -> Settings | None:
    """None if the program is missing, is not OpenSSH, or cannot read its configuration."""
    for command in [], ["true"]:  # RemoteCommand forbids one; ForkAfterAuthentication demands one
        code, output = await _run([*program, "-G", *destination.arguments, *command])
        if code != OWN_FAILURE:
            break
    settings = Settings(destination, os.fsdecode(output))
    return settings if code == 0 and settings.get("hostname") else None


async def _run(words: Sequence[str]) -> tuple[int | None, bytes]:
    try:
        process = await asyncio.create_subprocess_exec(
            *words,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            env=os.environ | NO_PROMPTS, start_new_session=True,
        )  # fmt: skip
    except OSError:
        return None, b""
    try:
        output, _ = await asyncio.wait_for(process.communicate(), LOGIN_TIMEOUT)
    except asyncio.TimeoutError:  # a `Match exec` hangs
        return None, b""
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output
