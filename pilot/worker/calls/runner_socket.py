"""The worker's end of the socket to one runner. It never blocks."""

import contextlib
import json
import socket
from collections.abc import Callable

from pilot.model import limits
from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.protocol.calls import Packed
from pilot.worker.calls import runner
from pilot.worker.io.event_loop import EventLoop

_READ_BYTES = 1 << 16
_SPARE_BYTES = 256 * limits.MIB  # of strings that a runner keeps, in case a later call has them too
_EXIT_CODES = {
    runner.RETURNED: 0,
    **dict.fromkeys((runner.FAILED, runner.POISONED, runner.UNREADY), 1),
    **dict.fromkeys((runner.UNFIT, runner.FILE_TROUBLE), None),
}
FILE_TROUBLE = "file trouble"  # the reason of such an answer, until `Staging` has explained it
_REASONS = {runner.UNFIT: m.LAUNCH, runner.FILE_TROUBLE: FILE_TROUBLE}
_LAST_ANSWERS = (runner.POISONED, runner.UNREADY, runner.FILE_TROUBLE)


class RunnerSocket:
    """Give `far_end` to the process, then call `handed_over`. One call is in flight at a time."""

    def __init__(
        self,
        loop: EventLoop,
        template: Template,
        has_gpus: bool,
        on_answer: Callable[[m.Ended], None],
        on_hangup: Callable[[], None],
        each_rank: object = None,
    ) -> None:
        """`each_rank` is the `runner_ranks.Layout` of such a call."""
        self.is_poisoned = False  # the runner is unfit for another call; set before `on_answer`
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._loop = loop
        self._on_answer = on_answer
        self._on_hangup = on_hangup
        self._greeting = _greeting(template, has_gpus, each_rank)
        self._unsent: memoryview | None = None
        self._received = bytearray()
        self._run: int | None = None
        self._open = True
        loop.watch(self._socket.fileno(), self._ready)

    def handed_over(self) -> None:
        self.far_end.close()

    def send(self, run: m.Run) -> None:
        assert isinstance(run.entry, bytes)
        self._run = run.id
        header = runner.CALL.pack(run.job, run.task, run.attempt, len(run.entry))
        data, self._greeting = b"".join((self._greeting, header, run.entry)), b""
        self._write(data)

    def drain(self) -> None:
        """Reads all that the runner wrote before it ended."""
        while self._open and self._read():
            pass

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.unwatch(self._socket.fileno())
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # a hung launch may hold a copy of it
            self._socket.close()
            self.far_end.close()

    def _ready(self) -> None:
        if self._unsent:
            self._write(self._unsent)
        if self._open:
            self._read()

    def _write(self, data: bytes | memoryview) -> None:
        try:
            sent = self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(data)  # the process is gone, which reading shows
        was_writing = self._unsent is not None
        self._unsent = memoryview(data)[sent:] if sent < len(data) else None
        if self._open and was_writing != (self._unsent is not None):
            self._loop.watch(self._socket.fileno(), self._ready, writable=not was_writing)

    def _read(self) -> bool:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._received += data
        if not data or not self._take_answer():
            self.close()
            self._on_hangup()
        return True

    def _take_answer(self) -> bool:
        """Passes on the answer, if it is whole. False if the data is no answer at all.

        That happens when a function writes to the runner's descriptor.
        """
        received, start = self._received, runner.ANSWER.size
        if len(received) < start:
            return True
        status, cpu_time, peak_mem, *sizes = runner.ANSWER.unpack_from(received)
        end = start + sum(sizes)
        is_valid = status in _EXIT_CODES and 0 <= cpu_time < 1e15 and peak_mem < limits.SIZE_BYTES
        if self._run is None or not is_valid or not len(received) <= end < 2 * limits.RESULT_BYTES:
            return False
        if len(received) < end:
            return True
        ended = m.Ended(
            self._run,
            _REASONS.get(status, m.EXIT),
            _EXIT_CODES[status],
            cpu_time=cpu_time,
            peak_mem=peak_mem,
            value=bytes(memoryview(received)[end - sizes[2] :]) or None,
        )
        if status != runner.RETURNED or sizes[0]:  # a result may come with a warning
            texts = received[start : end - sizes[2]]
            ended = ended._replace(
                message=texts[: sizes[0]].decode(errors="replace"),
                stderr_tail=texts[sizes[0] :].decode(errors="replace") or None,
            )
        self._run, self._received = None, bytearray()
        self.is_poisoned = status in _LAST_ANSWERS
        self._on_answer(ended)
        return True


def _greeting(template: Template, has_gpus: bool, each_rank: object) -> bytes:
    interpreter = template.interpreter
    assert interpreter
    greeting: list[object] = [interpreter.version, interpreter.path, limits.RESULT_BYTES, has_gpus]
    if interpreter.lease:
        initializer = Packed.read(interpreter.initializer).body if interpreter.initializer else b""
        spare_bytes = 0 if template.request.mem else _SPARE_BYTES
        settings = {"initializer": initializer.hex(), "spare_bytes": spare_bytes}
        greeting.append(settings | {"each_rank": each_rank})
    return json.dumps(greeting).encode() + b"\n"
