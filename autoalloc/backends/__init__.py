"""The places where allocations come from, behind one interface."""

from typing import TYPE_CHECKING

# Imports wait until `open_backend` needs them. Workers import this package but open no backend,
# most servers open only one, and asyncio and asyncssh are slow to load.
if TYPE_CHECKING:
    from autoalloc.backends.base import Backend, Home
    from autoalloc.queue import Site


def open_backend(site: "Site", home: "Home") -> "Backend":
    """The backend of a `Queue.site`. Opening it runs nothing and connects to nothing."""
    from autoalloc.backends.local_host import LocalHost
    from autoalloc.backends.registry import BATCH_SYSTEMS

    kind, submit_host = site.backend, site.submit_host
    if kind == "local":
        from autoalloc.backends.local.backend import LocalBackend

        return LocalBackend(home)
    if kind == "ssh" and submit_host is None:
        from autoalloc.backends.ssh.backend import SshBackend

        return SshBackend(home)
    if kind not in BATCH_SYSTEMS:
        raise ValueError(f"no such backend: {kind}")
    if submit_host is None:
        return BATCH_SYSTEMS[kind].backend(LocalHost(home))
    from autoalloc.backends.ssh.remote_host import RemoteHost
    from autoalloc.backends.ssh.submit_host import ThroughLoginNode

    host = RemoteHost(submit_host, home, for_other_nodes=True, ssh_command=site.ssh_command)
    return ThroughLoginNode(BATCH_SYSTEMS[kind].backend(host), host)
