"""Carries what a process prints to wherever the worker puts it."""

import os
from collections.abc import Callable, Sequence

from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import LaunchError

_CHUNK = 1 << 16
_MOST_LEFT = 32  # chunks that fill the largest pipe; bounds a drain while a writer lives on


class Pipe:
    """The process writes to `inlet`, and `sink` gets the stream's number and the data."""

    __slots__ = ("_inlet", "_loop", "_outlet", "_sink", "_stream")

    def __init__(
        self,
        loop: EventLoop,
        stream: int,
        sink: Callable[[int, bytes], object],
        ends: tuple[int, int] | None = None,
    ) -> None:
        """It takes over `ends`, such as a terminal's, in place of a new pipe's."""
        self._loop, self._stream, self._sink = loop, stream, sink
        self._outlet, self._inlet = ends or os.pipe()
        os.set_blocking(self._outlet, False)

    @property
    def inlet(self) -> int:
        return self._inlet

    @property
    def outlet(self) -> int:
        return self._outlet

    def hand_over(self) -> None:
        """Closes the worker's copy of `inlet`, once the process has its own, and starts reading."""
        os.close(self._inlet)
        self._inlet = -1
        self.resume()

    def pause(self) -> None:
        self._loop.unwatch(self._outlet)

    def resume(self) -> None:
        if self._outlet >= 0:
            self._loop.watch(self._outlet, self._read)

    def drain(self) -> None:
        for _ in range(_MOST_LEFT):
            if not self._read():
                return

    def close(self) -> None:
        self.drain()
        self.discard()

    def discard(self) -> None:
        self._shut()
        if self._inlet >= 0:
            os.close(self._inlet)
            self._inlet = -1

    @property
    def is_closed(self) -> bool:
        return self._outlet < 0

    def _read(self) -> bool:
        if self._outlet < 0:
            return False
        try:
            data = os.read(self._outlet, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # a terminal tells of its end so
            data = b""
        if data:
            self._sink(self._stream, data)
        else:
            self._shut()
        return bool(data)

    def _shut(self) -> None:
        if self._outlet >= 0:
            self._loop.unwatch(self._outlet)
            os.close(self._outlet)
            self._outlet = -1
            del self._sink  # or the run and its pipes would be left for the garbage collector


def open_pipes(
    loop: EventLoop, streams: Sequence[int], sink: Callable[[int, bytes], object]
) -> list[Pipe]:
    """Opens a pipe for each stream. If one fails, closes the others and raises `LaunchError`."""
    pipes: list[Pipe] = []
    try:
        for stream in streams:
            pipes.append(Pipe(loop, stream, sink))
    except OSError as error:
        for pipe in pipes:
            pipe.close()
        raise LaunchError("capture the task's output", error) from None
    return pipes
