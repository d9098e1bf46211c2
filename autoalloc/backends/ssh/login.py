"""Logs in to a host as OpenSSH's configuration says, and only if its key is known."""

import asyncio
import os
import re
from collections.abc import Iterable
from typing import Any, cast

import asyncssh

from autoalloc.backends.base import BackendError

_CONFIG_FILES = ("~/.ssh/config", "/etc/ssh/ssh_config")
_KNOWN_HOSTS_FILES = {
    "UserKnownHostsFile": ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"),
    "GlobalKnownHostsFile": ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"),
}
_TIMEOUT = 20.0
_KEEPALIVE = 5.0  # four unanswered ones break the connection
_MOST_JUMPS = 8


class Denied(BackendError):
    """A refusal that only the user or the host's owner can put right, so retrying is useless."""


async def log_in(destination: str) -> asyncssh.SSHClientConnection:
    """Connects to `[user@]host[:port]`, through any jump hosts."""
    return await _log_in_through(None, destination, _MOST_JUMPS)


async def _log_in_through(
    jump: asyncssh.SSHClientConnection | None, destination: str, jumps_left: int
) -> asyncssh.SSHClientConnection:
    try:
        try:
            options, hops = await asyncio.to_thread(_read_configuration, destination)
            # Jump by hand, as asyncssh may skip the check of a jump host's key.
            for hop in hops if jump is None else ():
                if not jumps_left:
                    raise ValueError("ProxyJump leads in a circle")
                jump = await _log_in_through(jump, hop, jumps_left - 1)
            connection = await asyncio.wait_for(asyncssh.connect(tunnel=jump, **options), _TIMEOUT)
        except (asyncssh.Error, OSError, ValueError, asyncio.TimeoutError) as error:
            raise _explained(destination, error) from None
    except BaseException:
        if jump is not None:
            jump.close()
        raise
    connection.set_tunnel(jump)  # so that they close together
    return connection


def _read_configuration(destination: str) -> tuple[dict[str, Any], list[str]]:
    """The arguments for `asyncssh.connect`, and the hosts to jump through."""
    user, _, host = destination.rpartition("@")
    port = None
    if with_port := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):(\d+)", host):
        host, port = with_port[1] or with_port[2], int(with_port[3])
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"{port} is not a port")
    options: dict[str, Any] = {
        "host": host,
        "port": port or (),
        "username": user or (),
        "config": _readable(_CONFIG_FILES),
        "agent_forwarding": False,
    }
    config = asyncssh.SSHClientConnectionOptions(
        **options, client_keys=None, agent_identities=None
    ).config

    def paths(name: str, default: Iterable[str] = ()) -> Iterable[str]:
        return cast(Iterable[str], config.get(name, default))

    # Skip missing files, as OpenSSH does. Given no file at all, asyncssh would trust any key.
    known = [path for each in _KNOWN_HOSTS_FILES.items() for path in _readable(paths(*each))]
    options["known_hosts"] = asyncssh.read_known_hosts(known or [os.devnull])
    options["client_keys"] = _readable(paths("IdentityFile"))
    options["client_certs"] = _readable(paths("CertificateFile"))
    if config.get("IdentitiesOnly"):
        halves = (f"{path}.pub" for path in paths("IdentityFile"))
        options["agent_identities"] = [*options["client_keys"], *_readable(halves)] or ()
    options |= {"ignore_encrypted": True, "keepalive_interval": _KEEPALIVE}
    options |= {"keepalive_count_max": 3, "request_pty": False}
    hops = cast(str | None, config.get("ProxyJump"))
    return options, [hop.removeprefix("ssh://") for hop in hops.split(",")] if hops else []


def _readable(paths: Iterable[str]) -> list[str]:
    expanded = map(os.path.expanduser, paths)
    return [path for path in expanded if os.path.isfile(path) and os.access(path, os.R_OK)]


def _explained(destination: str, error: Exception) -> BackendError:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return Denied(
            f"The host key of {destination} is unknown or has changed. "
            "Log in there once with ssh, and check the key before you accept it."
        )
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return Denied(
            f"{destination} offers no known host key, or no cipher in common ({error.reason}). "
            "Log in there once with ssh."
        )
    if isinstance(error, asyncssh.PermissionDenied):
        return Denied(
            f"{destination} accepts none of your SSH keys, and pq cannot type a password. Name a "
            "key in ~/.ssh/config, or add one to the agent and run `pq server restart`."
        )
    if isinstance(error, ValueError):
        return Denied(f"Cannot log in to {destination}: {error}. Check it and ~/.ssh/config.")
    return BackendError(f"Cannot reach {destination} over SSH: {cause(error)}")


def cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or "no answer"
