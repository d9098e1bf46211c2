"""The server's time: the date at its start, plus what has passed. Clock jumps move nothing."""

import time


class Clock:
    def __init__(self) -> None:
        self._origin = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

    def now(self) -> float:
        return self._origin + time.clock_gettime(time.CLOCK_BOOTTIME)
