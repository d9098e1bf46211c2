"""Joins the caller's streams and signals to a process on a node, until that ends."""

import contextlib
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pilot.cli.exit_codes import EXIT_FAILED
from pilot.cli.interactive.own_terminal import OwnTerminal
from pilot.cli.interactive.streams import Event, Failure, Streams
from pilot.cli.render.terminal import printable_lines
from pilot.client.channel import Channel, Lost
from pilot.model.errors import ServerUnavailable
from pilot.protocol import interactive as talk
from pilot.protocol import wire
from pilot.protocol.rpc import Place
from pilot.protocol.schema import Malformed

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SILENT_BEATS = 5  # after these, the user is told, and Ctrl-C leaves
_LAST_WORD = 1.0  # seconds for a hang-up to get through
_CTRL_C = b"\x03"
_STREAM_NAMES = ("read standard input", "write to standard output", "write to standard error")


class Left(Exception):
    """The client leaves before the command's end, which gets a hang-up."""

    def __init__(self, code: int, message: str | None = None) -> None:
        self.code, self.message = code, message


class Result(NamedTuple):
    ended: talk.Ended
    has_started: bool


class Session:
    """`run` raises `Left`, or `ServerUnavailable`. The terminal is restored in any case."""

    def __init__(
        self, channel: Channel, streams: Streams, place: Place, terminal: OwnTerminal | None
    ) -> None:
        self._channel, self._streams = channel, streams
        self._place, self._terminal = place, terminal
        self._token = os.urandom(16)
        self._line = talk.Line(self._transmit)
        self._signals: deque[int] = deque()
        self._ended: talk.Ended | None = None
        self._is_own = self._has_started = self._has_lost_output = False
        self._unwritten = self._silent_beats = 0
        self._next_beat = time.monotonic() + talk.BEAT

    def run(self, asked: talk.Open) -> Result:
        self._is_own = asked.is_own
        try:
            with self._signals_caught():
                self._line.send(asked)
                while self._ended is None:
                    self._step()
                self._line.beat()  # which confirms the end
                self._finish_writing()
        finally:
            if self._terminal:
                self._terminal.restore()
                if self._has_started and (self._ended is None or self._ended.code is None):
                    self._terminal.reset_screen()
            if self._ended is None:
                self._hang_up()
        if self._has_lost_output and self._ended.code == 0:
            raise Left(128 + signal.SIGPIPE)
        return Result(self._ended, self._has_started)

    def _step(self) -> None:
        try:
            self._receive(self._next_beat)
            self._take_events()
            if time.monotonic() >= self._next_beat:
                self._beat()
        except Lost:
            self._reconnect()

    def _receive(self, deadline: float) -> None:
        frame = self._channel.frame(deadline, self._streams.wake)
        if not frame or frame[0] != wire.FROM_TASK or frame[1][0] != self._token:
            return
        host, packet = self._place.host, frame[1][1]
        if packet is None:
            self._ended = talk.Ended(None, f"The connection to the worker on {host} was lost.")
            return
        if self._silent_beats >= _SILENT_BEATS:
            self._tell(f"{host} answers again.")
        self._silent_beats = 0
        try:
            self._obey(self._line.take(packet))
        except Malformed as error:
            raise Left(EXIT_FAILED, f"The answer from {host} is unreadable: {error}.") from None

    def _obey(self, message: talk.Message | None) -> None:
        match message:
            case talk.Data(stream=talk.STDOUT | talk.STDERR):
                self._write(message)
            case talk.Credit():
                self._streams.credit(message.cost)
            case talk.Started():
                if self._terminal:
                    self._terminal.make_raw()
                    self._line.send(self._terminal.size())
                self._has_started = True
                self._streams.start_reading()
                if message.note:
                    self._tell(message.note)
            case talk.Ended():
                self._ended = message

    def _take_events(self) -> None:
        self._streams.clear_wake()
        while self._signals:
            self._signalled(self._signals.popleft())
        while self._streams.events:
            self._pass_on(self._streams.events.popleft())

    def _pass_on(self, event: Event) -> None:
        match event:
            case talk.Credit():
                self._unwritten -= event.cost
            case talk.Data() if self._terminal and _CTRL_C in event.data and self._is_unheard:
                raise Left(128 + signal.SIGINT, f"Gave up on {self._place.host}.")
            case talk.Shut() if self._terminal:
                raise Left(128 + signal.SIGHUP)
            case Failure(error=BrokenPipeError()):  # the reader has seen enough
                if self._terminal and event.stream == talk.STDOUT:
                    raise Left(128 + signal.SIGPIPE)
                self._has_lost_output, event = True, talk.Shut(event.stream)
            case Failure():
                cause = f"Cannot {_STREAM_NAMES[event.stream]}: {event.error.strerror}."
                raise Left(EXIT_FAILED, cause)
        if self._ended is None:
            self._line.send(event)

    def _signalled(self, number: int) -> None:
        if number in (signal.SIGWINCH, signal.SIGCONT):
            if self._terminal and self._has_started:
                if number == signal.SIGCONT:  # the caller's shell has had the terminal meanwhile
                    self._terminal.make_raw()
                self._line.send(self._terminal.size())
        # A shell on a terminal ignores most signals, and the keys do not arrive as such anyway.
        elif self._terminal or number == signal.SIGHUP or self._is_unheard or self._ended:
            raise Left(128 + number)
        else:
            self._line.send(talk.Signal(number))

    @property
    def _is_unheard(self) -> bool:
        return not self._has_started or self._silent_beats >= _SILENT_BEATS

    def _beat(self) -> None:
        self._next_beat = time.monotonic() + talk.BEAT
        self._silent_beats += 1
        if self._silent_beats * talk.BEAT > self._place.patience + _SILENT_BEATS:
            self._ended = talk.Ended(None, f"The worker on {self._place.host} no longer answers.")
        elif self._silent_beats == _SILENT_BEATS:
            self._tell(f"{self._place.host} does not answer. Waiting for it; Ctrl-C gives up.")
        self._line.beat()
        if self._is_own:
            self._channel.post("attend", self._place.job)

    def _reconnect(self) -> None:
        """Meanwhile the terminal is the caller's again, so that Ctrl-C works."""
        if self._terminal:
            self._terminal.restore()
        with leaving_on_signals():
            try:
                self._channel.reconnect()
            except ServerUnavailable as error:
                raise ServerUnavailable(
                    f"The server was lost, and with it the connection to {self._place.host}. "
                    f"{error}"
                ) from None
        if self._terminal and self._has_started:
            self._terminal.make_raw()
        self._next_beat = 0.0

    def _finish_writing(self) -> None:
        while self._unwritten:
            select.select([self._streams.wake], [], [])
            self._take_events()

    def _hang_up(self) -> None:
        """Without this the server would notice too, but only after some seconds."""
        self._line.send(talk.HangUp())
        with contextlib.suppress(ServerUnavailable):
            self._channel.call_once("ping", deadline=time.monotonic() + _LAST_WORD)

    def _transmit(self, packet: bytes) -> None:
        with contextlib.suppress(Lost):  # the line sends it again
            self._channel.send(wire.TO_TASK, self._token, self._place, packet)

    def _write(self, data: talk.Data) -> None:
        self._unwritten += talk.cost(data.data)
        self._streams.write(data)

    def _tell(self, text: str) -> None:
        """Behind the output, which may be blocked. Its credit widens the window by a little."""
        end = "\r\n" if self._terminal and os.isatty(talk.STDERR) else "\n"
        self._write(talk.Data(talk.STDERR, os.fsencode(f"pq: {printable_lines(text)}{end}")))

    @contextlib.contextmanager
    def _signals_caught(self) -> Iterator[None]:
        def catch(number: int, _frame: object) -> None:
            self._signals.append(number)

        numbers = (*_PASSED_ON, signal.SIGHUP, signal.SIGWINCH, signal.SIGCONT)
        before = signal.set_wakeup_fd(self._streams.waker, warn_on_full_buffer=False)
        try:
            with _handled(numbers, catch):
                yield
        finally:
            signal.set_wakeup_fd(before)


def leaving_on_signals() -> contextlib.AbstractContextManager[None]:
    """Within it, a signal that would end the client raises `Left`."""

    def leave(number: int, _frame: object) -> None:
        raise Left(128 + number)

    return _handled((*_PASSED_ON, signal.SIGHUP), leave)


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that the caller ignores, as under nohup, stays ignored."""
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = [signal.signal(number, handler) for number in heeded]
    try:
        yield
    finally:
        for number, earlier in zip(heeded, before, strict=True):
            signal.signal(number, earlier)
