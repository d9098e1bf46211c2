"""What `pq worker start` was told. None means that it is to be detected."""

from typing import NamedTuple


class PoolOptions(NamedTuple):
    """A pool as the file gives it. None is all that the worker has."""

    name: str
    cpu_ids: tuple[int, ...] | None = None
    gpu_ids: tuple[str, ...] | None = None


class WorkerOptions(NamedTuple):
    cpus: int | None = None
    cpu_ids: tuple[int, ...] | None = None
    gpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    hyperthreads: bool = False
    mem: int | None = None
    tags: tuple[str, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    allocs: tuple[str, ...] = ()
    backfill: bool = False
    group: str | None = None
    walltime: float | None = None
    idle_timeout: float | None = None
    access: str | None = None  # a path, or "-" for standard input
    pools: tuple[PoolOptions, ...] = ()
    origins: tuple[tuple[str, str], ...] = ()  # the keys that a file gave, each with its line
    # The rest come from an allocation's node script.
    allocation: str | None = None  # its token
    batch_id: str | None = None
    ends_at: float | None = None  # seconds since the epoch
    baseline_env: str | None = None  # a file with the environment before `setup`
    grace: float | None = None
    scratch: tuple[str, ...] = ()  # more variables that name the batch job's scratch folder
    declared: bool = False  # offer what is given, whatever the machine has

    def origin(self, key: str, pool: str | None = None) -> str:
        """Where the user gave it, to begin a message with."""
        name = key if pool is None else key_of_pool(key, pool)
        line = dict(self.origins).get(name)
        return f"{line}: {name}" if line else f"--{key.replace('_', '-')}"


def key_of_pool(key: str, pool: str) -> str:
    return f"{key} of pool {pool!r}"
