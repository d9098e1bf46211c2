"""Runs on the far host, in pq's only SSH session there: runs its scripts, and relays its workers.

Both go over the session's stdin and stdout, so that sshd need allow neither a second session nor
port forwarding. The relay exits as soon as the server falls silent.

It is run by the host's own Python, which may be as old as 3.6. It holds no key. The server
imports `Frames` and `Streams` from here, for its own end.
"""

import asyncio
import binascii
import contextlib
import itertools
import json
import os
import queue
import random
import resource
import select
import signal
import socket
import struct
import subprocess
import threading
from typing import Any, Awaitable, Callable, Iterator  # noqa: UP035

SILENCE = 20.0
# The kinds of frame. ANSWER and GIVE_UP bear the number of a request; the last four, of a stream.
BEAT, RUN, LISTEN, STOP_LISTENING, ANSWER, GIVE_UP, OPEN, DATA, TAKEN, CLOSE = range(10)
RESULT = struct.Struct("!iI")  # of a RUN: exit code and length of stdout; then stdout and stderr

_MAGIC = b"\0\xfepq"
_HEADER = struct.Struct("!4sBIII")  # magic, kind, number, length, checksum
# Bytes under way. Each busy stream has an equal share, so that a stopped worker holds up no other,
# and no backlog of output keeps commands and heartbeats waiting on a slow line.
_WINDOW = 2 << 20
_CHUNK = 1 << 16
_STEADY_PORTS = range(20000, 32000)  # below those that the kernel hands out


def frame(kind: int, number: int = 0, data: bytes = b"") -> bytes:
    return _HEADER.pack(_MAGIC, kind, number, len(data), binascii.crc32(data)) + data


class Frames:
    """Finds the frames among whatever start-up files and their background jobs print."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, received: bytes) -> "Iterator[tuple[int, int, bytes]]":
        """Kind, number and data of each. Raises `ValueError` if noise has got into one."""
        buffer = self._buffer
        buffer += received
        while True:
            start = buffer.find(_MAGIC)
            del buffer[: start if start >= 0 else -len(_MAGIC)]
            if len(buffer) < _HEADER.size:
                return
            _, kind, number, length, checksum = _HEADER.unpack_from(buffer)
            end = _HEADER.size + length
            if len(buffer) < end:
                return
            data = bytes(buffer[_HEADER.size : end])
            del buffer[:end]
            if binascii.crc32(data) != checksum:
                raise ValueError("something else writes to the session")
            yield kind, number, data


class _Stream:
    def __init__(self) -> None:
        self.inbox: asyncio.Queue[bytes] = asyncio.Queue()  # an empty piece ends it
        self.under_way = 0
        self.was_taken = asyncio.Event()


class Streams:
    """One end of the TCP connections that the session carries."""

    def __init__(self, write: "Callable[[bytes], object]") -> None:
        self._write = write
        self._streams: dict[int, _Stream] = {}
        self._busy: set[int] = set()  # those with bytes under way
        self._tasks: set[asyncio.Future[None]] = set()

    def add(self, number: int, connect: "Callable[[], Awaitable[Any]]") -> None:
        """`connect` gives the reader and writer of the connection at this end."""
        self._streams[number] = stream = _Stream()
        task = asyncio.ensure_future(self._carry(number, stream, connect))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def received(self, kind: int, number: int, data: bytes) -> None:
        stream = self._streams.get(number)
        if stream and kind == TAKEN:
            stream.under_way -= int(data)
            stream.was_taken.set()
            if not stream.under_way:
                self._busy.discard(number)
        elif stream:
            stream.inbox.put_nowait(data)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _carry(
        self, number: int, stream: _Stream, connect: "Callable[[], Awaitable[Any]]"
    ) -> None:
        try:
            with contextlib.suppress(OSError), contextlib.ExitStack() as parts:
                reader, writer = await connect()
                parts.callback(writer.close)
                parts.callback(asyncio.ensure_future(self._send(number, stream, reader)).cancel)
                while True:
                    data = await stream.inbox.get()
                    if not data:
                        break
                    writer.write(data)
                    await writer.drain()
                    self._write(frame(TAKEN, number, b"%d" % len(data)))
        finally:
            del self._streams[number]
            self._busy.discard(number)
            self._write(frame(CLOSE, number))

    async def _send(self, number: int, stream: _Stream, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while True:
                data = await reader.read(_CHUNK)
                if not data:
                    break
                self._write(frame(DATA, number, data))
                stream.under_way += len(data)
                self._busy.add(number)
                while stream.under_way * len(self._busy) > _WINDOW:
                    stream.was_taken.clear()
                    await stream.was_taken.wait()
        stream.inbox.put_nowait(b"")


def _own_addresses() -> "list[str]":
    """Loopback, then IPv4, then IPv6. Only netlink lists an interface's second addresses."""
    try:
        found = list(_ask_netlink())
    except OSError:
        found = []
        with contextlib.suppress(OSError):
            found = [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)]
    ordered = ["127.0.0.1", *sorted(found, key=lambda address: ":" in address)]
    return sorted(set(ordered), key=ordered.index)


