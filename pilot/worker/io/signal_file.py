"""Signals as a descriptor, through Linux's `signalfd`.

With a handler, each task's SIGCHLD would wake some thread, which then takes the interpreter's lock.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Collection

_RECORD = struct.Struct("I124x")  # a `signalfd_siginfo` begins with the signal's number
_libc = ctypes.PyDLL(None, use_errno=True)


class SignalFile:
    """Make it before any thread: one that does not block the signals would take them instead."""

    def __init__(self, numbers: Collection[int]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        wanted = (ctypes.c_long * 32)()  # an empty `sigset_t`
        for number in numbers:
            _libc.sigaddset(wanted, int(number))
        self.descriptor: int = _libc.signalfd(-1, wanted, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def take(self) -> list[int]:
        try:
            records = os.read(self.descriptor, _RECORD.size * signal.NSIG)
        except BlockingIOError:
            return []
        return [number for (number,) in _RECORD.iter_unpack(records)]
