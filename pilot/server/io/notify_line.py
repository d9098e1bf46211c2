"""Runs the `notify` line for one event. Whatever the line does, that takes bounded time and memory.

The event goes to its input and nowhere else, so no shell ever reads it as code.
"""

import contextlib
import errno
import os
import select
import signal
import subprocess
import sys
import threading
import time

from autoalloc.backends.environment import for_submitted_task
from pilot.model.units import format_duration, signal_name
from pilot.protocol.startup import IN_NOTIFY
from pilot.server.api.notifier import LineEnd, Notify

TIME_LIMIT = 30.0

_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_TAIL_BYTES = 300
_PIPE_BYTES = 1 << 16
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.25


def run_line(
    effect: Notify, folder: str, server_ends: threading.Event, limit: float = TIME_LIMIT
) -> LineEnd:
    """Returns once the line and its children have ended, or were killed."""
    try:
        process = subprocess.Popen(
            ["bash", "-c", effect.line, "notify"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            cwd=folder,
            env=_environment(folder),
            start_new_session=True,
        )
    except OSError as error:
        return LineEnd(f"could not start: {error}", is_put_off=error.errno in _SHORTAGES)
    with contextlib.closing(_Pipes(process, effect.text.encode())) as pipes:
        deadline, nap = time.monotonic() + limit, _SHORTEST_NAP
        while is_alive := process.poll() is None or _has_processes(process.pid):
            if server_ends.is_set() or time.monotonic() >= deadline:
                break
            nap = _SHORTEST_NAP if pipes.exchange(nap) else min(2 * nap, _LONGEST_NAP)
        code = process.returncode
        if is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a file system may hold it
                process.wait(1)
        pipes.exchange(0)
        words = pipes.last_words
    is_cut_short = server_ends.is_set()
    if code is None and is_cut_short:
        return LineEnd("was killed as the server ended", is_put_off=True)
    if code is None:
        failure = f"was killed after {format_duration(limit)}"
    elif code:
        failure = f"exited with {code}" if code > 0 else f"died of {signal_name(-code)}"
    elif is_alive:
        when = "as the server ended" if is_cut_short else f"after {format_duration(limit)}"
        failure = f"left processes behind, which were killed {when}"
    else:
        return LineEnd()
    return LineEnd(f"{failure}: {words}" if words else failure)


def _environment(folder: str) -> dict[str, str]:
    """The server's own, in which `pq` is found and talks to this server."""
    path = os.environ.get("PATH", os.defpath) + os.pathsep + os.path.dirname(sys.executable)
    return for_submitted_task(os.environ) | {"PATH": path, "PQ_DIR": folder, IN_NOTIFY: folder}


def _has_processes(group: int) -> bool:
    """They are waited for, since `mail` leaves the sending to a child. Zombies do not count."""
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    import psutil

    try:
        pids = psutil.pids()
    except OSError:
        return True
    for pid in pids:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


class _Pipes:
    """A process's input and output, neither of which can block the caller."""

    def __init__(self, process: "subprocess.Popen[bytes]", text: bytes) -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout
        self._unsent, self._tail = text, b""
        self._poll = select.poll()
        self._poll.register(self._input, select.POLLOUT)
        self._poll.register(self._output, select.POLLIN)

    @property
    def last_words(self) -> str:
        text = self._tail.decode(errors="replace")
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())

    def exchange(self, patience: float) -> bool:
        """Writes and reads what it can. False if nothing happened within `patience` seconds."""
        ready = self._poll.poll(patience * 1000)
        for descriptor, _ in ready:
            if not self._input.closed and descriptor == self._input.fileno():
                self._write(descriptor)
            elif data := os.read(descriptor, _PIPE_BYTES):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                time.sleep(_SHORTEST_NAP)  # so that a flood leaves the server its core
            else:
                self._poll.unregister(descriptor)
        return bool(ready)

    def close(self) -> None:
        self._input.close()
        self._output.close()

    def _write(self, descriptor: int) -> None:
        try:
            self._unsent = self._unsent[os.write(descriptor, self._unsent[: select.PIPE_BUF]) :]
        except BrokenPipeError:  # a line need not read its input
            self._unsent = b""
        if not self._unsent:
            self._poll.unregister(descriptor)
            self._input.close()
