"""The batch job that the worker runs in, and what that job has on this node."""

import contextlib
import os
import select
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.registry import current_job
from autoalloc.backends.system import BatchSystem, positive_number
from pilot.model.script import SERIAL_BITS

_QUERY_TIMEOUT = 20


class BatchJob(NamedTuple):
    """Outside a batch job, every field is None."""

    system: BatchSystem | None = None
    batch_id: str | None = None
    cpus: int | None = None  # as the batch system counts them, so perhaps hardware threads
    mem: int | None = None
    place: int = 0  # this node's position among the job's

    @property
    def has_srun(self) -> bool:
        return self.system is not None and self.system.has_srun


def read_batch_job(environment: Mapping[str, str]) -> BatchJob:
    if job := current_job(environment):
        system, batch_id = job
        if grant := system.grant(environment):
            place = positive_number(environment, system.variables.node_place) or 0
            return BatchJob(system, batch_id, grant.cpus, grant.mem, place)
    return BatchJob()


def ask_seconds_left(batch_job: BatchJob, environment: Mapping[str, str]) -> float | None:
    """What is left of the job's walltime, if that can be learned."""
    if batch_job.system is None or batch_job.batch_id is None:
        return None
    return batch_job.system.seconds_left(batch_job.batch_id, environment, _query)


def first_task_id(batch_job: BatchJob, environment: Mapping[str, str]) -> int | None:
    """Where the job ids of batch scripts start: below 2**31, and where no real job's can lie."""
    taken: set[int] | None = set()
    if batch_job.system and batch_job.batch_id:
        taken = batch_job.system.id_prefixes(batch_job.batch_id, environment, _query)
    free = set() if taken is None else set(range(1, 2 ** (31 - SERIAL_BITS))) - taken
    return max(free) << SERIAL_BITS if free else None


def _query(command: Sequence[str], environment: Mapping[str, str]) -> str:
    # The `timeout` of `subprocess` sleeps in a way that fails under libfaketime.
    output, until = b"", time.monotonic() + _QUERY_TIMEOUT
    quiet = subprocess.DEVNULL
    with (
        contextlib.suppress(OSError),
        subprocess.Popen(
            command, env=environment, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
        ) as child,
    ):
        assert child.stdout
        while select.select([child.stdout], [], [], max(until - time.monotonic(), 0))[0]:
            if not (data := os.read(child.stdout.fileno(), 1 << 16)):
                return output.decode(errors="replace").strip()
            output += data
        child.kill()
    return ""
