"""Logs in with asyncssh, as OpenSSH's configuration says, and only if the host's key is known."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, cast

import asyncssh

from autoalloc.backends.base import BackendError
from autoalloc.backends.ssh.settings import Destination, Settings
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

_CONFIG_FILES = ("~/.ssh/config", "/etc/ssh/ssh_config")
_KNOWN_HOSTS_FILES = {
    "UserKnownHostsFile": ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"),
    "GlobalKnownHostsFile": ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"),
}
_KEEPALIVE = 5.0  # four unanswered ones break the connection

# What asyncssh is told of the answer of `ssh -G`: lists of words, and single values.
_LISTS = ("userknownhostsfile", "globalknownhostsfile", "sendenv")
_VALUES = (
    *("user", "port", "hostkeyalias", "addressfamily", "bindaddress", "compression"),
    *("identityfile", "certificatefile", "identitiesonly", "preferredauthentications"),
    *("pubkeyauthentication", "gssapiauthentication", "gssapidelegatecredentials"),
    *("ciphers", "macs", "kexalgorithms", "casignaturealgorithms"),
)
# asyncssh would ignore these, and so trust a key or take a route that ssh does not.
_LEFT_TO_SSH = ("revokedhostkeys", "knownhostscommand", "bindinterface")

# Gives a host's settings, or None if asyncssh is to read the files itself.
Resolver = Callable[[Destination], Awaitable[Settings | None]]


class Silent(BackendError):
    """The login timed out."""


class Builtin:
    """A connection, which outlives its sessions: a key that opened it may have expired since."""

    def __init__(self, name: str, connection: asyncssh.SSHClientConnection) -> None:
        self._name, self._connection = name, connection

    async def start(self, receiver: Receiver) -> Session:
        opening = self._connection.create_session(
            lambda: _Session(receiver), COMMAND, encoding=None
        )
        try:
            _, session = await asyncio.wait_for(opening, LOGIN_TIMEOUT)
        except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
            raise BackendError(f"Cannot run a command on {self._name}: {_cause(error)}") from None
        return cast(_Session, session)

    def explain(self, code: int | None, said: str) -> BackendError | None:
        return BackendError(f"The connection to {self._name} broke") if code is None else None

    def close(self) -> None:
        self._connection.close()


class _Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        (self._receiver.received_stderr if datatype else self._receiver.received)(data)

    def eof_received(self) -> bool:
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.ended(self._channel.get_returncode())

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # `connection_lost` follows
            self._channel.write(data)

    def close(self) -> None:
        self._channel.abort()


async def connect(name: str, resolve: Resolver) -> Builtin:
    """Connects to `[user@]host[:port]`, through any jump hosts."""
    return Builtin(name, await _connect_through(None, name, resolve, MOST_JUMPS))


async def _connect_through(
    jump: asyncssh.SSHClientConnection | None, name: str, resolve: Resolver, jumps_left: int
) -> asyncssh.SSHClientConnection:
    try:
        try:
            destination = Destination.parse(name)
            settings = await resolve(destination)
            with _configuration(settings) as files:
                options, hops = await asyncio.to_thread(_read, destination, files)
                options |= _beside_configuration(settings) if settings else {}
                # Jump by hand, as asyncssh may skip the check of a jump host's key.
                for hop in hops if jump is None else ():
                    if not jumps_left:
                        raise ValueError("ProxyJump leads in a circle")
                    jump = await _connect_through(jump, hop, resolve, jumps_left - 1)
                connecting = asyncssh.connect(tunnel=jump, **options)
                connection = await asyncio.wait_for(connecting, LOGIN_TIMEOUT)
        except BackendError:
            raise
        except Exception as error:  # odd keys and settings fail in many ways, and ssh may cope
            raise _explained(name, error) from None
    except BaseException:
        if jump is not None:
            jump.close()
        raise
    connection.set_tunnel(jump)  # so that they close together
    return connection


@contextlib.contextmanager
def _configuration(settings: Settings | None) -> Iterator[list[str]]:
    """The files for asyncssh to read: the user's own, or one with what ssh has made of them."""
    if settings is None:
        yield _readable(_CONFIG_FILES)
        return
    if unknown := next(filter(settings.get, _LEFT_TO_SSH), None):
        raise ValueError(f"only ssh itself follows {unknown}")
    if settings.get("proxyusefdpass") == "yes":
        raise ValueError("only ssh itself follows ProxyUseFdpass")
    lines = [f"hostname {_quoted(settings.get('hostname').replace('%', '%%'))}"]
    lines += [f"{key} {_quoted(value)}" for key in _VALUES for value in settings.all(key)]
    lines += [
        f"{key} {' '.join(settings.all(key)) or 'none'}" for key in _LISTS if settings.has(key)
    ]
    if settings.hops:
        lines.append(f"proxyjump {_quoted(','.join(settings.hops))}")
    if variables := settings.all("setenv"):
        lines.append(f"setenv {' '.join(map(_quoted, variables))}")
    with tempfile.NamedTemporaryFile("w", prefix="pq-ssh-") as file:
        print(*lines, sep="\n", file=file, flush=True)
        yield [file.name]


