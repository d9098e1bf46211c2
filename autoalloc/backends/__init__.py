"""The places where allocations come from, behind one interface."""

from autoalloc.backends.base import Backend, Home


def open_backend(site: tuple[str, str | None], home: Home) -> Backend:
    """The backend of a `Queue.site`. Opening it runs nothing and connects to nothing."""
    # Imported on demand: most servers need one backend, and SSH's library is slow to load.
    from autoalloc.backends.shell import LocalShell

    kind, _submit_host = site
    if kind == "local":
        from autoalloc.backends.local import LocalBackend

        return LocalBackend(home)
    shell = LocalShell(home)
    if kind == "slurm":
        from autoalloc.backends.slurm import SlurmBackend

        return SlurmBackend(shell)
    raise ValueError(f"no such backend: {kind}")
