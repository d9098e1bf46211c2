"""The server's end of one SSH session, with `relay.py` at the other."""

import asyncio
import contextlib
import itertools
import json
import os
import shlex
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import COMMAND_TIMEOUT, Completed, Unanswered
from autoalloc.backends.ssh import relay
from autoalloc.backends.ssh.transport import Session, Transport

_RELAY_SOURCE = Path(relay.__file__).read_text()  # now, as an upgrade may replace the file
_HEARTBEAT = 2.0
_IDLE_BEATS = 2  # after so many without work, the relay leaves the host
_START_TIMEOUT = 45.0
_KEPT_BYTES = 4096
_MARK = "-- pq's output follows --"  # start-up files may print anything before it

# A start-up file may read some lines, or put another shell in bash's place. So the first line
# means the same in every shell, and nothing follows until it has been answered.
_READY = b"pq-is-ready"
_FIRST_LINE = b"\n" * 8 + b"exec bash --norc -c 'echo pq-is-\"ready\"; exec bash --norc -s'\n"

# Values follow on stdin, so `ps` shows none. Bash reads a braced group whole before it runs any.
_SCRIPT = """\
{{
LC_ALL=C IFS= read -r -N {length} input || exit
set -- {arguments}
echo {mark}; echo {mark} >&2
{script}
exit
}}
"""

# The source travels in a variable, so that `ps` shows administrators a short, telling line.
_START_RELAY = """\
for python in /usr/bin/python3 /usr/libexec/platform-python python3 "$1"; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null </dev/null &&
        PQ_RELAY=$input exec "$python" -Ic 'import os; exec(os.environ["PQ_RELAY"])'
done
echo "python3 is missing" >&2
"""


class Entrance(NamedTuple):
    """The addresses and port on the far host to which workers connect."""

    addresses: list[str]
    port: int


