"""Who owns a folder. Each server claims the next epoch with an atomic link; locks are not used,
since a parallel file system may keep them per node.
"""

import contextlib
import json
import os
import signal
from typing import NamedTuple

from pilot.protocol.folder import Folder


class Claim(NamedTuple):
    epoch: int
    host: str
    boot: str
    pid: int
    birth: str | None  # tells the process from a later one with its id
    namespace: str  # a process id means nothing in another container

    @classmethod
    def of_this_process(cls, epoch: int) -> "Claim":
        return cls._of(epoch, os.getpid())

    @classmethod
    def _of(cls, epoch: int, pid: int) -> "Claim":
        return cls(
            epoch=epoch,
            host=os.uname().nodename,
            boot=_boot_id(),
            pid=pid,
            birth=_birth(pid),
            namespace=_pid_namespace(),
        )

    @property
    def is_local(self) -> bool:
        return self.host == os.uname().nodename

    def is_provably_dead(self) -> bool:
        if not self.is_local:
            return False
        if self.boot != _boot_id():
            return True
        return self.namespace == _pid_namespace() and self.birth != _birth(self.pid)

    def terminate(self) -> bool:
        """Sends SIGTERM, at which a server of any release leaves. False if it is out of reach."""
        if self != self._of(self.epoch, self.pid) or self.birth is None:
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)
        return True


def claim_path(folder: Folder, epoch: int) -> str:
    return f"{folder.claims}/{epoch}"


def release_path(folder: Folder, epoch: int) -> str:
    return f"{folder.claims}/{epoch}.released"


def latest_claim(folder: Folder) -> Claim | None:
    try:
        epoch = max((int(name) for name in os.listdir(folder.claims) if name.isdigit()), default=0)
    except (FileNotFoundError, NotADirectoryError):
        return None
    # A claim is removed only by a later one.
    return (read_claim(folder, epoch) or latest_claim(folder)) if epoch else None


def read_claim(folder: Folder, epoch: int) -> Claim | None:
    try:
        with open(claim_path(folder, epoch), "rb") as file:
            fields = json.load(file)
        return Claim(*(fields[name] for name in Claim._fields))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        return Claim(epoch, "an unknown host", "", 0, None, "")


def is_over(folder: Folder, claim: Claim) -> bool:
    return os.path.exists(release_path(folder, claim.epoch)) or claim.is_provably_dead()


def standing_claim(folder: Folder) -> Claim | None:
    """The claim of a server that may be alive."""
    claim = latest_claim(folder)
    return None if claim is None or is_over(folder, claim) else claim


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def _birth(pid: int) -> str | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()
