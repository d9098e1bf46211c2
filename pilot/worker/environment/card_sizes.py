"""How much memory each GPU has. The driver is asked once, when a task first shares that GPU."""

import contextlib
import threading
from functools import partial

from pilot.hardware.nvml import Driver, NoDriver
from pilot.protocol.process_limit import start_thread

_PATIENCE = 2.0  # less than it takes for a run to count as stalled


class CardSizes:
    def __init__(self, driver: Driver, patience: float = _PATIENCE) -> None:
        self._driver, self._patience = driver, patience
        self._sizes: dict[str, int | None] = {}
        self._asked: set[str] = set()
        self._lock = threading.Lock()

    def of(self, gpu: str) -> int | None:
        """In bytes, if the driver tells it. It blocks, but only once for a driver that hangs."""
        with self._lock:
            if gpu not in self._asked:
                self._asked.add(gpu)
                if thread := start_thread(partial(self._ask, gpu)):
                    thread.join(self._patience)
        return self._sizes.get(gpu)

    def _ask(self, gpu: str) -> None:
        with contextlib.suppress(NoDriver):
            self._driver.open()
            self._sizes[gpu] = self._driver.read(gpu).total
