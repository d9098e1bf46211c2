"""The worker's own copy of the runner's files, which no upgrade of the installation can change."""

import errno
import os
import sys
import threading

from pilot.model.job import Interpreter
from pilot.worker.calls import runner, runner_gpus
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch


class RunnerFile:
    """Reads the runner when the worker starts, and writes it to the scratch folder when needed."""

    def __init__(self, scratch: str) -> None:
        self._sources = {}
        for source in runner_gpus.__file__, runner.__file__:
            with open(source, "rb") as file:
                self._sources[f"{scratch}/{os.path.basename(source)}"] = file.read()
        self._scratch = scratch
        self._owner = os.lstat(scratch).st_uid, os.stat(scratch).st_uid
        self._path = f"{scratch}/runner.py"
        self._writing = threading.Lock()

    def command(self, interpreter: Interpreter) -> tuple[str, ...]:
        """The command that starts a runner: with the submitter's Python, or else the worker's.

        It runs within `Waits.work`, and raises `LaunchError` if the file cannot be written.
        """
        touch(self._scratch)
        try:
            with self._writing:
                self._write_if_missing()
        except OSError as error:
            raise LaunchError(f"write {self._path}", error) from None
        touch(interpreter.executable)
        found = os.access(interpreter.executable, os.X_OK)
        python = interpreter.executable if found else sys.executable
        # Unbuffered, so that output goes to the call that wrote it, and survives a crash.
        return python, "-u", "-X", "faulthandler", self._path

    def _write_if_missing(self) -> None:
        # A /tmp cleaner may have removed the folder, and then anyone may have taken its name.
        if not os.path.isdir(self._scratch):
            os.mkdir(os.path.realpath(self._scratch), 0o700)
        if (os.lstat(self._scratch).st_uid, os.stat(self._scratch).st_uid) != self._owner:
            raise OSError(errno.EPERM, "its folder now belongs to another user")
        for path, source in self._sources.items():
            if not os.path.isfile(path):
                with open(draft := f"{path}.draft", "wb") as file:
                    file.write(source)
                os.replace(draft, path)  # so that a full disk leaves no half of it
