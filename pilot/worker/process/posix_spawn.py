"""The C library's `posix_spawn`.

It returns only once the program is loaded, which can hang. Python's own holds the interpreter's
lock meanwhile, and would stop all of the worker.
"""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

_SET_GROUP, _SET_DEFAULT_SIGNALS, _SET_SIGNAL_MASK = 2, 4, 8
_Opaque = ctypes.c_long * 64  # larger than any of the library's structures
_quick = ctypes.PyDLL(None)  # these calls keep the interpreter's lock
_spawn = ctypes.CDLL(None).posix_spawn
# glibc has it from 2.34 on. Closing a file can hang too, and within `execve` it would then block
# whoever reads the process's files in /proc.
_close_from = getattr(_quick, "posix_spawn_file_actions_addclosefrom_np", None)


class PosixSpawn:
    """Each process leads a new group, and has no signal blocked."""

    def __init__(self, default_signals: Iterable[int]) -> None:
        attributes, signals = _Opaque(), _Opaque()
        _quick.posix_spawnattr_init(attributes)
        _quick.sigemptyset(signals)
        _quick.posix_spawnattr_setsigmask(attributes, signals)
        for number in default_signals:
            _quick.sigaddset(signals, int(number))
        _quick.posix_spawnattr_setsigdefault(attributes, signals)
        flags = _SET_GROUP | _SET_DEFAULT_SIGNALS | _SET_SIGNAL_MASK
        _quick.posix_spawnattr_setflags(attributes, ctypes.c_short(flags))
        self._attributes = attributes

    def __call__(
        self,
        path: str,
        argv: Sequence[str],
        environment: Mapping[bytes, bytes],
        stdin: int | None,
        descriptors: Sequence[int],
    ) -> int:
        """`descriptors` become 1, 2 and so on. Raises `OSError`, or `ValueError` for a NUL."""
        program, pid, actions = os.fsencode(path), ctypes.c_int(), _Opaque()
        words = _strings([*map(os.fsencode, argv)])
        variables = _strings([*map(b"=".join, environment.items())])
        _quick.posix_spawn_file_actions_init(actions)
        try:
            failure = stdin is not None and _quick.posix_spawn_file_actions_adddup2(
                actions, stdin, 0
            )
            for target, descriptor in enumerate(descriptors, 1):
                failure |= _quick.posix_spawn_file_actions_adddup2(actions, descriptor, target)
            if _close_from:
                _close_from(actions, len(descriptors) + 1)
            failure = failure or _spawn(
                ctypes.byref(pid), program, actions, self._attributes, words, variables
            )
        finally:
            _quick.posix_spawn_file_actions_destroy(actions)
        if failure:
            raise OSError(failure, os.strerror(failure), path)
        return pid.value


def _strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    if b"\0" in b"".join(items):
        raise ValueError("embedded null byte")
    array = (ctypes.c_char_p * (len(items) + 1))()
    array[: len(items)] = items  # type: ignore[assignment]
    return array
