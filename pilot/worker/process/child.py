"""A started process together with the pipes that carry its output."""

import select
from collections.abc import Sequence

from pilot.worker.process import procfs
from pilot.worker.process.pipes import Pipe


class ChildProcess:
    __slots__ = ("_pid", "_pipes", "_poller", "has_exited")

    def __init__(self, pid: int, pipes: Sequence[Pipe]) -> None:
        """Starts reading the pipes, whose inlets the process has been given."""
        self._pid, self._pipes = pid, pipes
        self.has_exited = False  # its id may then be another's
        self._poller: select.poll | None = None
        for pipe in pipes:
            pipe.hand_over()

    @property
    def is_closed(self) -> bool:
        return all(pipe.is_closed for pipe in self._pipes)

    def signal(self, number: int, alone: bool = False) -> None:
        if not self.has_exited:
            procfs.send(self._pid if alone else -self._pid, number)

    def pause(self) -> None:
        for pipe in self._pipes:
            pipe.pause()

    def resume(self) -> None:
        for pipe in self._pipes:
            pipe.resume()

    def drain(self) -> None:
        """It polls first, since most function calls print nothing, and a failed read is slow."""
        if self._poller is None:
            self._poller = select.poll()
            for pipe in self._pipes:
                if not pipe.is_closed:
                    self._poller.register(pipe.outlet, select.POLLIN)
        if self._poller.poll(0):
            for pipe in self._pipes:
                pipe.drain()

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
