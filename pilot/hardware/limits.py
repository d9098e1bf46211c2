"""This process's umask and resource limits, which tasks take over from their submitter."""

import os
import resource

# By Slurm's names for them. `RLIMIT_LOCKS` is left out, as it marks a run's processes.
RESOURCES = {
    name: getattr(resource, f"RLIMIT_{name}")
    for name in ("CPU", "FSIZE", "DATA", "STACK", "CORE", "RSS", "NPROC", "NOFILE", "MEMLOCK", "AS")
}
Limits = tuple[tuple[int, int], ...]  # each resource with its soft limit; -1 is none


def soft_limits(pid: int = 0) -> Limits:
    return tuple((each, resource.prlimit(pid, each)[0]) for each in RESOURCES.values())


def umask(pid: int = 0) -> int:
    """Read from /proc, since `os.umask` can tell it only by changing it under other threads."""
    with open(f"/proc/{pid or 'self'}/status", "rb") as file:
        _, found, rest = file.read().partition(b"\nUmask:")
    if found:
        return int(rest.split(None, 1)[0], 8)
    own = os.umask(0o077)  # before Linux 4.7
    os.umask(own)
    return own
