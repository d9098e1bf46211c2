"""Chooses how to log in to a host: with asyncssh if that can, and else with the ssh program."""

import asyncio
import os
import pwd
import shlex
import shutil

from autoalloc.backends.base import BackendError
from autoalloc.backends.ssh import builtin
from autoalloc.backends.ssh.link import Link
from autoalloc.backends.ssh.program import Program, program_for
from autoalloc.backends.ssh.settings import Destination, Settings, ask_settings
from autoalloc.backends.ssh.transport import Denied, Transport

_KNOCK = 3.0


async def log_in(name: str, command: str | None = None, earlier: Transport | None = None) -> Link:
    """Logs in to `[user@]host[:port]`. `command` is `ssh_command`; `earlier` got in last time."""
    if earlier:
        try:
            return await Link.open(name, earlier)
        except BackendError:
            if isinstance(earlier, Program):  # that was a whole login, not just a stale connection
                raise
    try:
        destination, words = Destination.parse(name), _words(command or "ssh")
    except ValueError as error:
        raise Denied(f"Cannot log in to {name}: {error}.") from None
    settings = await ask_settings(words, destination)

    async def resolve(each: Destination) -> Settings | None:
        if _has_other_home():
            return None
        return settings if each == destination else await ask_settings(words, each)

    failure = None
    if not command:
        try:
            return await Link.open(name, await builtin.connect(name, resolve))
        except BackendError as error:
            is_silent = isinstance(error, builtin.Silent)
            if not shutil.which("ssh") or (is_silent and await _is_dead(settings)):
                raise
            failure = error
    try:
        return await Link.open(name, await program_for(name, words, settings))
    except ValueError as error:
        raise Denied(f"Cannot log in to {name}: {error}. Check ~/.ssh/config.") from None
    except BackendError as error:
        raise _more_telling(failure, error) from None


def _words(command: str) -> list[str]:
    words = [os.path.expanduser(word) for word in shlex.split(command)]
    if not words:
        raise ValueError("ssh_command is empty")
    return words


def _has_other_home() -> bool:
    """Whether $HOME has SSH files that ssh would not read, as it goes by the account's entry."""
    try:
        usual = f"{pwd.getpwuid(os.getuid()).pw_dir}/.ssh"
    except KeyError:
        return True
    own = os.path.expanduser("~/.ssh")
    return os.path.isdir(own) and os.path.realpath(own) != os.path.realpath(usual)


async def _is_dead(settings: Settings | None) -> bool:
    """Of a silent host: whether ssh would only wait as long again.

    The login may just be slow, or only the first of the host's addresses be dead.
    """
    if settings is None or settings.get("proxycommand") or settings.hops:
        return False
    if settings.master and os.path.exists(settings.master):
        return False
    host, port = settings.get("hostname"), int(settings.get("port"))
    try:
        connecting = asyncio.open_connection(host, port, happy_eyeballs_delay=0.25)
        _, writer = await asyncio.wait_for(connecting, _KNOCK)
    except (OSError, asyncio.TimeoutError):
        return True
    writer.close()
    return False


def _more_telling(ours: BackendError | None, programs: BackendError) -> BackendError:
    """ssh has the last word, but asyncssh knows which hop refused."""
    if ours and (type(ours) is type(programs) is not Denied or _has_other_home()):
        return programs if isinstance(programs, Denied) and programs.masters else ours
    return programs
