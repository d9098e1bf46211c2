"""Asks the cluster for its partitions, for a first queue file and for batch scripts."""

import os
import shutil
import subprocess

from autoalloc.backends.base import BackendError
from autoalloc.backends.environment import outside_any_job
from autoalloc.backends.host import COMMAND_TIMEOUT
from autoalloc.backends.partition import Partition
from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.traits import PartitionTraits


def survey() -> tuple[str, list[Partition]] | None:
    """The name and partitions of the first batch system that answers.

    None if no system is installed. Raises `BackendError` if all that are installed fail.
    """
    failures = []
    for system in BATCH_SYSTEMS.values():
        if shutil.which(system.installation.survey_command):
            try:
                return system.name, system.partitions(_ask)
            except BackendError as error:
                failures.append(str(error))
    if failures:
        raise BackendError("\n".join(failures))
    return None


def partition_traits(backend: str) -> dict[str, PartitionTraits]:
    """Empty for a backend that is no batch system. May raise `BackendError`."""
    return BATCH_SYSTEMS[backend].partition_traits(_ask) if backend in BATCH_SYSTEMS else {}


def users_jobs(backend: str) -> set[str] | None:
    return BATCH_SYSTEMS[backend].users_jobs(_ask)


def _ask(*argv: str, timeout: float = COMMAND_TIMEOUT) -> str:
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=outside_any_job(os.environ),
            timeout=timeout,
        )
    except OSError as error:
        raise BackendError(f"Cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise BackendError(f"{argv[0]} gave no answer within {timeout:g}s") from None
    if done.returncode:
        words = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise BackendError(f"`{' '.join(argv)}` failed: {words or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace")
