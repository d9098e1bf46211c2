"""What the batch system says of a queue's partition, remembered for a while in `$PQ_DIR`."""

import contextlib
import json
import os
import time

from autoalloc.backends.traits import PartitionTraits
from pilot.directives import BATCH_MARKS
from pilot.protocol.folder import Folder, write_private
from pilot.protocol.views import Recipe

_FRESH_SECONDS = 600  # engines submit in loops, which must not load the controller


class Partitions:
    def __init__(self, folder: Folder) -> None:
        self.failure: str | None = None  # why the batch system could not be asked
        self._folder = folder
        self._known: dict[str, dict[str, list[int]]] = {}

    def traits(self, recipe: Recipe, of_default: bool = False) -> PartitionTraits | None:
        """Of the queue's partition, or its site's default. None unless that site is this one."""
        backend = recipe.get("backend")  # a server of 0.1.0 does not say
        if backend not in BATCH_MARKS or recipe["is_remote"]:
            return None
        if backend not in self._known:
            self._known[backend] = self._load(backend)
        found = self._known[backend].get("" if of_default else recipe["partition"] or "")
        return PartitionTraits(bool(found[0]), *found[1:3]) if found else None

    def _load(self, backend: str) -> dict[str, list[int]]:
        path = f"{self._folder.path}/partitions-{backend}.json"
        known: dict[str, list[int]] = {}
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            known = dict(json.load(file))
            if 0 <= time.time() - os.fstat(file.fileno()).st_mtime < _FRESH_SECONDS:
                return known
        from autoalloc.backends.base import BackendError
        from autoalloc.backends.survey import partition_traits

        try:
            known = {name: list(traits) for name, traits in partition_traits(backend).items()}
        except BackendError as error:
            self.failure = None if known else str(error)
            return known
        with contextlib.suppress(OSError):
            write_private(path, json.dumps(known).encode())
        return known
