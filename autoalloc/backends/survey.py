"""What a cluster says of its partitions, for a first queue file."""

import shutil

from autoalloc.backends.base import BackendError
from autoalloc.backends.partition import Partition
from autoalloc.backends.pbs.survey import pbs_partitions
from autoalloc.backends.slurm.survey import slurm_partitions

# Slurm first: it may come with a `qstat` of its own.
_SYSTEMS = (("slurm", "scontrol", slurm_partitions), ("pbs", "qstat", pbs_partitions))


def survey() -> tuple[str, list[Partition]] | None:
    """The backend and its partitions; None without Slurm and PBS, `BackendError` if they fail."""
    failures = []
    for backend, command, partitions in _SYSTEMS:
        if shutil.which(command):
            try:
                return backend, partitions()
            except BackendError as error:
                failures.append(str(error))
    if failures:
        raise BackendError("\n".join(failures))
    return None
