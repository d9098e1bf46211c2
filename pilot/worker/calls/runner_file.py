"""The worker's own copy of the runner's files, which no upgrade of the installation can change."""

import os
import sys
import threading

from pilot.model.job import Interpreter
from pilot.worker.calls import runner
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch
from pilot.worker.node.scratch import OwnFolder


class RunnerFile:
    """Reads the runner when the worker starts, and writes it to the scratch folder when needed."""

    def __init__(self, scratch: str) -> None:
        self._sources = {}
        for source in map(runner.path_of, runner.MODULES):
            with open(source, "rb") as file:
                self._sources[f"{scratch}/{os.path.basename(source)}"] = file.read()
        self._scratch = OwnFolder(scratch)
        self._path = f"{scratch}/runner.py"
        self._writing = threading.Lock()

    def command(self, interpreter: Interpreter) -> tuple[str, ...]:
        """The command that starts a runner: with the submitter's Python, or else the worker's.

        It runs within `Waits.work`, and raises `LaunchError` if the file cannot be written.
        """
        touch(self._scratch.path)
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
        self._scratch.restore()
        for path, source in self._sources.items():
            if not os.path.isfile(path):
                with open(draft := f"{path}.draft", "wb") as file:
                    file.write(source)
                os.replace(draft, path)  # so that a full disk leaves no half of it
