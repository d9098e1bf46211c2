"""The worker's end of one attachment: carries a process's input and output, and holds both back."""

from collections.abc import Callable

from pilot.protocol import interactive as talk
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.process.attached import AttachedProcess
from pilot.worker.task.services import Services


class Attachment:
    """It lasts until the client has confirmed `Ended`, or is gone."""

    def __init__(
        self,
        services: Services,
        transmit: Callable[[bytes], object],
        on_open: Callable[["Attachment", talk.Open], object],
        on_over: Callable[[], object],
    ) -> None:
        self.on_hang_up: Callable[[], object] = lambda: None
        self.on_signal: Callable[[int], object] = lambda _: None
        self.has_ended = False  # nothing more is sent
        self._services, self._on_open, self._on_over = services, on_open, on_over
        self._line = talk.Line(transmit)
        self._process: AttachedProcess | None = None  # once it has started
        self._unwritten = 0  # the cost of the output that has no credit yet
        self._waiting: list[Callable[[], object]] = []  # for room in the window
        self._silent_beats = 0  # these do not count while the worker itself is suspended
        self._is_over = False
        services.loop.after(talk.BEAT, self._beat)

    def take(self, packet: bytes) -> None:
        """May raise `Malformed`."""
        self._silent_beats = 0
        message = self._line.take(packet)
        if isinstance(message, talk.HangUp) or (self.has_ended and self._line.is_confirmed):
            self.hang_up()
        elif message is not None and not self.has_ended:
            self._obey(message)

    def new_process(self, terminal: talk.Terminal | None) -> AttachedProcess:
        """Raises `LaunchError`. The process is to be given to `started`."""
        try:
            return AttachedProcess(self._services.loop, terminal, self.write, self._taken)
        except OSError as error:
            raise LaunchError("open a terminal" if terminal else "open pipes", error) from None

    def started(self, process: AttachedProcess, note: str | None = None) -> None:
        self._process = process
        self._send(talk.Started(note))

    def write(self, stream: int, data: bytes) -> None:
        self._send(talk.Data(stream, data))
        self._unwritten += talk.cost(data)
        if self._is_full and self._process:
            self._process.pause()

    def when_writable(self, then: Callable[[], object]) -> None:
        if self._is_full:
            self._waiting.append(then)
        else:
            then()

    def end(self, code: int | None, message: str | None = None) -> None:
        self._send(talk.Ended(code, message))
        self.has_ended = True
        self._make_room()

    def hang_up(self) -> None:
        """The client is gone."""
        if self._is_over:
            return
        had_ended, self.has_ended, self._is_over = self.has_ended, True, True
        self._on_over()
        if not had_ended:
            self.on_hang_up()
            self._make_room()

    @property
    def _is_full(self) -> bool:
        return self._unwritten > talk.WINDOW and not self.has_ended

    def _obey(self, message: talk.Message) -> None:
        process = self._process
        match message:
            case talk.Open():
                self._on_open(self, message)
            case talk.Credit():
                self._unwritten -= message.cost
                self._make_room()
            case talk.Data() if process and message.data:
                process.write(message.data)
            case talk.Shut() if process and message.stream == talk.STDIN:
                process.write(b"")
            case talk.Shut() if process:
                process.shut(message.stream)
            case talk.Resize() if process:
                process.resize(message)
            case talk.Signal():
                self.on_signal(message.number)

    def _make_room(self) -> None:
        if self._is_full:
            return
        if self._process:
            self._process.resume()
        waiting, self._waiting = self._waiting, []
        for then in waiting:
            then()

    def _taken(self, data: bytes) -> None:
        self._send(talk.Credit(talk.cost(data)))

    def _send(self, message: talk.Message) -> None:
        if not self.has_ended:
            self._line.send(message)

    def _beat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats * talk.BEAT > self._services.worker_timeout:
            self.hang_up()
        if not self._is_over:
            self._line.beat()
            self._services.loop.after(talk.BEAT, self._beat)
