"""A partition as either batch system reports it, and the way to ask."""

import os
import subprocess
from dataclasses import dataclass

from autoalloc.backends.base import BackendError
from autoalloc.backends.environment import outside_any_job
from autoalloc.backends.host import COMMAND_TIMEOUT


@dataclass(frozen=True)
class NodeSize:
    """The most that one job may have of a node."""

    cpus: int
    gpus: int = 0
    gpu_type: str | None = None
    mem: int | None = None


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: tuple[NodeSize, ...]  # empty if the site does not tell
    is_default: bool = False
    max_time: float | None = None
    min_nodes: int = 1
    max_nodes: int | None = None
    closed: str | None = None  # why it starts no job
    restricted: str | None = None  # who alone may use it


def ask(*argv: str) -> str:
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=outside_any_job(os.environ),
            timeout=COMMAND_TIMEOUT,
        )
    except OSError as error:
        raise BackendError(f"Cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise BackendError(f"{argv[0]} gave no answer within {COMMAND_TIMEOUT:g}s") from None
    if done.returncode:
        words = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise BackendError(f"`{' '.join(argv)}` failed: {words or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace")


def number(value: object) -> int | None:
    """None for a limit that is not set, however that is spelled."""
    return int(str(value)) if str(value).isdecimal() else None


def clock_seconds(value: object) -> float | None:
    """From `[DAYS-]HH:MM:SS`."""
    days, _, clock = str(value).rpartition("-")
    fields = [days or "0", *clock.split(":")]
    if len(fields) != 4 or not all(map(str.isdecimal, fields)):
        return None
    return sum(int(field) * unit for field, unit in zip(fields, (86400, 3600, 60, 1), strict=True))