def _ask_netlink() -> "Iterator[str]":
    """See rtnetlink(7)."""
    get_addresses, new_address, dump, link_scope = 22, 20, 0x301, 253
    address, local_address = 1, 2  # they differ on a point-to-point link
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.settimeout(5)
        link.send(struct.pack("=IHHII8x", 24, get_addresses, dump, 1, 0))
        data = b""
        while True:
            data = data or link.recv(_CHUNK)
            length, kind = struct.unpack_from("=IH", data)
            if kind != new_address:
                return
            family, scope = struct.unpack_from("=B2xB", data, 16)
            rest, data = data[24:length], data[(length + 3) & ~3 :]
            values = {}
            while rest:
                size, name = struct.unpack_from("=HH", rest)
                values[name], rest = rest[4:size], rest[(size + 3) & ~3 :]
            if family == socket.AF_INET or (family == socket.AF_INET6 and scope < link_scope):
                yield socket.inet_ntop(family, values.get(local_address) or values[address])


def _bound(addresses: "list[str]", preferred: int) -> socket.socket:
    if any(":" in address for address in addresses):
        listener, address = socket.socket(socket.AF_INET6), "::"
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    else:
        listener, address = socket.socket(), "0.0.0.0" if addresses[1:] else addresses[0]
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for port in filter(None, [preferred, *random.sample(_STEADY_PORTS, 50)]):
        with contextlib.suppress(OSError):
            listener.bind((address, port))
            return listener
    listener.close()
    raise OSError("no port is free")


