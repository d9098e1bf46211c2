"""The places where allocations come from, behind one interface."""

import warnings
from typing import TYPE_CHECKING

from autoalloc.backends.base import Backend, Home

if TYPE_CHECKING:
    from autoalloc.backends.host import Shell


def open_backend(site: tuple[str, str | None], home: Home) -> Backend:
    """The backend of a `Queue.site`. Opening it runs nothing and connects to nothing."""
    # Imported on demand: most servers need one backend, and SSH's library is slow to load.
    from autoalloc.backends.host import LocalShell

    kind, submit_host = site
    if kind == "local":
        from autoalloc.backends.local.backend import LocalBackend

        return LocalBackend(home)
    if kind != "ssh" and submit_host is None:
        return _batch_system(kind, LocalShell(home))
    warnings.filterwarnings("ignore", module="asyncssh")  # about ciphers, and not for users
    if submit_host is None:
        from autoalloc.backends.ssh.backend import SshBackend

        return SshBackend(home)
    from autoalloc.backends.ssh.remote_host import SshShell
    from autoalloc.backends.ssh.submit_host import ThroughLoginNode

    shell = SshShell(submit_host, home, for_other_nodes=True)
    return ThroughLoginNode(_batch_system(kind, shell), shell)


def _batch_system(kind: str, shell: "Shell") -> Backend:
    if kind == "pbs":
        from autoalloc.backends.pbs.backend import PbsBackend

        return PbsBackend(shell)
    if kind == "slurm":
        from autoalloc.backends.slurm.backend import SlurmBackend

        return SlurmBackend(shell)
    raise ValueError(f"no such backend: {kind}")
