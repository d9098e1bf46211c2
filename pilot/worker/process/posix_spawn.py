"""The C library's `posix_spawn`.

It returns only once the program is loaded, which can hang. Python's own holds the interpreter's
lock meanwhile, and would stop all of the worker.
"""

import ctypes
import errno
import operator
import os
import threading
from collections.abc import Mapping, Sequence
from itertools import compress, count

_SET_GROUP, _SET_DEFAULT_SIGNALS, _SET_SIGNAL_MASK, _SET_SESSION = 2, 4, 8, 128
_Opaque = ctypes.c_long * 64  # larger than any of the library's structures
_quick = ctypes.PyDLL(None)  # these calls keep the interpreter's lock
_spawn = ctypes.CDLL(None).posix_spawn
# glibc has it from 2.34 on. Closing a file can hang too, and within `execve` it would then block
# whoever reads the process's files in /proc.
_close_from = getattr(_quick, "posix_spawn_file_actions_addclosefrom_np", None)


class _Variables(threading.local):
    """An environment in C's form. Only what differs from this thread's last one is converted."""

    def __init__(self) -> None:
        self._names: list[bytes] = []
        self._values: list[bytes] = []
        self._array = _strings([])

    def of(self, environment: Mapping[bytes, bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        names, values = list(environment), list(environment.values())
        known, self._names = self._names, [b""]  # which matches nothing, should this raise
        if names == known:
            for index in compress(count(), map(operator.is_not, values, self._values)):
                self._array[index] = _checked(b"%s=%s" % (names[index], values[index]))
        else:
            self._array = _strings([*map(b"=".join, environment.items())])
        self._names, self._values = names, values
        return self._array


class PosixSpawn:
    """Each process leads a new group, or on a terminal a new session, and has no signal blocked."""

    def __init__(self, default_signals: Sequence[int]) -> None:
        self._in_group = _attributes(default_signals, _SET_GROUP)
        self._in_session = _attributes(default_signals, _SET_SESSION)
        self._variables = _Variables()

    def __call__(
        self,
        path: str,
        argv: Sequence[str],
        environment: Mapping[bytes, bytes],
        stdin: int | None,
        descriptors: Sequence[int],
        terminal: str | None = None,
    ) -> int:
        """`descriptors` become 1, 2 and so on. Raises `OSError`, or `ValueError` for a NUL."""
        attributes = self._in_session if terminal else self._in_group
        if attributes is None:
            raise OSError(errno.ENOSYS, "a terminal needs glibc 2.26 or newer", path)
        program, pid, actions = os.fsencode(path), ctypes.c_int(), _Opaque()
        words = _strings([*map(os.fsencode, argv)])
        variables = self._variables.of(environment)
        _quick.posix_spawn_file_actions_init(actions)
        try:
            failure = stdin is not None and _quick.posix_spawn_file_actions_adddup2(
                actions, stdin, 0
            )
            if terminal:  # the first that a session's leader opens becomes its controlling one
                failure |= _quick.posix_spawn_file_actions_addopen(
                    actions, 0, terminal.encode(), os.O_RDWR, 0
                )
            for target, descriptor in enumerate(descriptors, 1):
                failure |= _quick.posix_spawn_file_actions_adddup2(actions, descriptor, target)
            if _close_from:
                _close_from(actions, len(descriptors) + 1)
            failure = failure or _spawn(
                ctypes.byref(pid), program, actions, attributes, words, variables
            )
        finally:
            _quick.posix_spawn_file_actions_destroy(actions)
        if failure:
            raise OSError(failure, os.strerror(failure), path)
        return pid.value


def _attributes(default_signals: Sequence[int], flag: int) -> "ctypes.Array[ctypes.c_long] | None":
    """None if the library does not know the flag."""
    attributes, signals = _Opaque(), _Opaque()
    _quick.posix_spawnattr_init(attributes)
    _quick.sigemptyset(signals)
    _quick.posix_spawnattr_setsigmask(attributes, signals)
    for number in default_signals:
        _quick.sigaddset(signals, int(number))
    _quick.posix_spawnattr_setsigdefault(attributes, signals)
    flags = ctypes.c_short(flag | _SET_DEFAULT_SIGNALS | _SET_SIGNAL_MASK)
    return None if _quick.posix_spawnattr_setflags(attributes, flags) else attributes


def _strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    _checked(b"".join(items))
    array = (ctypes.c_char_p * (len(items) + 1))()
    array[: len(items)] = items  # type: ignore[assignment]
    return array


def _checked(text: bytes) -> bytes:
    if b"\0" in text:
        raise ValueError("embedded null byte")
    return text
