"""A process whose input and output belong to a client: on a terminal of its own, or on pipes."""

import contextlib
import fcntl
import os
import signal
import struct
import termios
from collections import deque
from collections.abc import Callable

from pilot.protocol.interactive import STDERR, STDOUT, Resize, Terminal
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.process import procfs
from pilot.worker.process.pipes import Pipe
from pilot.worker.process.spawn import Launch

_IUTF8 = 0o40000  # backspace then erases a whole character
_TERMINAL_DRAINS = 16  # a terminal gives 4 KiB at a read


class AttachedProcess:
    """An `interfaces.Child` with an input. None of its methods blocks.

    Start the process with `given_to`. Then call `started`, or `close` if that has failed.
    """

    def __init__(
        self,
        loop: EventLoop,
        terminal: Terminal | None,
        on_output: Callable[[int, bytes], object],
        on_taken: Callable[[bytes], object],
    ) -> None:
        """`on_taken` gets each piece of input once it has been written."""
        self.has_exited = False  # its id may then be another's
        self._loop, self._on_taken = loop, on_taken
        self._pid = 0
        self._pipes: dict[int, Pipe] = {}
        self._input = self._far_input = -1
        self._device: str | None = None
        self._unwritten: deque[bytes] = deque()  # an empty piece is the input's end
        self._written = 0  # of the first piece
        try:
            if terminal:
                self._open_terminal(terminal, on_output)
            else:
                self._far_input, self._input = os.pipe()
                self._pipes[STDOUT] = Pipe(loop, STDOUT, on_output)
            if not (terminal and terminal.has_stderr):
                self._pipes[STDERR] = Pipe(loop, STDERR, on_output)
            os.set_blocking(self._input, False)
        except OSError:
            self.close()
            raise

    @property
    def is_closed(self) -> bool:
        return all(pipe.is_closed for pipe in self._pipes.values())

    @property
    def has_terminal(self) -> bool:
        return self._device is not None

    @property
    def has_children(self) -> bool:
        return not self.has_exited and bool(procfs.children(self._pid))

    @property
    def descriptors(self) -> tuple[int, int]:
        """The process's stdout and stderr."""
        out = self._pipes[STDOUT]
        return out.inlet, self._pipes.get(STDERR, out).inlet

    def given_to(self, launch: Launch) -> Launch:
        return launch._replace(
            descriptors=self.descriptors, stdin=self._far_input, terminal=self._device
        )

    def started(self, pid: int) -> None:
        self._pid = pid
        for pipe in self._pipes.values():
            pipe.hand_over()
        # A terminal's far end stays open, since its keys must work even if the process closes it.
        if not self._device:
            self._close_far_input()

    def write(self, data: bytes) -> None:
        """No data closes the input, after all that came before."""
        self._unwritten.append(data)
        self._flush()

    def shut(self, stream: int) -> None:
        """The process gets SIGPIPE if it writes there again."""
        if stream in self._pipes:
            self._pipes[stream].discard()

    def resize(self, size: Resize) -> None:
        if self._device and self._input >= 0:
            _set_size(self._input, size)

    def signal(self, number: int, alone: bool = False) -> None:
        if self._pid and not self.has_exited and number in signal.valid_signals():
            procfs.send(self._pid if alone else -self._pid, number)

    def hang_up(self) -> None:
        """The kernel would tell only a session's leader, which need not pass it on."""
        with contextlib.suppress(OSError):
            if self._device and (group := os.tcgetpgrp(self._input)) not in (0, self._pid):
                procfs.send(-group, signal.SIGHUP)
        self.signal(signal.SIGHUP)
        self.signal(signal.SIGCONT)
        self.close()

    def pause(self) -> None:
        for pipe in self._pipes.values():
            pipe.pause()

    def resume(self) -> None:
        for pipe in self._pipes.values():
            pipe.resume()

    def drain(self) -> None:
        for pipe in self._pipes.values():
            for _ in range(_TERMINAL_DRAINS if self._device else 1):
                pipe.drain()

    def close(self) -> None:
        self.drain()
        for pipe in self._pipes.values():
            pipe.discard()
        self._close_input()
        self._close_far_input()

    def _open_terminal(self, terminal: Terminal, on_output: Callable[[int, bytes], object]) -> None:
        self._input, self._far_input = os.openpty()
        self._device = os.ttyname(self._far_input)
        _set_size(self._input, terminal.size)
        modes = termios.tcgetattr(self._far_input)
        modes[0] |= _IUTF8
        modes[6][termios.VERASE] = terminal.erase[:1] or modes[6][termios.VERASE]
        termios.tcsetattr(self._far_input, termios.TCSANOW, modes)
        outlet = os.dup(self._input)
        try:
            ends = outlet, os.dup(self._far_input)
        except OSError:
            os.close(outlet)
            raise
        self._pipes[STDOUT] = Pipe(self._loop, STDOUT, on_output, ends)

    def _flush(self) -> None:
        while self._unwritten:
            piece = self._unwritten[0]
            if not piece:
                self._close_input()
            try:
                while self._input >= 0 and self._written < len(piece):
                    self._written += os.write(self._input, piece[self._written :])
            except BlockingIOError:
                self._loop.watch_for_room(self._input, self._flush)
                return
            except OSError:  # the process reads no more
                self._close_input()
            self._written = 0
            self._unwritten.popleft()
            if self._input >= 0:  # otherwise the client is to stop reading too
                self._on_taken(piece)
        self._loop.unwatch(self._input)

    def _close_input(self) -> None:
        if self._input >= 0:
            self._loop.unwatch(self._input)
            os.close(self._input)
            self._input = -1

    def _close_far_input(self) -> None:
        if self._far_input >= 0:
            os.close(self._far_input)
            self._far_input = -1


def _set_size(terminal: int, size: Resize) -> None:
    lines, columns = (min(max(each, 0), 0xFFFF) for each in size)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
