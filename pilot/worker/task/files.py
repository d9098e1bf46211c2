"""The folders and files that are made for one run on this node, and removed after it."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from pilot.model.script import Script
from pilot.worker.environment.script_start import Start
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import Waits, touch
from pilot.worker.node.scratch import remove_tree

_BEFORE_JOB_ID = re.compile(
    r"(?<![\w}/.])((?:/|\$\{?\w+\}?/)[\w/.${}-]*?)\$\{?(SLURM_JOB_?ID|PBS_JOBID)\b"
)


class RunFiles:
    """Each method that makes something runs within `Waits.work`, and may raise `LaunchError`."""

    __slots__ = ("_files", "_folders", "_scratch", "_stem")

    def __init__(self, scratch: str, run: int) -> None:
        self._scratch, self._stem = scratch, f"{scratch}/{run}"
        self._folders: list[str] = []
        self._files: list[str] = []

    def adopt(self, paths: Iterable[str]) -> None:
        """These files are the run's too."""
        self._files += paths

    def make_folder(self, path: str, may_exist: bool = False) -> None:
        """With `may_exist`, another node that shares the file system may have made it already."""
        touch(path)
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
            touch(os.path.dirname(path))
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
        touch(path or self._scratch)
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

    def remove(self, waits: Waits, waiter: int, then: Callable[[], object]) -> None:
        """Removes only what this run has made by now, and follows no link."""
        files, folders = _emptied(self._files), _emptied(self._folders)
        if files or folders:
            waits.work(waiter, partial(_remove, files, folders), lambda _: then())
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
        if name not in allocation or "\0" in prefix:
            continue
        touch(prefix + allocation[name])
        if os.path.isdir(prefix + allocation[name]):
            path = prefix + os.fsdecode(variables[name.encode()])
            try:
                os.makedirs(path, 0o700, exist_ok=True)
            except OSError as error:
                raise LaunchError(
                    f"make {path}, which the script expects the site to have made",
                    f"{error.strerror}. Use a folder within {prefix}$PQ_BATCH_ID instead",
                ) from None


def _emptied(paths: list[str]) -> list[str]:
    """Takes them out one by one, as a launch that was given up may still be adding some."""
    return [paths.pop() for _ in range(len(paths))]


def _remove(files: list[str], folders: list[str]) -> None:
    touch((*folders, *files)[0])  # only once: it is to go on even if the run no longer waits
    for path in files:
        with contextlib.suppress(OSError):
            os.unlink(path)
    for path in folders:
        if not _remove_if_empty(path):
            remove_tree(path)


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
