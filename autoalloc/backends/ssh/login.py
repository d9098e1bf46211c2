"""Chooses how to log in to a host: with asyncssh if that can, and else with the ssh program."""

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
            if not shutil.which("ssh") or (
                isinstance(error, builtin.Silent) and _is_dead(settings)
            ):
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


def _is_dead(settings: Settings | None) -> bool:
    """Of a silent host: whether ssh has no other way there, and would only wait as long again."""
    if settings is None or settings.get("proxycommand") or settings.hops:
        return False
    agent = settings.get("identityagent") or os.environ.get("SSH_AUTH_SOCK")
    return not (agent or (settings.master and os.path.exists(settings.master)))


def _more_telling(ours: BackendError | None, programs: BackendError) -> BackendError:
    """ssh has the last word, but asyncssh knows which hop refused."""
    if ours and (type(ours) is type(programs) is not Denied or _has_other_home()):
        return programs if isinstance(programs, Denied) and programs.masters else ours
    return programs