def _run(
    script: bytes, environment: "dict[bytes, bytes]", is_wanted: "Callable[[], bool]"
) -> bytes:
    """Returns when bash ends, even if a start-up file's daemon keeps its output open."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        ["bash", "-s"], stdin=pipe, stdout=pipe, stderr=pipe, env=environment,
        start_new_session=True,
    ) as bash:  # fmt: skip
        assert bash.stdin and bash.stdout and bash.stderr
        with contextlib.suppress(BrokenPipeError), bash.stdin:
            bash.stdin.write(script)
        output = {bash.stdout.fileno(): bytearray(), bash.stderr.fileno(): bytearray()}
        poll, left = select.poll(), len(output)
        for descriptor in output:
            poll.register(descriptor, select.POLLIN)
        while left:
            has_ended = bash.poll() is not None
            if not (has_ended or is_wanted()):  # it must neither pile up nor take effect late
                os.killpg(bash.pid, signal.SIGKILL)
            ready = poll.poll(0 if has_ended else 200)
            if has_ended and not ready:
                break
            for descriptor, _ in ready:
                data = os.read(descriptor, _CHUNK)
                output[descriptor] += data
                if not data:
                    poll.unregister(descriptor)
                    left -= 1
        stdout, stderr = output[bash.stdout.fileno()], output[bash.stderr.fileno()]
        return RESULT.pack(bash.wait(), len(stdout)) + stdout + stderr


class _Relay:
    """Threads read and write the session, since stdin and stdout may be one socket."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._outbox: queue.Queue[bytes] = queue.Queue()
        self._streams = Streams(self._outbox.put)
        self._numbers = itertools.count()
        self._wanted: set[int] = set()  # the scripts that the server waits for
        self._listener: asyncio.Future[Any] | None = None
        with open("/proc/self/environ", "rb") as file:  # Python has changed `os.environ`'s locale
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        self._environment = {name: value for name, _, value in entries if name}
        self._environment.pop(b"PQ_RELAY", None)
        self._environment[b"SHLVL"] = b"1"  # or bash would take itself for sshd's, and read .bashrc
        usual_files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._prelude = b"ulimit -Sn %d\n" % usual_files

    def read(self) -> None:
        frames = Frames()
        try:
            while select.select([0], [], [], SILENCE)[0]:
                data = os.read(0, _CHUNK)
                if not data:
                    break
                self._loop.call_soon_threadsafe(self._obey, list(frames.feed(data)))
        finally:
            os._exit(0)

    def write(self) -> None:
        data = frame(BEAT)  # says that the relay runs
        try:
            while True:
                data = data or self._outbox.get()
                select.select([], [1], [])
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(1, data) :]
        finally:
            os._exit(0)

    def _obey(self, frames: "list[tuple[int, int, bytes]]") -> None:
        for kind, number, data in frames:
            if kind == BEAT:
                self._outbox.put(frame(BEAT))
            elif kind == RUN:
                self._wanted.add(number)
                try:
                    threading.Thread(target=self._run, args=(number, data), daemon=True).start()
                except RuntimeError as error:  # a limit on processes
                    self._cannot_run(number, error)
            elif kind == GIVE_UP:
                self._wanted.discard(number)
            elif kind == LISTEN:
                answer = self._listen(*json.loads(data.decode()))
                self._answer(number, json.dumps(answer).encode())
            elif kind == STOP_LISTENING:
                self._stop_listening()
            else:
                self._streams.received(kind, number, data)

    def _run(self, number: int, script: bytes) -> None:
        try:
            result = _run(self._prelude + script, self._environment, lambda: number in self._wanted)
            self._answer(number, result)
        except OSError as error:
            self._cannot_run(number, error)

    def _cannot_run(self, number: int, error: Exception) -> None:
        self._answer(number, RESULT.pack(126, 0) + str(error).encode())

    def _answer(self, number: int, data: bytes) -> None:
        self._wanted.discard(number)
        self._outbox.put(frame(ANSWER, number, data))

    def _listen(self, everywhere: bool, preferred: int) -> "tuple[list[str], int] | str":
        """The addresses and the port, or what went wrong."""
        self._stop_listening()
        addresses = _own_addresses() if everywhere else ["127.0.0.1"]
        try:
            listener = _bound(addresses, preferred)
            listener.listen(4096)
        except OSError as error:
            return str(error)
        server = asyncio.start_server(self._join, sock=listener, backlog=4096)
        self._listener = asyncio.ensure_future(server)
        return addresses, listener.getsockname()[1]

    def _stop_listening(self) -> None:
        self._streams.close()
        if self._listener:
            self._listener.add_done_callback(lambda started: started.result().close())
            self._listener = None

    def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def connected() -> "tuple[asyncio.StreamReader, asyncio.StreamWriter]":
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return reader, writer

        number = next(self._numbers)
        self._outbox.put(frame(OPEN, number))
        self._streams.add(number, connected)


def main() -> None:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    relay = _Relay(loop)
    for work in relay.read, relay.write:
        threading.Thread(target=work, daemon=True).start()
    loop.run_forever()


if __name__ == "__main__":
    main()
