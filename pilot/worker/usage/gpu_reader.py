"""Asks the GPU driver in a thread of its own, since it takes milliseconds and may hang."""

import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from pilot.hardware.nvml import Card, Driver, NoDriver
from pilot.protocol.process_limit import start_thread
from pilot.worker.io.log import log

_INTERVAL, _LONGEST_INTERVAL = 1.0, 15.0
_LOAD = 0.002  # of one CPU
_PATIENCE = 10.0


class Reading(NamedTuple):
    time: float  # when it was asked for
    cards: dict[str, Card]  # by id


class GpuReader:
    def __init__(self, driver: Driver) -> None:
        self.has_failed = False
        self._last_asked = self._cost = 0.0
        self._driver = driver
        self._bell = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._asked: Reading | None = None  # with empty cards
        self._answer: Reading | None = None
        self._hung_since: float | None = None

    @property
    def due(self) -> float:
        return self._last_asked + min(max(self._cost / _LOAD, _INTERVAL), _LONGEST_INTERVAL)

    def charge(self, cpu_time: float) -> None:
        """Adds to what the last reading has cost, which puts off the next."""
        self._cost += cpu_time

    def ask(self, gpus: Collection[str], now: float) -> None:
        """Does nothing while an answer is awaited."""
        if self._asked is None:
            self._thread = self._thread or start_thread(self._serve)
            self._last_asked, self._cost = now, 0.0
            self._asked = Reading(now, dict.fromkeys(gpus, Card()))
            if self._thread:
                self._bell.release()
            else:
                self._answer = self._asked

    def take(self, now: float) -> Reading | None:
        """The answer, once. While the driver hangs, there is one that tells nothing at times."""
        if self._asked and self._answer:
            # After a hang, it is older than those that told nothing.
            answer = None if self._hung_since else self._answer
            self._asked = self._answer = self._hung_since = None
            return answer
        if self._asked and now - (self._hung_since or self._asked.time) > _PATIENCE:
            self._hung_since = now
            return self._asked._replace(time=now)
        return None

    def _serve(self) -> None:
        try:
            self._driver.open()
        except NoDriver as error:
            log(f"The use of GPUs will show as unknown. NVIDIA's library says: {error}.")
            self.has_failed = True
            return
        while self._bell.acquire():
            assert self._asked
            began = time.thread_time()
            cards = {gpu: self._driver.read(gpu) for gpu in self._asked.cards}
            self._cost = time.thread_time() - began
            self._answer = Reading(self._asked.time, cards)
