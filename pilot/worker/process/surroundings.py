"""The folder and the umask of one thread.

Both belong to the whole process, unless a thread asks Linux for its own. Where that is refused, as
in Docker, threads that need different values take turns.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pilot.hardware.limits import umask as current_umask

_CLONE_FS = 0x200
_OWN_UMASK = current_umask()
_unshare = ctypes.CDLL(None).unshare


class _Thread(threading.local):
    @cached_property
    def has_its_own(self) -> bool:
        return bool(_unshare(_CLONE_FS) == 0)


_thread = _Thread()


class _Setting:
    """`with setting(value)` applies the value for this thread, for as long as the block runs."""

    def __init__(self, apply: Callable[[Any], object], otherwise: object = None) -> None:
        self._apply, self._otherwise = apply, otherwise
        self._changed = threading.Condition()
        self._value: object = None
        self._users = 0

    def __call__(self, value: object) -> "_Setting":
        value = self._otherwise if value is None else value
        if not _thread.has_its_own:
            with self._changed:
                self._changed.wait_for(lambda: not self._users or self._value == value)
                self._value, self._users = value, self._users + 1
        try:
            self._apply(value)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if _thread.has_its_own:
            self._restore()
            return
        with self._changed:
            self._users -= 1
            if not self._users:
                self._restore()
                self._changed.notify_all()

    def _restore(self) -> None:
        if self._otherwise is not None:
            self._apply(self._otherwise)


# Take the folder before the umask, or two threads could each wait for the other.
in_folder = _Setting(os.chdir)
with_umask = _Setting(os.umask, _OWN_UMASK)
