"""The only queue when there is no queue file: this machine, or the batch job that pq runs in."""

import os
import shutil
from dataclasses import replace

from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.system import EnclosingJob
from autoalloc.queue import Queue
from pilot.hardware import cpus, gpus, memory
from pilot.model.config import Config

# Signs of a login node. Those of batch systems that pq cannot buy from count too.
_KNOWN = [system.installation for system in BATCH_SYSTEMS.values()]
_COMMANDS = (*(each.submit_command for each in _KNOWN), "bsub", "flux", "oarsub", "pjsub")
_FILES = (*(path for each in _KNOWN for path in each.files), "/etc/lsf.conf")
_PREFIXES = (*(each.variable_prefix for each in _KNOWN), "LSF_", "LSB_", "SGE_")

_LOCAL = Queue("local", "local", max_allocations=1)


def implicit_config() -> Config:
    for system in BATCH_SYSTEMS.values():
        if job := system.enclosing_job(os.environ):
            return Config({_LOCAL.name: _queue_of(job)}, origin="allocation")
    return Config({_LOCAL.name: _machine()}, origin="login" if _has_batch_system() else "machine")


def _queue_of(job: EnclosingJob) -> Queue:
    if not job.hosts:
        return _machine()
    return replace(
        _LOCAL,
        hosts=job.hosts,
        nodes=(len(job.hosts),),
        cpus=job.cpus,
        gpus=_machine().gpus if job.gpus is None else job.gpus,
        mem=job.mem,
    )


def _machine() -> Queue:
    devices = gpus.detect(os.environ).ids
    return replace(_LOCAL, cpus=len(cpus.cores()), gpus=len(devices), mem=memory.total())


def _has_batch_system() -> bool:
    return (
        any(map(shutil.which, _COMMANDS))
        or any(map(os.path.exists, _FILES))
        or any(name.startswith(_PREFIXES) for name in os.environ)
    )
