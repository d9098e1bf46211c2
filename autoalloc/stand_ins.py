"""Keeps the stand-ins of `pq as-slurm` off a PATH, or pq would buy allocations from itself."""

from collections.abc import MutableMapping

FOLDER = "pq-as-slurm"  # the name of the folder that holds them


def drop_stand_ins(environment: MutableMapping[str, str]) -> None:
    if FOLDER in (path := environment.get("PATH", "")):
        kept = (each for each in path.split(":") if not each.rstrip("/").endswith(f"/{FOLDER}"))
        environment["PATH"] = ":".join(kept)
