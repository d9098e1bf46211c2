"""The places where allocations come from, behind one interface."""

import warnings
from typing import TYPE_CHECKING

from autoalloc.backends.base import Backend, Home

if TYPE_CHECKING:
    from autoalloc.backends.host import Host


def open_backend(site: tuple[str, str | None], home: Home) -> Backend:
    """The backend of a `Queue.site`. Opening it runs nothing and connects to nothing."""
    # Imported on demand: most servers need one backend, and SSH's library is slow to load.
    from autoalloc.backends.local_host import LocalHost

    kind, submit_host = site
    if kind == "local":
        from autoalloc.backends.local.backend import LocalBackend

        return LocalBackend(home)
    if kind != "ssh" and submit_host is None:
        return _batch_system(kind, LocalHost(home))
    warnings.filterwarnings("ignore", module="asyncssh")  # about ciphers, and not for users
    if submit_host is None:
        from autoalloc.backends.ssh.backend import SshBackend

        return SshBackend(home)
    from autoalloc.backends.ssh.remote_host import RemoteHost
    from autoalloc.backends.ssh.submit_host import ThroughLoginNode

    host = RemoteHost(submit_host, home, for_other_nodes=True)
    return ThroughLoginNode(_batch_system(kind, host), host)


def _batch_system(kind: str, host: "Host") -> Backend:
    if kind == "pbs":
        from autoalloc.backends.pbs.backend import PbsBackend

        return PbsBackend(host)
    if kind == "slurm":
        from autoalloc.backends.slurm.backend import SlurmBackend

        return SlurmBackend(host)
    raise ValueError(f"no such backend: {kind}")
