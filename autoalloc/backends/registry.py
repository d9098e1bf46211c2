"""The batch systems that pq knows."""

from collections.abc import Mapping

from autoalloc.backends.pbs.system import Pbs
from autoalloc.backends.slurm.system import Slurm
from autoalloc.backends.system import BatchSystem

# Where several seem to be present, the first counts: Slurm may come with stand-ins for PBS.
BATCH_SYSTEMS: Mapping[str, BatchSystem] = {system.name: system for system in (Slurm(), Pbs())}


def current_job(environment: Mapping[str, str]) -> tuple[BatchSystem, str] | None:
    """The system and id of the batch job that `environment` belongs to, if any."""
    for system in BATCH_SYSTEMS.values():
        if job := environment.get(system.variables.job_id):
            return system, job
    return None
