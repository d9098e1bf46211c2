"""What the two ways to log in have in common: asyncssh, and the ssh program."""

from collections.abc import Sequence
from typing import Protocol

from autoalloc.backends.base import BackendError

LOGIN_TIMEOUT = 20.0
MOST_JUMPS = 8
# All that the account's own shell sees. It may be csh or fish, and `ps` shows it.
COMMAND = "bash -s"
# With these and no terminal, ssh has no way to ask, even for a jump host.
NO_PROMPTS = {"SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "/bin/false"}


class Denied(BackendError):
    """A refusal that only the user or the host's owner can put right, so retrying is useless."""

    masters: Sequence[str] = ()  # the control sockets through which the user could let pq in


class UnknownKey(Denied):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The host key of {name} is unknown or has changed. "
            "Log in there once with ssh, and check the key before you accept it."
        )


class NoAcceptedKey(Denied):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} accepts none of your SSH keys, and pq cannot type a password. Name a key in "
            "~/.ssh/config, or add one to the agent and run `pq server restart`. If it asks for a "
            "second factor, log in there with ssh's ControlMaster and ControlPersist set."
        )


class Receiver(Protocol):
    def received(self, data: bytes) -> None: ...
    def received_stderr(self, data: bytes) -> None: ...
    def ended(self, code: int | None) -> None: ...


class Session(Protocol):
    def write(self, data: bytes) -> None: ...
    def close(self) -> None: ...


class Transport(Protocol):
    async def start(self, receiver: Receiver) -> Session:
        """Runs `COMMAND` on the host. May raise `BackendError`."""

    def explain(self, code: int | None, said: str) -> BackendError | None:
        """Why a session ended at its start, if that was the login's fault."""

    def close(self) -> None: ...