class Link:
    """Ends when it breaks, and when it has been idle for some seconds."""

    def __init__(self, name: str, transport: Transport) -> None:
        self.transport = transport
        self.has_ended = asyncio.Event()
        self._name = name
        self._session: Session | None = None
        self._frames, self._streams = relay.Frames(), relay.Streams(self._write)
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[bytes | None]] = {}
        self._server: tuple[str, int] | None = None  # while the relay listens
        self._changed = asyncio.Event()
        self._is_up = False
        self._stdout = self._stderr = b""  # their ends, until the relay is up
        self._code: int | None = None
        self._silent_beats = self._idle_beats = 0
        self._timer: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, name: str, transport: Transport) -> "Link":
        """Closes the transport if it fails."""
        link = cls(name, transport)
        try:
            await link._start()
        except BaseException:
            link.close()
            raise
        return link

    async def run(
        self,
        script: str,
        arguments: Sequence[str] = (),
        stdin: str = "",
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        """Runs a bash script, which finds `stdin` in `$input`."""
        answer = await self._ask(relay.RUN, _framed(script, arguments, stdin), timeout)
        code, length = relay.RESULT.unpack_from(answer)
        output = answer[relay.RESULT.size :]
        stdout, stderr = (o.decode(errors="replace") for o in (output[:length], output[length:]))
        if _MARK not in stdout:
            raise self._no_bash(stderr + stdout, code)
        return Completed(code, after(_MARK, stdout), after(_MARK, stderr))

    @contextlib.asynccontextmanager
    async def listening(
        self, everywhere: bool, port: int, server: tuple[str, int]
    ) -> AsyncIterator[Entrance]:
        """Leads connections to the server from `port` on the far host, or from any free one."""
        self._server = server
        try:
            request = json.dumps([everywhere, port]).encode()
            answer = json.loads(await self._ask(relay.LISTEN, request, COMMAND_TIMEOUT))
            if isinstance(answer, str):
                raise BackendError(f"The relay on {self._name} cannot listen: {answer}")
            yield Entrance(*answer)
        finally:
            self._server = None
            self._write(relay.frame(relay.STOP_LISTENING))

    def close(self) -> None:
        self._end()
        self.transport.close()

    def received(self, data: bytes) -> None:
        try:
            for frame in self._frames.feed(data):
                self._is_up, self._silent_beats = True, 0
                self._handle(*frame)
        except ValueError:
            self._end()
        if not self._is_up:
            self._stdout = self._stdout[-_KEPT_BYTES:] + data
        self._changed.set()

    def received_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_KEPT_BYTES:]

    def ended(self, code: int | None) -> None:
        self._code = code
        self._end()

    async def _start(self) -> None:
        self._session = await self.transport.start(self)
        deadline = time.monotonic() + _START_TIMEOUT
        self._write(_FIRST_LINE)
        if not await self._until(lambda: _READY in self._stdout, deadline):
            said = _text(self._stderr)
            fault = self.transport.explain(self._code, said)
            raise fault or self._no_bash(said + _text(self._stdout), self._code)
        self._write(_framed(_START_RELAY, [sys.executable], _RELAY_SOURCE))
        if not await self._until(lambda: self._is_up, deadline):
            said = after(_MARK, _text(self._stderr)).strip() or "no answer"
            raise BackendError(f"Cannot start the relay on {self._name}: {said}")
        self._beat()

    async def _until(self, is_met: Callable[[], bool], deadline: float) -> bool:
        """False if the session ends first."""
        while not (is_met() or self.has_ended.is_set()):
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())
            except asyncio.TimeoutError:
                last = "".join(_text(self._stderr).strip().splitlines()[-1:])
                raise BackendError(
                    f"{self._name} started no command within {_START_TIMEOUT:g}s. {last}".strip()
                ) from None
        return is_met()

    def _no_bash(self, said: str, code: int | None) -> BackendError:
        reason = said.strip() or f"exit code {code}"
        return BackendError(f"{self._name} does not run bash for you: {reason}")

    async def _ask(self, kind: int, data: bytes, timeout: float) -> bytes:
        if self.has_ended.is_set():
            raise BackendError(f"The connection to {self._name} broke")
        number, self._idle_beats = next(self._numbers), 0
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._write(relay.frame(kind, number, data))
        try:
            answer = await asyncio.wait_for(self._answers[number], timeout)
        except asyncio.TimeoutError:
            self._write(relay.frame(relay.GIVE_UP, number))
            raise Unanswered(f"{self._name} gave no answer within {timeout:g}s") from None
        finally:
            del self._answers[number]
        if answer is None:
            raise Unanswered(f"The connection to {self._name} broke")
        return answer

    def _handle(self, kind: int, number: int, data: bytes) -> None:
        if kind == relay.ANSWER:
            if (answer := self._answers.get(number)) and not answer.done():
                answer.set_result(data)
        elif kind == relay.OPEN:
            if self._server and not self.has_ended.is_set():
                self._streams.add(number, partial(asyncio.open_connection, *self._server))
        elif kind != relay.BEAT:
            self._streams.received(kind, number, data)

    def _beat(self) -> None:
        """Counts beats, not seconds, so that a server that was stopped does not blame the host."""
        self._silent_beats += 1
        self._idle_beats = 0 if self._answers or self._server else self._idle_beats + 1
        if self._silent_beats * _HEARTBEAT > relay.SILENCE:
            self.close()
        elif self._idle_beats > _IDLE_BEATS:
            self._end()
        elif not self.has_ended.is_set():
            self._write(relay.frame(relay.BEAT))
            self._timer = asyncio.get_running_loop().call_later(_HEARTBEAT, self._beat)

    def _write(self, data: bytes) -> None:
        if self._session:
            self._session.write(data)

    def _end(self) -> None:
        self.has_ended.set()
        self._changed.set()
        session, self._session = self._session, None
        if session:
            session.close()
        if self._timer:
            self._timer.cancel()
        self._streams.close()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)


def after(mark: str, text: str) -> str:
    return text.rpartition(f"{mark}\n")[2]


def _framed(script: str, arguments: Sequence[str], stdin: str) -> bytes:
    data = os.fsencode(stdin)
    text = _SCRIPT.format(
        length=len(data), arguments=shlex.join(arguments), mark=shlex.quote(_MARK), script=script
    )
    return os.fsencode(text) + data


def _text(data: bytes) -> str:
    return data[-_KEPT_BYTES:].decode(errors="replace")
