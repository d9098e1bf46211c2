"""Hydra programs of release 0.1.0 import this path; see `pilot.protocol.legacy`."""

import pilot
from pilot.integrations._executors import Executors, Options


class Pools(Executors):
    """That release's executors have no `options()`."""

    def _executor_for(self, options: Options) -> "pilot.Executor":
        return self._executor_with({"name": self._name, **options})
