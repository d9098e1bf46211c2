"""The leases' folders in `$PQ_DIR/values`, as the server lists and removes them."""

import os
import shutil
from collections.abc import Iterable


def leases_in(root: str) -> list[str]:
    """The leases that have a folder."""
    try:
        return [name for name in os.listdir(root) if not name.startswith(".")]
    except OSError:
        return []


def remove(root: str, leases: Iterable[str]) -> None:
    for lease in leases:
        shutil.rmtree(f"{root}/{lease}", ignore_errors=True)