def _quoted(value: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _beside_configuration(settings: Settings) -> dict[str, Any]:
    """The arguments for settings that asyncssh reads otherwise than ssh."""
    options: dict[str, Any] = {}
    if command := settings.get("proxycommand"):
        variables = [f"{name}={value}" for name, value in NO_PROMPTS.items()]
        shell = [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {settings.expand(command)}"]
        options["proxy_command"] = ["env", *variables, "setsid", *shell]
    if (
        settings.has("identityagent")
        and (agent := settings.get("identityagent")) != "SSH_AUTH_SOCK"
    ):
        path = os.path.expandvars(os.path.expanduser(settings.expand(agent)))
        options["agent_path"] = path or None
    return options


def _read(destination: Destination, files: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments for `asyncssh.connect`, and the hosts to jump through."""
    options: dict[str, Any] = {
        "host": destination.host,
        "port": destination.port or (),
        "username": destination.user or (),
        "config": files,
        "agent_forwarding": False,
    }
    config = asyncssh.SSHClientConnectionOptions(
        **options, client_keys=None, agent_identities=None
    ).config

    def paths(name: str, default: Iterable[str] = ()) -> Iterable[str]:
        return cast(Iterable[str], config.get(name, default))

    known = [path for each in _KNOWN_HOSTS_FILES.items() for path in _readable(paths(*each))]
    options["known_hosts"] = _known_hosts(known)
    options["client_keys"] = _readable(paths("IdentityFile"))
    options["client_certs"] = _readable(paths("CertificateFile"))
    if config.get("IdentitiesOnly"):
        halves = (f"{path}{end}.pub" for path in paths("IdentityFile") for end in ("", "-cert"))
        options["agent_identities"] = [*options["client_keys"], *_readable(halves)] or ()
    options |= {"ignore_encrypted": True, "keepalive_interval": _KEEPALIVE}
    options |= {"keepalive_count_max": 3, "request_pty": False}
    hops = cast(str | None, config.get("ProxyJump"))
    return options, hops.split(",") if hops else []


class _KnownByName(asyncssh.SSHKnownHosts):
    """asyncssh would also trust the keys of whatever address the name leads to."""

    def match(self, host: str, addr: str, port: int | None) -> Any:
        return super().match(host, "", port)


def _known_hosts(paths: Iterable[str]) -> asyncssh.SSHKnownHosts:
    """Skips damaged lines, as OpenSSH does."""
    known = _KnownByName()
    for path in paths:
        with open(path, errors="replace") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    known.load(line)
    return known


def _readable(paths: Iterable[str]) -> list[str]:
    expanded = map(os.path.expanduser, paths)
    return [path for path in expanded if os.path.isfile(path) and os.access(path, os.R_OK)]


def _explained(name: str, error: Exception) -> BackendError:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return UnknownKey(name)
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return Denied(
            f"{name} offers no known host key, or no cipher in common ({error.reason}). "
            "Log in there once with ssh."
        )
    if isinstance(error, asyncssh.PermissionDenied):
        return NoAcceptedKey(name)
    if isinstance(error, ValueError):
        return Denied(f"Cannot log in to {name}: {error}. Check it and ~/.ssh/config.")
    kind = Silent if isinstance(error, asyncio.TimeoutError) else BackendError
    return kind(f"Cannot reach {name} over SSH: {_cause(error)}")


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or "no answer"
