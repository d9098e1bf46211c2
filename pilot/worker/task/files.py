"""The folders and files that are made for one run on this node, and removed after it."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

from pilot.model.script import Script
from pilot.worker.environment.script_start import Start
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.node.scratch import remove_tree
from pilot.worker.process.spawn import LaunchError

_BEFORE_JOB_ID = re.compile(
    r"(?<![\w}/.])((?:/|\$\{?\w+\}?/)[\w/.${}-]*?)\$\{?(SLURM_JOB_?ID|PBS_JOBID)\b"
)


class RunFiles:
    """Each method that makes something may raise `LaunchError`."""

    __slots__ = ("_files", "_folders", "_scratch", "_stem")

    def __init__(self, scratch: str, run: int) -> None:
        self._scratch, self._stem = scratch, f"{scratch}/{run}"
        self._folders: list[str] = []
        self._files: list[str] = []

    def make_folder(self, path: str, may_exist: bool = False) -> None:
        """With `may_exist`, another node that shares the file system may have made it already."""
        try:
            try:
                os.mkdir(path, 0o700)
            except FileNotFoundError:  # some sites only name the job's folder
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                os.mkdir(path, 0o700)
            self._folders.append(path)
        except OSError as error:
            if not (may_exist and _is_own_folder(path)):
                raise LaunchError(f"make the task's scratch folder {path}", error) from None

    def copy_script(self, script: Script, start: Start, prelude: str, cwd: str) -> str:
        """Where the interpreter can be told no other name, the copy lies beside the original."""
        paths = [f"{self._stem}.script"]
        if script.path and not start.kind:
            folder, name = os.path.split(os.path.join(cwd, script.path))
            paths.insert(0, f"{folder}/.pq-{os.urandom(6).hex()}-{name[-200:]}")
        for path in paths:
            try:
                with open(path, "xb", opener=partial(os.open, mode=0o700)) as file:
                    self._files.append(path)
                    file.write(start.text(prelude))
                return path
            except OSError as error:
                failure = LaunchError(f"copy the script to {path}", error)
        raise failure

    def open_input(self, path: str | None, data: bytes | None) -> int:
        """A descriptor for the command's standard input, which the caller closes."""
        try:
            if path is None:
                with tempfile.TemporaryFile(dir=self._scratch) as file:
                    file.write(data or b"")
                    file.seek(0)
                    return os.dup(file.fileno())
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            raise LaunchError(f"read {path or 'the stored input'}", error) from None
        if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFDIR, stat.S_IFIFO):
            os.close(descriptor)  # a pipe that nobody writes to yet would read as empty
            raise LaunchError(f"read {path}", "it is a folder or a pipe, not a file")
        os.set_blocking(descriptor, True)
        return descriptor

    def remove(self, loop: EventLoop, then: Callable[[], object]) -> None:
        """Removes only what this run made, and follows no link."""
        for path in self._files:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if used := [path for path in self._folders if not _remove_if_empty(path)]:
            loop.in_thread(lambda: list(map(remove_tree, used)), lambda _: then())
        else:
            then()


def make_job_id_folders(
    body: bytes, variables: Mapping[bytes, bytes], allocation: Mapping[str, str]
) -> None:
    """Some sites make a folder such as /scratch/ID for each job, and name it in no variable.

    A script that uses such a path gets one for its own id too, which is left to the site's cleaner.
    """

    def value(found: re.Match[str]) -> str:
        return os.fsdecode(variables.get(found[1].encode(), b"\0"))

    for prefix, name in dict.fromkeys(_BEFORE_JOB_ID.findall(body.decode(errors="replace"))):
        prefix = re.sub(r"\$\{?(\w+)\}?", value, prefix)
        if name in allocation and "\0" not in prefix and os.path.isdir(prefix + allocation[name]):
            path = prefix + os.fsdecode(variables[name.encode()])
            try:
                os.makedirs(path, 0o700, exist_ok=True)
            except OSError as error:
                raise LaunchError(
                    f"make {path}, which the script expects the site to have made",
                    f"{error.strerror}. Use a folder within {prefix}$PQ_BATCH_ID instead",
                ) from None


def _is_own_folder(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def _remove_if_empty(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError:
        return False
    return True
